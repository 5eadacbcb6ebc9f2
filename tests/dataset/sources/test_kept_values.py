"""Values keep their type, and large arrays stay where they are."""

import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shards import plain

import feedline as fl
from feedline.testing import assert_resumable

D = fl.Dataset


@pytest.mark.parametrize(
    ("fill", "dtype"), [(-1, np.int64), (np.int8(-1), np.int8), (0.5, np.float64), (False, bool), ("", object)]
)
def test_a_batch_of_only_empty_lists_has_the_dtype_of_its_padding(fill, dtype):
    empty = D.from_sequence([{"tags": []}] * 2)
    (batch,) = empty.padded_batch(2, {"tags": [3]}, {"tags": fill})
    assert (batch["tags"].dtype, batch["tags"].tolist()) == (dtype, [[fill] * 3] * 2)
    (batch,) = empty.bucket_by_sequence_length(len, [5], [2, 2], padding_values=fill)
    assert batch["tags"].dtype == dtype


@pytest.mark.parametrize("method", ["batch", "padded_batch", "ragged_batch"])
def test_empty_lists_have_the_dtype_that_their_source_declares(tmp_path, method):
    kinds = {np.int16: pa.int16(), object: pa.string(), np.int8: pa.list_(pa.int8())}
    for dtype, kind in kinds.items():
        pq.write_table(pa.table({"x": pa.array([[], []], pa.list_(kind))}), tmp_path / "a.parquet")
        assert next(iter(getattr(fl.ParquetDataset(tmp_path / "a.parquet"), method)(2)))["x"].dtype == dtype
    for declared, dtype in (np.int32, np.int32), (str, object):
        assert next(iter(getattr(D.from_generator(lambda: [[], []], declared), method)(2))).dtype == dtype


def test_bfloat16_tensors_batch_as_tensors():
    torch = pytest.importorskip("torch")
    rows = torch.tensor([[1e30, -0.1], [3, 1e-30], [5, 6]], dtype=torch.bfloat16)
    for ds in D.from_tensor_slices(rows), D.from_sequence(rows).batch(2).unbatch().map(lambda x: x, vectorized=True):
        batches = list(ds.batch(2))
        assert [batch.dtype for batch in batches] == [torch.bfloat16] * 2
        assert torch.equal(torch.cat(batches), rows)
        assert ds.batch(2).element_spec.shape[0] is None
    (padded,) = D.from_sequence([rows[2], rows[1, :1]]).padded_batch(2, padding_values=-1)
    assert (padded.dtype, padded.tolist()) == (torch.bfloat16, [[5, 6], [3, -1]])
    with pytest.raises(fl.InvalidArgumentError, match=r"convert them with float\(\)"):
        list(D.from_sequence(rows).ragged_batch(2))
    assert plain(D.from_sequence(rows[2:]).map(torch.Tensor.float).ragged_batch(2)) == [[[5, 6]]]


@pytest.fixture(params=["h5py", "zarr"])
def store(request, tmp_path):
    library = pytest.importorskip(request.param)
    if request.param == "zarr":
        yield lambda name, values: library.create_array(tmp_path / name, data=values, chunks=(64, *values.shape[1:]))
    else:
        with library.File(tmp_path / "a.h5", "w") as file:
            yield lambda name, values: file.create_dataset(name, data=values)


def test_a_stored_array_is_not_read_whole(store):
    stored = store("x", np.ones((8000, 1000), np.float32))
    tracemalloc.start()
    ds = D.from_tensor_slices(stored)
    assert (len(ds), ds.element_spec) == (8000, fl.TensorSpec((1000,), np.float32))
    for part in ds, ds.repeat(), ds.shuffle(seed=0), D.range(2).flat_map(lambda _: ds):
        assert next(iter(part.batch(4))).sum() == 4000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000


def test_a_stored_array_gives_what_one_in_memory_does(store):
    values, labels = np.arange(600).reshape(200, 3), np.arange(200) % 7
    stored, held = D.from_tensor_slices((store("x", values), labels)), D.from_tensor_slices((values, labels))
    for steps in (
        lambda ds: ds.take(9),
        lambda ds: ds.shuffle(seed=0).batch(16),
        lambda ds: ds.repeat(2).shuffle(150, seed=0).shard(9, 1).padded_batch(16).prefetch(),
        lambda ds: ds.filter(lambda x, y: y == 3).map(lambda x, y: x + y, 2).cache(),
    ):
        assert plain(steps(stored)) == plain(steps(held))
    assert stored._plan.content_key() == held._plan.content_key()
    assert_resumable(stored.shuffle(20, seed=1).batch(50))


def test_an_hdf5_array_outlives_its_open_file_and_travels_by_path(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["names"] = np.ones((2, 10_000)), ["a", "b"]
        ds = D.from_tensor_slices((file["x"], file["names"]))
    assert len(pickled := pickle.dumps(ds)) < 2000
    assert plain(ds) == plain(pickle.loads(pickled)) == [([1] * 10_000, b"a"), ([1] * 10_000, b"b")]


@pytest.mark.parametrize(
    "view",
    [
        lambda tokens: tokens[::-2],
        lambda tokens: np.asarray(tokens).reshape(-1, 10)[:, 2:7],
        lambda tokens: np.lib.stride_tricks.sliding_window_view(tokens, 65)[::64],
        lambda tokens: np.lib.stride_tricks.sliding_window_view(tokens, 65, subok=True)[3::64],
    ],
)
def test_strided_views_of_a_memory_map_travel_by_path(tmp_path, view):
    np.save(tmp_path / "x.npy", np.arange(20_000))
    rows = view(np.load(tmp_path / "x.npy", mmap_mode="r"))
    pickled = pickle.dumps(D.from_tensor_slices(rows))
    assert len(pickled) < 2000
    assert len(pickle.dumps(pickle.loads(pickled))) < 2000
    assert plain(pickle.loads(pickled)) == rows.tolist()


def test_a_partial_last_record_fails_before_anything_is_read_by_position(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(4 * 300 + 1))
    ds, seen = fl.FixedLengthRecordDataset(tmp_path / "a.bin", 4), []
    for use in len, lambda ds: ds[0], lambda ds: next(iter(ds.map(len).shuffle())), lambda ds: len(ds.batch(7)):
        with pytest.raises(fl.DataLossError, match=r"a\.bin, record 301: only 1 of its 4 bytes"):
            use(ds)
    with pytest.raises(fl.DataLossError, match="record 301"):
        list(ds.map(seen.append).cache())
    assert len(seen) == len(ds.take(300)) == len(list(ds.take(300).shuffle())) == 300
    assert len(list(fl.FixedLengthRecordDataset(tmp_path / "a.bin", 4, on_corrupt="skip"))) == 300
