"""Exact, small, quick, checked and durable."""

import json
import os
import shutil
from itertools import islice

import numpy as np
import pytest
from shards import plain, values, write_shards

import feedline as fl
from feedline.testing import assert_resumable

D = fl.Dataset
pytestmark = pytest.mark.filterwarnings("ignore:This seeded dataset")


def advanced(ds, count):
    it = iter(ds)
    assert len(list(islice(it, count))) == count
    return it


def restored(ds, source):
    it = iter(ds)
    it.load_state_dict(json.loads(json.dumps(source.state_dict())))
    return it


def training(folder, buffer_size=7, workers=None):
    records = D.list_files(folder, seed=1).interleave(fl.TFRecordDataset, 2, 3, workers).shuffle(buffer_size, seed=2)
    return values(records).random_map(lambda x, rng: x + rng.random(), 3, workers).batch(3)


@pytest.mark.parametrize("compression_type", [None, "GZIP", "ZLIB"])
def test_every_cut_of_a_real_pipeline(tmp_path, compression_type):
    write_shards(tmp_path, [20, 0, 1, 33], compression_type)
    assert_resumable(training(tmp_path).unbatch().repeat(2).prefetch())


def test_later_epochs_match_after_a_restore(tmp_path):
    write_shards(tmp_path, [10, 10])
    first = iter(training(tmp_path).shuffle(3))
    first.next_epoch()
    list(first)
    second = restored(training(tmp_path).shuffle(3), first)
    for epoch in (1, 2, 3):
        assert (second.epoch, plain(second)) == (epoch, plain(first))
        first.next_epoch()
        second.next_epoch()


RESUME = """
    import json, sys, numpy as np, feedline as fl
    folder, workers, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    records = fl.Dataset.list_files(folder).interleave(fl.TFRecordDataset, 2, 3, workers).shuffle(7)
    rows = records.parse_example({"x": fl.FixedLenFeature((), np.int64)})
    rows = rows.group_by_window(lambda row: str(row["x"] % 3), lambda key, window: window, 2)
    it = iter(rows.random_map(lambda row, rng: row["x"] + rng.random(), None, workers).prefetch(workers))
    if len(sys.argv) > 4:
        [next(it) for _ in range(13)]
        it.save(path)
    else:
        it.restore(path)
    print(json.dumps(list(map(float, it))))
"""


def test_another_process_hash_seed_and_worker_count(tmp_path, run_python):
    write_shards(tmp_path / "data", [20, 15, 9])
    expected = run_python(RESUME, "data", 2, "state.json", "save").stdout
    assert len(json.loads(expected)) == 31
    for workers in (0, 1, 7):
        assert (
            run_python(RESUME, "data", workers, "state.json", env={"PYTHONHASHSEED": str(workers)}).stdout == expected
        )


def test_the_size_does_not_grow_with_records_buffers_progress_or_files(tmp_path):
    write_shards(tmp_path / "few", [400] * 10)
    write_shards(tmp_path / "many", [40] * 400)
    few = len(json.dumps(advanced(training(tmp_path / "few", 10), 40).state_dict()))
    many = len(json.dumps(advanced(training(tmp_path / "many", 2000), 4000).state_dict()))
    assert many < few + 50 < 1200


@pytest.mark.parametrize("cut", [1, 99, 350, 5000, 19_950, 20_000])
def test_a_restore_reads_at_most_five_buffers_however_often_it_is_done(cut):
    calls = []
    ds = D.range(20_000).map(lambda x: calls.append(x) or x).shuffle(100, seed=0)
    it = advanced(ds, cut)
    for _ in range(3):
        calls.clear()
        it = restored(ds, it)
        assert 0 < len(calls) <= 500


