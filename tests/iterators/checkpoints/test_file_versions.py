"""Files are measured when they are listed or opened, so a save needs no I/O and still notices a change."""

import os
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl

D = fl.Dataset
SOURCES = {
    "listed": fl.TextLineDataset,
    "in parallel": lambda paths: fl.TextLineDataset(paths, num_parallel_reads=2),
    "interleaved": lambda paths: D.list_files(paths, seed=0).interleave(fl.TextLineDataset, 2),
    "behind a buffer": lambda paths: fl.TextLineDataset(paths).shuffle(3, seed=0).prefetch(),
    "indexed": lambda paths: fl.TextLineDataset(paths, index=True, index_dir=os.path.dirname(paths[0])).shuffle(seed=0),
    "opened by a function": lambda paths: D.from_tensor_slices(paths).interleave(fl.TextLineDataset, len(paths)),
}


def write_files(folder, count):
    for number in range(count):
        (folder / f"{number}.txt").write_text("".join(f"{number}-{line}\n" for line in range(8)))
    return [str(folder / f"{number}.txt") for number in range(count)]


def replace(path):
    with open(f"{path}.new", "w") as file:
        file.write("a newer, longer line\n" * 9)
    os.replace(f"{path}.new", path)


@pytest.mark.filterwarnings("ignore:This seeded dataset")
@given(source=st.sampled_from(sorted(SOURCES)), count=st.integers(1, 3), cut=st.integers(3, 7), which=st.integers(0, 2))
def test_a_file_replaced_before_the_first_save_is_noticed(tmp_path_factory, source, count, cut, which):
    paths = write_files(tmp_path_factory.mktemp("files"), count)
    with iter(SOURCES[source](paths)) as it:
        list(islice(it, cut))
    replace(paths[which % count])
    with pytest.raises(fl.CheckpointError, match=rf"{which % count}\.txt"):
        iter(SOURCES[source](paths)).load_state_dict(it.state_dict())


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_a_save_touches_no_file(tmp_path, monkeypatch, source):
    paths = write_files(tmp_path, 3)
    fresh, started = iter(source(paths)), iter(source(paths))
    next(started)
    started.close()
    with monkeypatch.context() as patch:
        for name in ("stat", "open", "listdir"):
            patch.setattr(os, name, None)
        states = [fresh.state_dict(), started.state_dict()]
    fresh.load_state_dict(states[1])
    assert len(list(fresh)) == 23


def test_a_file_replaced_between_iter_and_its_opening_counts_as_it_was_read(tmp_path):
    paths = write_files(tmp_path, 1)
    it = iter(fl.TextLineDataset(paths))
    it.state_dict()
    replace(paths[0])
    next(it)
    resumed = iter(fl.TextLineDataset(paths))
    resumed.load_state_dict(it.state_dict())
    assert list(resumed) == list(it) == ["a newer, longer line"] * 8


@pytest.mark.parametrize("source", ["listed", "opened by a function"])
def test_a_file_replaced_while_a_cache_fills_makes_it_stale(tmp_path, source):
    paths = write_files(tmp_path, 2)
    it = iter(SOURCES[source](paths).cache(tmp_path / "cache"))
    next(it)
    replace(paths[0])
    assert "0-7" in list(it)
    assert "0-7" not in list(SOURCES[source](paths).cache(tmp_path / "cache"))
