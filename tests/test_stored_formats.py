"""What each version stored must still open. tests/golden/make.py wrote the files, from golden_cases.py."""

import inspect
import json
import os
import re
import shutil
from pathlib import Path

import golden_cases as cases
import pytest

import feedline as fl
from feedline.iterators.state import VERSION

GOLDEN = Path(__file__).with_name("golden")
FOLDERS = sorted(GOLDEN.glob("v*"))
STORED = [(folder, name) for folder in FOLDERS for name in json.loads((folder / "states.json").read_text())]

each_version = pytest.mark.parametrize("golden", FOLDERS, indirect=True, ids=lambda folder: folder.name)
needs_fixed_path = pytest.mark.skipif(not cases.HERE.exists(), reason="the stored paths start with /proc/self/cwd")


@pytest.fixture
def golden(request, tmp_path, monkeypatch):
    """Works in a copy of one version's files, and gives the elements that were recorded with them."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "golden"))
    cases.pin_times()
    return json.loads(Path("expected.json").read_text())


def identities(folder):
    """A file that is written again is renamed into place, and so gets another inode."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("golden", "name"), STORED, indirect=["golden"], ids=lambda value: Path(value).name)
def test_a_state_gives_the_recorded_continuation(golden, name):
    with cases.started(cases.PROGRAMS[name]) as program:
        program.saved.load_state_dict(json.loads(Path("states.json").read_text())[name])
        assert program.go_on() == golden[name]
    assert golden[name][0]


@each_version
def test_a_savers_folder_and_an_iterators_file_restore(golden):
    with cases.started(cases.saver) as program:
        assert program.saved.restore("saver") == 5
        assert program.go_on() == golden["saver"]
    with iter(cases.numbers()) as iterator:
        iterator.restore("iterator.json")
        assert cases.take(iterator) == golden["file"]


@each_version
@pytest.mark.parametrize("name", ["range", "arrays", pytest.param("files", marks=needs_fixed_path)])
def test_a_cache_is_read_and_not_rebuilt(golden, name):
    before, calls = identities("caches"), []
    assert cases.plain(cases.cached(calls)[name]) == golden[f"cache of {name}"]
    assert (calls, identities("caches")) == ([], before)


@each_version
@needs_fixed_path
@pytest.mark.parametrize("name", ["tfrecord", "text", "json lines"])
def test_an_index_is_read_and_not_rebuilt(golden, name):
    before = identities("indexes")
    assert cases.plain(cases.indexed()[name]) == golden[f"index of {name}"]
    assert identities("indexes") == before


@each_version
@needs_fixed_path
def test_they_are_rebuilt_once_the_data_has_changed(golden):
    before, calls = identities("indexes"), []
    os.utime("data/a.txt")
    assert cases.plain(cases.indexed()["text"]) == golden["index of text"]
    assert cases.plain(cases.cached(calls)["files"]) == golden["cache of files"]
    assert identities("indexes") != before
    assert len(calls) == len(golden["cache of files"])


def test_the_current_version_has_a_state_for_every_source_and_operator():
    assert {name for folder, name in STORED if folder.name == f"v{VERSION}"} == set(cases.PROGRAMS)
    makers = {name for name in fl.__all__ if name.endswith("Dataset")} - {"Dataset", "MapDataset"}
    for name, method in inspect.getmembers(fl.Dataset, inspect.isroutine):
        if not name.startswith("_") and "Dataset[" in str(inspect.signature(method).return_annotation):
            makers.add(name)
    # These two have no cursor of their own.
    assert makers - set(re.findall(r"\.(\w+)\(", inspect.getsource(cases))) == {"apply", "progress"}
