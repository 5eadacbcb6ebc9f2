"""`feedline.torch.to_device`. The tests that need a GPU skip without one."""

import threading

import numpy as np
import pytest

import feedline as fl

torch = pytest.importorskip("torch")
to_device = fl.torch.to_device

D = fl.Dataset
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def moved(batch, device):
    return D.range(1).map(lambda _: batch).apply(to_device(device)).get_single_element()


@each_device
def test_numbers_become_tensors_of_their_dtype_and_the_rest_stays(device):
    numbers = {
        "plain": np.arange(3, dtype=np.uint8),
        "scalar": np.float16(2),
        "reversed": np.arange(3)[::-1],
        "big endian": np.arange(3, dtype=">f4"),
        "read only": np.frombuffer(b"\0\1", bool),
    }
    others = (np.array(["a"], object), np.array(["2020-01-01"], "M8[D]"), None, 3)
    tensors, kept, (listed,) = moved((numbers, others, [torch.ones(2)]), device)
    assert {tensor.device.type for tensor in [*tensors.values(), listed]} == {device}
    for key, array in numbers.items():
        assert (tensors[key].tolist(), str(tensors[key].dtype)) == (array.tolist(), f"torch.{array.dtype.name}")
    fl.testing.assert_same(kept, others)


@each_device
def test_ragged_and_sparse_batches(device):
    ragged, sparse = fl.Ragged(fl.Ragged([1, 2, 3], [0, 2, 3]), [0, 0, 2]), fl.Sparse([1.0, 2.0], [2, 2], [0, 0, 2], 3)
    rows, matrix = moved((ragged, sparse), device)
    assert {part.device.type for part in (rows.offsets, rows.values.offsets, rows.values.values, matrix)} == {device}
    assert (rows.to_list(), matrix.to_dense().tolist()) == (ragged.to_list(), sparse.tolist())


def test_bfloat16_keeps_its_values():
    tensor = moved(np.array([1.5, -2], pytest.importorskip("ml_dtypes").bfloat16), "cpu")
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.5, -2])


@each_device
def test_it_resumes_at_the_last_batch_delivered(device):
    ds = D.range(20).shuffle(5, seed=0).batch(3).apply(to_device(device))
    fl.testing.assert_resumable(ds.map(lambda batch: batch.tolist()))


def test_a_state_restores_on_another_device_and_number_of_ranks():
    with iter(D.range(9).shard(2, 0).batch(2).apply(to_device("meta"))) as first:
        assert next(first).is_meta
    second = iter(D.range(9).shard(1, 0).batch(5).apply(to_device("cpu")))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in second] == [[4, 5, 6, 7, 8]]


def test_batches_are_prepared_before_they_are_asked_for():
    third = threading.Event()
    with iter(D.range(9).map(lambda x: third.set() if x == 2 else x).apply(to_device("cpu"))) as batches:
        next(batches)
        assert third.wait(30)


@pytest.mark.parametrize("device", ["cpuu", "cuda:99", None])
def test_a_device_that_is_not_there_is_refused_at_the_call(device):
    with pytest.raises(fl.InvalidArgumentError, match="to_device cannot use"):
        to_device(device)


@needs_gpu
def test_a_batch_is_not_written_over_while_a_slow_step_reads_it():
    sums = []
    for batch in D.range(50).map(lambda x: np.full(1 << 20, x)).apply(to_device("cuda")):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.sum())
    assert [int(total) for total in sums] == [n << 20 for n in range(50)]
