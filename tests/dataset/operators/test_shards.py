"""Sharding, and resuming on another number of ranks."""

import json
import warnings
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size, build, pipelines
from shards import plain, values, write_shards

import feedline as fl

D = fl.Dataset


def augment(x, rng):
    return int(x) * 1000 + int(rng.integers(1000))


def resumed_in_phases(base, phases):
    """Everything that the ranks see, in global order. Each phase is (ranks, batch size, batches or None)."""
    seen, state = [], None
    for number, (ranks, batch_size, batches) in enumerate(phases):
        per_rank, states = [], []
        for rank in range(ranks):
            with iter(base.shard(ranks, rank).random_map(augment, seed=1).batch(batch_size).prefetch()) as it:
                assert it.elastic
                if state is not None:
                    it.load_state_dict(json.loads(state))
                per_rank.append([x for batch in islice(it, batches) for x in batch.tolist()])
                states.append(it.state_dict())
        seen += [xs[row] for row in range(len(per_rank[0])) for xs in per_rank if row < len(xs)]
        if len(set(map(len, per_rank))) > 1 or batches is None:
            break
        assert all(other["cursor"] == states[0]["cursor"] for other in states)
        state = json.dumps(states[number % ranks])
    return seen


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
def test_four_ranks_go_on_as_two_and_then_three(tmp_path, kind):
    write_shards(tmp_path / "data", [90, 3, 0, 110])
    if kind == "indexed":
        records = fl.TFRecordDataset(tmp_path / "data", index=True, index_dir=tmp_path).shuffle(seed=0)
    else:
        records = D.list_files(tmp_path / "data", seed=0).interleave(fl.TFRecordDataset, 2, 3).shuffle(16, seed=0)
    base = values(records.repeat(2)).with_epoch(0)
    assert resumed_in_phases(base, [(4, 5, 7), (2, 3, 11), (3, 4, None)]) == list(base.random_map(augment, seed=1))


@settings(max_examples=120)
@given(
    pipeline=pipelines(depth=3),
    phases=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2)), max_size=3),
    ranks=st.integers(1, 4),
    rows=st.sampled_from([1, 3, 1000]),
)
def test_any_pipeline_resumes_on_any_ranks(tmp_path_factory, pipeline, phases, ranks, rows):
    folder = tmp_path_factory.getbasetemp()
    with block_size(rows):
        base = build(pipeline, folder).with_epoch(0)
        assert resumed_in_phases(base, [*phases, (ranks, 2, None)]) == list(
            base.shard(1, 0).random_map(augment, seed=1)
        )


def test_a_pipeline_that_is_not_elastic_refuses_other_shards():
    def rank(count, index):
        return iter(D.range(20).shard(count, index).shuffle(3, seed=0))

    state = rank(2, 0).state_dict()
    assert not rank(2, 0).elastic
    assert not iter(D.range(3)).elastic
    for other in (rank(2, 1), rank(4, 0)):
        with pytest.raises(
            fl.CheckpointError, match=r"shard has (num_shards=2|index=0) in the checkpoint.*nothing but maps"
        ):
            other.load_state_dict(state)


@pytest.mark.parametrize("counts", [[13], [1, 9, 3], [2]])
@pytest.mark.parametrize("index", [False, True])
def test_ranks_get_equal_counts_or_each_row_once(tmp_path, counts, index):
    ds = values(fl.TFRecordDataset(write_shards(tmp_path, counts), index=index, index_dir=tmp_path))
    assert [len(plain(ds.shard(4, rank, drop_remainder=True))) for rank in range(4)] == [sum(counts) // 4] * 4
    assert sorted(x for rank in range(4) for x in ds.shard(4, rank)) == list(range(sum(counts)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage")
def test_the_state_passes_through_torchs_checkpoints(tmp_path):
    torch = pytest.importorskip("torch")
    import torch.distributed.checkpoint as dcp

    paths = write_shards(tmp_path, [40, 40])

    def start():
        records = D.from_tensor_slices(paths).interleave(fl.TFRecordDataset).shuffle(5, seed=0)
        return iter(values(records).shard(2, 0).batch(4))

    it = start()
    next(it)
    torch.save({"data": it.state_dict()}, tmp_path / "state.pt")
    dcp.save({"data": it}, checkpoint_id=tmp_path / "distributed", no_dist=True)
    by_save, by_dcp = start(), start()
    by_save.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True)["data"])
    dcp.load({"data": by_dcp}, checkpoint_id=tmp_path / "distributed", no_dist=True)
    assert np.array_equal(rest := list(it), list(by_save))
    assert np.array_equal(rest, list(by_dcp))


UNEVEN = {
    "pack": lambda ds: ds.pack(8),
    "filter": lambda ds: ds.filter(len),
    "bucket_by_sequence_length": lambda ds: ds.bucket_by_sequence_length(len, [3], [2, 2]),
    "group_by_window": lambda ds: ds.group_by_window(len, lambda _, window: window, 2),
    "unique": lambda ds: ds.unique(),
    "take_while": lambda ds: ds.take_while(len),
    "ignore_errors": lambda ds: ds.ignore_errors(),
}


@pytest.mark.parametrize("call", UNEVEN)
def test_a_stage_that_undoes_drop_remainder_warns_and_its_fixes_do_not(call):
    rows, then = fl.Dataset.range(20).map(np.ones), UNEVEN[call]
    with pytest.warns(UserWarning, match=f"Put {call} before shard, or repeat before {call}") as caught:
        then(rows.shard(4, 1, drop_remainder=True).prefetch())
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        then(rows).shard(4, 1, drop_remainder=True)
        then(rows.shard(4, 1, drop_remainder=True).repeat()).take(3)
        then(rows.shard(4, 1))
        then(rows.shard(1, 0, drop_remainder=True))