def test_children_far_apart_are_restored_without_what_lies_between():
    made = []
    ds = (
        D.range(5000).map(lambda x: made.append(x) or x).interleave(lambda x: D.range(10**6 if x % 1000 == 0 else 2), 4)
    )
    first = advanced(ds, 9000)
    made.clear()
    second = restored(ds, first)
    assert len(made) <= 4
    assert list(islice(second, 3000)) == list(islice(first, 3000))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (D.range(20).shuffle(5, 0).repeat(2).batch(3), "batch_size=2.*batch_size=3"),
        (D.range(20).shuffle(6, 0).repeat(2).batch(2), "buffer_size=5.*buffer_size=6"),
        (D.range(20).shuffle(5, 1).repeat(2).batch(2), "seed=0.*seed=1"),
        (D.range(20).shuffle(5).repeat(2).batch(2), "seed=0.*seed=None"),
        (D.range(21).shuffle(5, 0).repeat(2).batch(2), "stop=20.*stop=21"),
        (D.range(20).shuffle(5, 0).repeat(1).batch(2), "count=2.*count=1"),
        (
            D.range(20).shuffle(5, 0).filter(bool).repeat(2).batch(2),
            "After shuffle, the checkpoint has no stage where this pipeline has filter",
        ),
        (
            D.from_tensor_slices(np.zeros((20, 3))).shuffle(5, 0).repeat(2).batch(2),
            "has range where this pipeline has from_tensor_slices",
        ),
    ],
)
def test_another_pipeline_is_named_and_the_iterator_is_left_as_it_was(other, message):
    state = advanced(D.range(20).shuffle(5, 0).repeat(2).batch(2), 3).state_dict()
    it = advanced(other, 1)
    twin = restored(other, it)
    with pytest.raises(fl.CheckpointError, match=message):
        it.load_state_dict(state)
    assert plain(it) == plain(twin)


def test_every_kind_of_damage_is_noticed():
    ds = D.range(50).shuffle(5)
    state = advanced(ds, 30).state_dict()
    damaged = [
        None,
        {},
        [],
        state | {"epoch": 1},
        state | {"cursor": [30, None]},
        state | {"cursor": [31, *state["cursor"][1:]]},
        state | {"seeds": {1}},
    ]
    damaged += [{key: value for key, value in state.items() if key != gone} for gone in state]
    for wrong in damaged:
        with pytest.raises(fl.CheckpointError, match="damaged"):
            iter(ds).load_state_dict(wrong)
    with pytest.raises(fl.CheckpointError, match="Upgrade"):
        iter(ds).load_state_dict(state | {"version": 3})
    with pytest.raises(fl.CheckpointError, match="one-shot"):
        ds.make_initializable_iterator().load_state_dict(state)


def test_a_state_shares_nothing_with_its_iterator():
    it = advanced(D.range(50).shuffle(5), 30)
    text = json.dumps(state := it.state_dict())
    for value in state.values():
        if isinstance(value, list):
            value.clear()
    assert json.dumps(it.state_dict()) == text


