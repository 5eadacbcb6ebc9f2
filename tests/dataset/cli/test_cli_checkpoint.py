import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import feedline
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._cli.cursors import headway_of
from feedline.iterators.checkpoints.version1 import saved_run

D = fl.Dataset


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        Path(f"{name}.txt").write_text("".join(f"{number}\n" for number in range(20)))


def advanced(it, count):
    for _ in range(count):
        next(it)
    return it


def told(saveable):
    Path("state.json").write_text(json.dumps(saveable.state_dict()))
    done, words = feedline("checkpoint", "state.json", "--json"), feedline("checkpoint", "state.json")
    assert (done.status, words.status, words.err) == (0, 0, "")
    return done.json, words.out


def test_it_tells_the_epoch_the_position_and_the_files():
    facts, words = told(advanced(iter(fl.TextLineDataset("*.txt").batch(5).with_epoch(3)), 5))
    assert (facts["epoch"], facts["position"], facts["elements_batched"]) == (3, 5, 25)
    assert facts["files"] == [{"count": 3, "bytes": 150, "named": [{"name": f"{n}.txt", "bytes": 50} for n in "abc"]}]
    assert "Epoch 3, counting from 0: 5 batches delivered, with 25 elements." in words
    assert "Reading goes on in b.txt after 5 records." in words


def test_files_in_a_shuffled_order_are_not_named_by_guesswork():
    _, words = told(advanced(iter(fl.TextLineDataset(D.list_files("*.txt", seed=0))), 25))
    assert "number 2 of this epoch's order after 5 records" in words


def test_a_long_list_of_files_is_counted_in_full():
    for number in range(100):
        Path(f"part-{number:03}.log").write_text("x\n")
    facts, words = told(iter(fl.TextLineDataset("*.log")))
    (listing,) = facts["files"]
    assert [file["name"] for file in listing["named"]] == [f"part-{n:03}.log" for n in range(len(listing["named"]))]
    assert "100 files of 200 bytes: part-000.log" in words
    assert "at its start" in words


@pytest.mark.parametrize("source", [lambda: D.range(60), lambda: fl.TextLineDataset("*.txt")])
def test_an_elastic_checkpoint_has_a_global_position(source):
    facts, words = told(advanced(iter(source().shard(4, 1).map(int).batch(3)), 2))
    assert (facts["elastic"], facts["global_position"], facts["position"]) == (True, 24, None)
    assert "24 elements dealt out to all the ranks" in words


def test_an_initializable_iterator_has_its_feeds():
    count, data = fl.placeholder(np.int64, ()), fl.placeholder(np.int64, (None,))
    it = D.from_tensor_slices(data).take(count).make_initializable_iterator()
    assert "not been initialized" in told(it)[1]
    it.initialize({count: 7, data: np.arange(9)})
    facts, words = told(advanced(it, 2))
    assert (facts["feeds"], facts["position"]) == ([None, "7"], 2)
    assert "fed an array" in words


def test_a_reinitializable_iterator_has_its_active_initializer():
    it = fl.Iterator.from_structure(D.range(1).element_spec)
    _, second = it.make_initializer(D.range(3)), it.make_initializer(D.range(5))
    second()
    assert "Initializer 2 of 2 is active" in told(advanced(it, 1))[1]


def test_a_feedable_iterator_has_its_members():
    handle, member = fl.placeholder(str), iter(D.range(5))
    it = fl.Iterator.from_string_handle(handle)
    assert "not been fed" in told(it)[1]
    it.get_next({handle: (name := member.string_handle())})
    facts, _ = told(it)
    assert (facts["current"], facts["members"][name]["position"]) == (name, 1)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": range(10)}, {}])
def test_a_loader_has_its_epoch_and_batches(options):
    loader = fl.DataLoader(list(range(10)), 3, **options)
    list(loader)
    assert "Epoch 1, counting from 0: at its start" in told(loader)[1]
    it = advanced(iter(loader), 2)
    assert "Epoch 1, counting from 0: 2 batches delivered" in told(loader)[1]
    it.close()


