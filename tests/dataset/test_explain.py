import re

import numpy as np

import feedline as fl

D = fl.Dataset


def rows(dataset):
    lines = dataset.explain().partition("\n\n")[0].splitlines()[1:]
    return [re.match(r" *(.+?)  +(\w+ order)  +(\w+)", line).groups() for line in lines]


def never(*_):
    raise AssertionError("explain ran a function")


def test_each_stage_has_its_count_and_access():
    assert rows(D.range(2000).map(never).batch(3).repeat().filter(never)) == [
        ("2,000", "any order", "range"),
        ("2,000", "any order", "map"),
        ("667", "any order", "batch"),
        ("infinite", "any order", "repeat"),
        ("unknown", "in order", "filter"),
    ]


def test_stages_are_in_the_order_in_which_they_run():
    ds = D.range(10).map(never, 4).shard(2, 0)
    assert [name for *_, name in rows(ds)] == ["range", "shard", "map"]
    assert "Moved: shard" in ds.explain()
    assert "function=never, num_parallel_calls=4" in ds.explain()


def test_branches_are_indented():
    lines = D.zip(D.range(3), D.counter()).explain().splitlines()
    assert lines[1].index("range") == lines[2].index("counter") == lines[3].index("zip") + 2


def test_remarks_tell_of_seeds_elasticity_and_prefetch():
    first = D.range(9).shuffle(seed=0).shard(2, 0).batch(2).prefetch().explain()
    second = D.range(9).shard(2, 0).shuffle(3).explain()
    for in_first, in_second in ("seeded, in", "no seed in"), ("elastic.", "tied to"), ("prefetch(b", "No prefetch"):
        assert (in_first in first, in_first in second, in_second in first, in_second in second) == (1, 0, 0, 1)


def test_it_builds_no_index(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    ds = fl.TextLineDataset(tmp_path / "a.txt", index=True, index_dir=tmp_path / "indexes").shuffle(seed=0)
    assert rows(ds)[-1] == ("from index", "any order", "shuffle")
    assert not (tmp_path / "indexes").exists()


def test_it_names_the_placeholders():
    assert "name='n'" in D.range(fl.placeholder(np.int64, (), "n")).batch(2).explain().partition("Needs feeds")[2]


def test_it_says_what_a_rank_reads_and_what_can_resume_it(tmp_path):
    (tmp_path / "a.txt").write_text("line\n" * 1000)
    lines = fl.TextLineDataset(tmp_path / "a.txt")
    text = fl.Dataset.from_lanes(lambda lane: lane.share(lines).shuffle(9, seed=0), 8).shard(4, 1).batch(2).explain()
    assert "runs 2 of the 8 lanes (1, 5), and keeps all of their elements" in text
    assert "has 25.0% of TextLineDataset in its lanes, and reads 25.0% of it" in text
    assert "  shuffle(buffer_size=9, seed=0)" in text and "seeded, in shuffle" in text
    assert "fl.merge_states or a Saver, it restores any number of ranks" in text
    assert "and reads all of them" in lines.shard(4, 1).explain()
    assert "and reads only those" in fl.Dataset.range(9).shard(4, 1).explain()
