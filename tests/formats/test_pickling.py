import os
import pickle
import re

import numpy as np
import pytest

from feedline.formats.errors import DataLossError
from feedline.formats.pickling import content_checksum, dumps, loads


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "table.npy", np.arange(10))
    os.utime(tmp_path / "table.npy", (1, 1))
    return tmp_path / "table.npy"


def replace(path, array):
    np.save(path.with_name("new.npy"), array)
    os.replace(path.with_name("new.npy"), path)


@pytest.mark.parametrize("count", [5, 10, 20])
def test_a_memory_map_refuses_a_file_that_was_replaced(path, count):
    pickled = dumps(np.load(path, mmap_mode="r")[2:4])
    assert pickle.loads(dumps(pickle.loads(pickled))).tolist() == [2, 3]
    replace(path, -np.arange(count))
    with pytest.raises(DataLossError, match=r"table\.npy has changed"):
        pickle.loads(pickled)


def test_a_file_of_another_size_is_refused_even_if_it_came_before_the_pickle(path):
    mapped = np.load(path, mmap_mode="r")
    replace(path, -np.arange(20))
    with pytest.raises(DataLossError, match="has changed"):
        pickle.loads(dumps(mapped))


def test_a_checksum_does_not_depend_on_when_a_mapped_file_was_written(path):
    before = content_checksum([np.load(path, mmap_mode="r")])
    replace(path, np.arange(10))
    assert content_checksum([np.load(path, mmap_mode="r")]) == before is not None


@pytest.mark.parametrize("package", [b"numpy.core", b"numpy._core"])
def test_arrays_that_either_numpy_stored_are_read(package):
    def named(found):
        module = package + found[1]
        return bytes([len(module)]) + module

    values = [np.arange(4), np.arange(4)[::2], np.float32(1.5), np.array(["a", None])]
    # Without its frame, whose length would no longer hold.
    stored, count = re.subn(rb"(?s).numpy\._?core(\.[a-z]+)", named, b"\x80\x05" + dumps(values)[11:])
    assert count >= 2
    assert [value.tolist() for value in loads(stored)] == [[0, 1, 2, 3], [0, 2], 1.5, ["a", None]]
