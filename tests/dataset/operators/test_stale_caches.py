"""A cache file is rebuilt when any data that it was made from changes, and only then."""

import array
import threading
from collections import deque
from functools import partial

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset
MIDDLE = 1000


def mapped(values, folder):
    np.save(folder / "new.npy", values)
    (folder / "new.npy").replace(folder / "x.npy")
    return np.load(folder / "x.npy", mmap_mode="r")


def in_hdf5(values, folder):
    h5py = pytest.importorskip("h5py")
    with h5py.File(folder / "new.h5", "w") as file:
        file["x"] = values
    (folder / "new.h5").replace(folder / "x.h5")
    return h5py.File(folder / "x.h5")["x"]


HOLDERS = {
    "array": lambda values, _: values,
    "memory map": mapped,
    "plain view of a map": lambda values, folder: np.asarray(mapped(values, folder)),
    "tensor": lambda values, _: pytest.importorskip("torch").tensor(values),
    "series": lambda values, _: pytest.importorskip("pandas").Series(values),
    "arrow": lambda values, _: pytest.importorskip("pyarrow").array(values),
    "hdf5": in_hdf5,
    "zarr": lambda values, folder: pytest.importorskip("zarr").create_array(folder / "z", data=values, overwrite=True),
    "array.array": lambda values, _: array.array("d", values),
    "memoryview": lambda values, _: values.data,
    "deque": lambda values, _: deque(values),
}
USES = {
    "from_sequence": lambda data: D.from_sequence(data).skip(MIDDLE).take(1),
    "from_tensor_slices": lambda data: D.from_tensor_slices({"x": data}).skip(MIDDLE).take(1).map(lambda row: row["x"]),
    "from_tensors": lambda data: D.from_tensors(data).map(lambda data: data[MIDDLE]),
    "args": lambda data: D.from_generator(lambda data: [data[MIDDLE]], args=[data]),
    "args beside a lock": lambda data: D.from_generator(lambda x: [x[0][MIDDLE]], args=[(data, threading.Lock())]),
    "scan": lambda data: D.range(1).scan({"x": data}, lambda state, _: (state, state["x"][MIDDLE])),
}
UNSUPPORTED = {
    *[("zarr", "from_sequence"), ("arrow", "scan"), ("memoryview", "from_tensors"), ("memoryview", "scan")],
    *[(holder, "from_tensor_slices") for holder in ("array.array", "memoryview", "deque")],
}


def counted_float(calls, value):
    calls.append(1)
    return float(value.as_py() if hasattr(value, "as_py") else value)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_change_in_the_middle_of_a_large_array_is_noticed(tmp_path, holder):
    for use in [use for use in USES if (holder, use) not in UNSUPPORTED]:
        values, calls = np.zeros(2 * MIDDLE), []
        for value in 1, 2, 2:
            values[MIDDLE] = value
            ds = USES[use](HOLDERS[holder](values, tmp_path)).map(partial(counted_float, calls))
            assert list(ds.cache(tmp_path / "cache")) == [value], use
        assert len(calls) == 2, use


def test_digits_of_a_state_that_are_not_printed_are_compared(tmp_path):
    for value in 1.0, 1 + 1e-12:
        ds = D.range(1).scan(np.array([value]), lambda state, _: (state, state[0]))
        assert list(ds.cache(tmp_path / "cache")) == [value]


def test_swapped_keys_and_declared_types_are_compared(tmp_path):
    for keys in "xy", "yx":
        columns = dict(zip(keys, ([1], [2]), strict=True))
        assert list(D.from_tensor_slices(columns).cache(tmp_path / "keys")) == [{keys[0]: 1, keys[1]: 2}]
    for dtype in np.int8, np.float32:
        assert list(map(type, D.from_generator(lambda: [1], dtype).cache(tmp_path / "types"))) == [dtype]


@pytest.mark.skipif(np.__version__.startswith("1."), reason="these keys were made under NumPy 2")
def test_the_keys_that_were_sound_in_the_first_release_are_the_same():
    large = np.arange(5_000_001)
    assert D.from_tensor_slices(large)._plan.content_key() == "2844203480"
    assert D.from_sequence([large[:2000], "a"])._plan.content_key() == "1829264"
    assert D.range(1).scan((0, np.array([0.5, 2])), max)._plan.content_key() == "(0, array([0.5, 2. ]))"
