"""`rebatch` and `pad_last_batch`."""

import numpy as np
import pytest

import feedline as fl

D = fl.Dataset


def lists(ds):
    return [batch.tolist() for batch in ds]


@pytest.mark.parametrize(
    ("sizes", "drop", "expected"),
    [
        (3, False, [[0, 1, 2], [3, 4, 5], [6]]),
        (np.array(3), True, [[0, 1, 2], [3, 4, 5]]),
        ([2, 1, 3], False, [[0, 1], [2], [3, 4, 5], [6]]),
        (np.array([3, 1]), True, [[0, 1, 2], [3], [4, 5, 6]]),
    ],
)
def test_rebatch_gives_the_sizes_in_turn(sizes, drop, expected):
    ds = D.range(7).batch(4).rebatch(sizes, drop)
    assert (lists(ds), len(ds)) == (expected, len(expected))


def test_rebatch_keeps_ragged_leaves_ragged_and_dense_ones_dense():
    rows = D.range(5).map(lambda x: {"ids": [int(x)] * int(x % 3), "x": x}).ragged_batch(1).rebatch(3)
    assert [(batch["ids"].to_list(), batch["x"].tolist()) for batch in rows] == [
        ([[], [1], [2, 2]], [0, 1, 2]),
        ([[], [4]], [3, 4]),
    ]
    assert D.range(4).batch(2).rebatch(3, True).element_spec == fl.TensorSpec((3,), np.int64)


def test_rebatch_splits_padded_batches_and_names_the_one_that_it_cannot_join():
    padded = D.from_sequence([[1], [2], [3], [4, 4]]).padded_batch(2)
    assert lists(padded.rebatch(1)) == [[[1]], [[2]], [[3, 0]], [[4, 4]]]
    batches = iter(padded.rebatch([1, 2]))
    assert next(batches).tolist() == [[1]]
    with pytest.raises(fl.InvalidArgumentError, match=r"rebatch\(\) on batch 1"):
        next(batches)


@pytest.mark.parametrize("sizes", [0, [], [2, 0], 1.5, "2"])
def test_rebatch_refuses_bad_sizes(sizes):
    with pytest.raises(fl.InvalidArgumentError, match="batch_size"):
        D.range(4).batch(2).rebatch(sizes)


def test_pad_last_batch_batches_unless_that_has_been_done():
    numbers = D.range(1, 6)
    expected = [([1, 2, 3], [True] * 3), ([4, 5, 0], [True, True, False])]
    for ds in (numbers, numbers.batch(3), numbers.batch(3).map(abs).prefetch(), numbers.batch(2).unbatch()):
        padded = ds.pad_last_batch(3)
        assert [(batch.tolist(), mask.tolist()) for batch, mask in padded] == expected
        assert padded.element_spec == (fl.TensorSpec((3,), np.int64), fl.TensorSpec((3,), bool))
    assert numbers.pad_last_batch(3)[1][0].tolist() == [4, 5, 0]


def test_pad_last_batch_fills_every_kind_of_leaf():
    def leaves(batch):
        return {
            "floats": np.ones((1, 2), np.float16),
            "text": np.array(["a"], object),
            "list": [b"a"],
            "ragged": fl.Ragged([1, 2], [0, 2]),
            "sparse": fl.Sparse([2.0], [1], [0, 1], 2),
        }

    batch, mask = D.range(1).batch(2).map(leaves).pad_last_batch(2).get_single_element()
    expected = {
        "floats": np.array([[1, 1], [0, 0]], np.float16),
        "text": np.array(["a", ""], object),
        "list": [b"a", b""],
        "ragged": fl.Ragged([1, 2], [0, 2, 2]),
        "sparse": fl.Sparse([2.0], [1], [0, 1, 1], 2),
    }
    fl.testing.assert_same((batch, mask), (expected, np.array([True, False])))


def test_pad_last_batch_keeps_a_tensors_dtype():
    torch = pytest.importorskip("torch")
    batch, _ = D.from_sequence([torch.ones(1, dtype=torch.bfloat16)]).pad_last_batch(2).get_single_element()
    assert (batch.dtype, batch.tolist()) == (torch.bfloat16, [[1], [0]])


def test_pad_last_batch_refuses_a_longer_batch():
    with pytest.raises(fl.InvalidArgumentError, match=r"batch of 4 rows.*rebatch\(3\)"):
        list(D.range(9).batch(4).pad_last_batch(3))


def test_padded_batches_resume_on_another_number_of_ranks():
    first = iter(D.range(7).shard(2, 0).pad_last_batch(2))
    next(first)
    second = iter(D.range(7).shard(1, 0).pad_last_batch(4))
    second.load_state_dict(first.state_dict())
    assert [batch[mask].tolist() for batch, mask in second] == [[4, 5, 6]]