def test_a_savers_folder_means_its_newest_step():
    class Model:
        def state_dict(self):
            return {"rate": 0.1}

        load_state_dict = None

    it = iter(D.range(9))
    saver = fl.Saver({"train": it, "model": Model()})
    for step in 9, 10:
        next(it)
        saver.save("saved", step)
    facts = feedline("checkpoint", "saved", "--json").json
    assert (facts["step"], facts["members"]["train"]["position"], facts["members"]["model"]) == (
        10,
        2,
        {"kind": "other"},
    )
    assert "a saver at step 10" in feedline("checkpoint", "saved").out


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda text: text.replace('"epoch":0', '"epoch":1'), "checksum"),
        (lambda text: text[:-9], "damaged"),
        (lambda text: text.replace('"version":2', '"version":99'), "Upgrade"),
        (lambda _: "[1]", "not a Feedline checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_status_1(spoil, problem):
    iter(D.range(3)).save("state.json")
    Path("state.json").write_text(spoil(Path("state.json").read_text()))
    done = feedline("checkpoint", "state.json")
    assert (done.status, problem in done.err, "state.json" in done.err) == (1, True, True)


def test_no_checkpoint_is_status_2():
    assert [feedline("checkpoint", path).status for path in ("missing", ".")] == [2, 2]


SOURCES = [
    lambda: D.range(40),
    lambda: D.from_sequence(list(range(40))),
    lambda: D.from_generator(lambda: range(40)),
    lambda: D.from_reader(lambda: range(40)),
    lambda: fl.TextLineDataset("a.txt").map(int),
    lambda: fl.TextLineDataset("*.txt", num_parallel_reads=2).map(int),
    lambda: fl.TextLineDataset("*.txt", index=True, index_dir="indexes").map(int),
    lambda: D.range(40).shuffle(seed=0, reshuffle_each_iteration=False),
    lambda: D.range(60).split([0.7, 0.3])[0],
]
STEPS = [
    lambda ds: ds.map(lambda x: x),
    lambda ds: ds.map(lambda x: x + 0 // int(x % 5)).ignore_errors(),
    lambda ds: ds.filter(lambda x: x % 3),
    lambda ds: ds.shuffle(4, seed=0, reshuffle_each_iteration=False),
    lambda ds: ds.repeat(2),
    lambda ds: ds.skip(3),
    lambda ds: ds.take(30),
    lambda ds: ds.take_while(lambda x: x < 35),
    lambda ds: ds.shard(2, 1),
    lambda ds: ds.prefetch(2),
    lambda ds: ds.unique(),
    lambda ds: ds.cache(),
    lambda ds: ds.batch(2).map(sum),
    lambda ds: ds.batch(2).unbatch(),
    lambda ds: ds.batch(2).pack(3).map(lambda row: row["tokens"][0]),
    lambda ds: ds.enumerate().map(lambda _, x: x),
    lambda ds: ds.scan(0, lambda state, x: (state, x)),
    lambda ds: ds.window(3, 2).map(lambda _: 1),
    lambda ds: ds.interleave(lambda x: D.range(x, x + 2), 2),
    lambda ds: ds.group_by_window(lambda x: x % 2, lambda _, window: window, 2),
    lambda ds: ds.batch(1).bucket_by_sequence_length(len, [5], [2, 2]).map(len),
    lambda ds: ds + D.range(3),
    lambda ds: D.zip(D.counter(), ds).map(lambda _, x: x),
    lambda ds: D.zip(ds, D.counter()).map(lambda x, _: x),
    lambda ds: D.sample_from_datasets([ds, D.range(5)], seed=0),
]


def positions_told(dataset):
    with iter(dataset) as it:
        states = [it.state_dict() for _ in zip(range(14), it, strict=False)]
    return [headway_of(stages, cursor.stream).position for stages, cursor in map(saved_run, states)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("step", STEPS)
def test_the_position_is_known_after_every_operator(step):
    for source in SOURCES[0], SOURCES[4]:
        found = positions_told(step(source()).take(99))
        assert found == list(range(1, len(found) + 1))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=300)
@given(st.sampled_from(SOURCES), st.lists(st.sampled_from(STEPS), max_size=4))
def test_a_position_that_is_told_is_the_count_delivered(source, steps):
    dataset = source()
    for step in steps:
        dataset = step(dataset)
    assert all(found in (None, count) for count, found in enumerate(positions_told(dataset), 1))


def lanes_on(ranks, tail=lambda ds: ds.batch(2)):
    rows = D.from_lanes(lambda lane: lane.share(fl.TextLineDataset("*.txt")).repeat(), 10)
    return [advanced(iter(tail(rows.skip(1).shard(ranks, rank))), 10) for rank in range(ranks)]


def merged(iterators):
    return SimpleNamespace(state_dict=lambda: fl.merge_states([it.state_dict() for it in iterators]))


def test_it_tells_each_lanes_place_and_what_can_restore_it():
    facts, words = told(lanes_on(2)[1])
    assert (facts["elastic"], facts["lanes_of_rank"], facts["position"]) == (False, [1, 2], 10)
    assert [(lane["lane"], lane["position"]) for lane in facts["lanes"]] == [(0, 5), (2, 4), (4, 4), (6, 4), (8, 4)]
    assert "It restores rank 1 of 2." in words and "Lane 2 has given 4 elements. repeat is in pass 1" in words
    assert "3 files of 150 bytes" in words and "share(count=10, index=0)" in words
    facts, words = told(merged(lanes_on(2)))
    assert (facts["elastic"], facts["global_position"], len(facts["lanes"])) == (True, 40, 10)
    assert "--json has the other 2 lanes." in words
    facts, words = told(merged(lanes_on(2, lambda ds: ds.shuffle(3))))
    assert (facts["ranks"], facts["members"]["rank 1"]["position"]) == (2, 10)
    assert "each to its own place" in words and "rank 1: 10 elements delivered." in words


def test_it_merges_the_newest_whole_step_of_many_ranks():
    savers = [fl.Saver({"train": it}, rank=rank, num_ranks=2) for rank, it in enumerate(lanes_on(2))]
    savers[0].save("saved", 1)
    assert "only some ranks have saved" in feedline("checkpoint", "saved").err
    savers[1].save("saved", 1)
    savers[1].save("saved", 2)
    facts, words = feedline("checkpoint", "saved", "--json").json, feedline("checkpoint", "saved").out
    assert (facts["step"], facts["ranks"], facts["members"]["train"]["global_position"]) == (1, 2, 40)
    assert "a saver at step 1, of 2 ranks" in words and "Step 2 is unfinished: 1 of 2 ranks have saved it." in words
