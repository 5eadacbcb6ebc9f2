"""Run by test_jax.py, in a process that has four virtual devices."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from feedline.integrations.jax import to_device

D = fl.Dataset
DEVICES = jax.devices("cpu")
ROWS = NamedSharding(Mesh(DEVICES, ["data"]), PartitionSpec("data"))


def placed(batch, sharding=None):
    return D.range(1).map(lambda _: batch).apply(to_device(sharding)).get_single_element()


def test_each_device_gets_its_rows_and_the_last_batch_is_padded():
    batches = list(D.range(1, 11).pad_last_batch(8).apply(to_device(ROWS)))
    assert {array.sharding for batch in batches for array in batch} == {ROWS}
    assert [shard.data.tolist() for shard in batches[0][0].addressable_shards] == [[1, 2], [3, 4], [5, 6], [7, 8]]
    assert sum(jax.jit(lambda rows, mask: (rows * mask).sum())(*batch) for batch in batches) == 55


def test_a_tree_of_shardings_and_what_stays_on_the_host():
    batch = {"x": (np.ones(4), np.float32(2)), "y": np.arange(2, dtype=">i4"), "name": np.array(["a"], object)}
    found = placed(batch, {"name": None, "y": DEVICES[3], "x": ROWS})
    assert (found["x"][0].sharding, found["y"].devices(), found["y"].tolist()) == (ROWS, {DEVICES[3]}, [0, 1])
    assert found["x"][1].sharding.is_fully_replicated
    assert found["name"].tolist() == ["a"]


@pytest.mark.parametrize("sharding", [None, ROWS])
def test_ragged_is_a_pytree(sharding):
    rows = placed(fl.Ragged(fl.Ragged([1, 2, 3], [0, 2, 3]), [0, 0, 2]), sharding)
    assert [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rows)] == [True] * 3
    assert jax.jit(lambda rows: rows)(rows).to_list() == [[], [[1, 2], [3]]]
    assert jax.jit(lambda rows: rows.values.row_lengths())(rows).tolist() == [2, 1]


def test_it_resumes_and_on_other_devices():
    batches = D.range(24).shuffle(5, seed=0).batch(4)
    fl.testing.assert_resumable(batches.apply(to_device(ROWS)).map(np.asarray))
    with iter(batches.apply(to_device(ROWS))) as first, iter(batches.apply(to_device())) as second:
        next(first)
        second.load_state_dict(first.state_dict())
        assert [batch.tolist() for batch in second] == [batch.tolist() for batch in first]


@pytest.mark.parametrize(
    ("batch", "sharding", "words"),
    [
        ({"x": np.ones(3)}, ROWS, r"element\['x'\] has shape \(3,\).*pad_last_batch"),
        ({"id": np.array([1 << 40])}, None, "jax_enable_x64"),
        ({"x": np.ones(4)}, {"y": ROWS}, "the batch has a dict with keys"),
        (np.ones(4), PartitionSpec("data"), "takes a Sharding"),
        (fl.Sparse([1.0], [0], [0, 1], 2), None, "to_dense"),
    ],
)
def test_what_cannot_be_placed_is_refused(batch, sharding, words):
    with pytest.raises(fl.InvalidArgumentError, match=words):
        placed(batch, sharding)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")
def test_batches_reach_a_gpu():
    gpu = jax.devices("gpu")[0]
    batches = list(D.range(64).batch(8).apply(to_device(gpu)))
    assert [batch.devices() for batch in batches] == [{gpu}] * 8
    assert np.concatenate(batches).tolist() == list(range(64))