@pytest.mark.parametrize("listed", [True, False])
def test_files_may_move_but_not_change(tmp_path, listed):
    def build(folder):
        paths = [str(folder / f"part-000{number}.tfrecord") for number in range(2)]
        return values(
            fl.TFRecordDataset(paths) if listed else D.from_tensor_slices(paths).interleave(fl.TFRecordDataset)
        )

    write_shards(tmp_path / "old", [5, 5])
    first = advanced(build(tmp_path / "old"), 3)
    first.state_dict()
    moved = build(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    assert list(restored(moved, first)) == list(moved)[3:]
    write_shards(tmp_path / "new", [5, 6])
    with pytest.raises(fl.CheckpointError, match=r"part-0001\.tfrecord"):
        restored(moved, first)
    os.remove(tmp_path / "new" / "part-0001.tfrecord")
    with pytest.raises(fl.CheckpointError, match=r"part-0001\.tfrecord"):
        restored(moved, first)


def test_weights_and_a_larger_repeat_count_are_free_to_change():
    def mix(weights):
        return D.sample_from_datasets([D.range(100), D.range(100, 200)], weights, seed=0)

    first = iter(mix([1, 1]))
    assert sorted([*islice(first, 50), *restored(mix([1, 9]), first)]) == list(range(200))
    for cut in (3, 18, 20):
        first = iter(D.range(10).map(int).repeat(2).shuffle(6, seed=0))
        longer = D.range(10).map(int).repeat(4).shuffle(6, seed=0)
        found, it = list(islice(first, cut)), restored(longer, first)
        while (element := next(it, None)) is not None:
            found.append(element)
            it = restored(longer, it)
        assert sorted(found) == sorted(list(range(10)) * 4)


@pytest.mark.parametrize("chain", [lambda ds: ds, lambda ds: ds.shuffle(4, 0), lambda ds: ds.flat_map(D.range)])
def test_a_replay_that_comes_up_short_raises(chain):
    state = advanced(chain(D.from_generator(lambda: range(30))), 20).state_dict()
    with pytest.raises(fl.CheckpointError, match="same results"):
        iter(chain(D.from_generator(lambda: range(4)))).load_state_dict(state)


class Step:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_saver_keeps_the_newest_steps(tmp_path):
    it, step, folder = iter(D.range(100)), Step(), tmp_path / "new" / "folder"
    saver = fl.Saver({"train": fl.make_saveable_from_iterator(it), "step": step}, max_to_keep=2)
    assert saver.restore(folder) is fl.latest_checkpoint(folder) is None
    for step.value in (8, 9, 10):
        next(it)
        path = saver.save(folder, step.value)
    assert (fl.latest_checkpoint(folder), len(os.listdir(folder))) == (path, 2)
    assert (saver.restore(folder, 9), step.value, next(it)) == (9, 9, 2)
    assert (saver.restore(folder), step.value, next(it)) == (10, 10, 3)
    with pytest.raises(fl.CheckpointError, match=r"step 8; it has \[9, 10\]"):
        saver.restore(folder, 8)


def test_a_saver_restores_all_or_nothing(tmp_path):
    path = fl.Saver({"a": advanced(D.range(9), 4), "b": iter(D.range(9))}).save(tmp_path, 1)
    first = iter(D.range(9))
    for others, message in [({"b": iter(D.range(8))}, "stop=8"), ({"c": Step()}, r"no state for \['c'\]")]:
        with pytest.raises(fl.CheckpointError, match=message):
            fl.Saver({"a": first} | others).restore(tmp_path)
    assert next(first) == 0
    os.truncate(path, 100)
    with pytest.raises(fl.CheckpointError, match=r"feedline-1\.json is damaged"):
        fl.Saver({"a": first}).restore(tmp_path)


@pytest.mark.parametrize("dies_in", ["fsync", "replace", "remove"])
def test_a_kill_during_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path, run_python, dies_in):
    script = """
        import os, sys, feedline as fl
        it = iter(fl.Dataset.range(9))
        saver = fl.Saver({"train": it}, max_to_keep=1)
        saver.save("saved", 0)
        next(it)
        setattr(os, sys.argv[1], lambda *_: os._exit(9))
        saver.save("saved", 1)
    """
    assert run_python(script, dies_in, check=False).returncode == 9
    it = iter(D.range(9))
    assert fl.Saver({"train": it}).restore(tmp_path / "saved") == next(it) == (dies_in == "remove")


@pytest.mark.parametrize("chain", [lambda ds: ds.shuffle(seed=0), lambda ds: (ds + D.range(9)).shard(1, 0)])
def test_a_larger_repeat_count_is_refused_where_it_would_move_positions(chain):
    with pytest.raises(fl.CheckpointError, match="repeat count"):
        restored(chain(D.range(10).repeat(3)), advanced(chain(D.range(10).repeat(2)), 15))


def test_prefetch_may_be_added_anywhere(tmp_path):
    names, numbers = D.list_files(write_shards(tmp_path, [9]), shuffle=False), D.range(4)
    for build in (
        lambda ahead: ahead(numbers).repeat(2),
        lambda ahead: values(fl.TFRecordDataset(ahead(names))),
        lambda ahead: ahead(numbers + numbers) + numbers,
    ):
        first = advanced(build(lambda ds: ds), 5)
        assert list(restored(build(D.prefetch), first)) == list(first)


def test_a_saver_takes_one_checkpoints_path_and_warns_of_an_abandoned_run(tmp_path):
    saver = fl.Saver({"train": iter(D.range(9))})
    saver.save(tmp_path, 90)
    assert saver.restore(fl.latest_checkpoint(tmp_path)) == 90
    with pytest.warns(UserWarning, match="later steps"):
        saver.save(tmp_path, 81)


def test_a_repeat_inside_a_function_may_not_shrink_past_the_checkpoint():
    def iterator(count):
        return iter(D.range(1).flat_map(lambda _: D.range(2).map(int).repeat(count)))

    it = iterator(5)
    assert len(list(islice(it, 7))) == 7
    with pytest.raises(fl.CheckpointError, match="pass 4 of a repeat whose count is now 2"):
        iterator(2).load_state_dict(it.state_dict())
