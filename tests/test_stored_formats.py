"""What each version stored must still open. tests/golden/make.py wrote the files, from golden_cases.py."""

import inspect
import json
import os
import pickle
import re
import shutil
from hashlib import sha256
from pathlib import Path

import golden_cases as cases
import numpy as np
import pytest

import feedline as fl
from feedline.iterators.checkpoints.state import VERSION

GOLDEN = Path(__file__).with_name("golden")
FOLDERS = sorted(GOLDEN.glob("v*"))
# Released folders stand for what is on users' disks. Nothing in them may change.
RELEASED = {"v1": "e2083f0598a3d1634a411d652224eb76d0b31838281dd2ff0db04a20c7e328f1"}


def entries(folder, stem):
    return {
        name: value for path in folder.glob(f"{stem}*.json") for name, value in json.loads(path.read_text()).items()
    }


STORED = [(folder, name) for folder in FOLDERS for name in sorted(entries(folder, "states"))]

each_version = pytest.mark.parametrize("golden", FOLDERS, indirect=True, ids=lambda folder: folder.name)
IS_NUMPY_1 = np.__version__.startswith("1.")
needs_fixed_path = pytest.mark.skipif(not cases.HERE.exists(), reason="the stored paths start with /proc/self/cwd")


@pytest.fixture
def golden(request, tmp_path, monkeypatch):
    """Works in a copy of one version's files, and gives the elements that were recorded with them."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "golden"))
    cases.pin_times()
    return entries(Path(), "expected")


def identities(folder):
    """A file that is written again is renamed into place, and so gets another inode."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


@pytest.mark.parametrize(("golden", "name"), STORED, indirect=["golden"], ids=lambda value: Path(value).name)
def test_a_state_gives_the_recorded_continuation(golden, name):
    with cases.started(cases.PROGRAMS[name]) as program:
        program.saved.load_state_dict(entries(Path(), "states")[name])
        assert program.go_on() == golden[name]
    assert golden[name][0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_version
@pytest.mark.parametrize("name", ["files as children", "shuffling loader", "initializable iterator"])
def test_a_state_comes_back_from_torchs_distributed_checkpoints(golden, name):
    """They fill in the state of a fresh iterator, key by key."""
    checkpoints = pytest.importorskip("torch.distributed.checkpoint")
    checkpoints.save({"data": entries(Path(), "states")[name]}, checkpoint_id="torch", no_dist=True)
    with cases.started(cases.PROGRAMS[name]) as program:
        checkpoints.load({"data": program.saved}, checkpoint_id="torch", no_dist=True)
        assert program.go_on() == golden[name]


@each_version
def test_a_savers_folder_and_an_iterators_file_restore(golden):
    with cases.started(cases.saver) as program:
        assert program.saved.restore("saver") == 5
        assert program.go_on() == golden["saver"]
    with iter(cases.numbers()) as iterator:
        iterator.restore("iterator.json")
        assert cases.take(iterator) == golden["file"]


@each_version
@needs_fixed_path
@pytest.mark.parametrize(
    "name", ["range", "arrays", "files", "own types", "ragged source", "sparse source", "dropping", "many files"]
)
def test_a_cache_is_read_and_not_rebuilt(golden, name):
    if IS_NUMPY_1 and name.endswith("source"):
        pytest.skip("the key of objects in memory is a checksum of their pickle, which names NumPy's modules")
    before, calls = identities("caches"), []
    assert cases.plain(cases.cached(calls)[name]) == golden[f"cache of {name}"]
    assert (calls, identities("caches")) == ([], before)


@each_version
@needs_fixed_path
def test_a_state_from_a_stored_cache_restores_once_the_cache_is_gone(golden):
    first, second = (iter(cases.cached([])["many files"]) for _ in range(2))
    head = cases.take(first, 5)
    shutil.rmtree("caches")
    second.load_state_dict(first.state_dict())
    assert head + cases.take(second) == golden["cache of many files"]
    first.close()


@each_version
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.skipif(IS_NUMPY_1, reason="NumPy 1 cannot load a plain pickle of NumPy 2's arrays")
def test_pickled_batches_open(golden, protocol):
    batch = pickle.loads(Path(f"pickles/own-types-{protocol}.pickle").read_bytes())
    assert list(map(type, batch.values())) == [fl.Ragged, fl.Ragged, fl.Sparse]
    assert cases.plain(batch) == golden["pickles"]


@pytest.mark.parametrize("version", RELEASED)
def test_a_releases_files_are_as_it_wrote_them(version):
    digest = sha256()
    for path in sorted(path for path in (GOLDEN / version).rglob("*") if path.is_file()):
        digest.update(path.relative_to(GOLDEN).as_posix().encode() + path.read_bytes())
    assert digest.hexdigest() == RELEASED[version]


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
    for name, method in inspect.getmembers(fl.Dataset, callable):
        if not name.startswith("_") and "Dataset[" in str(inspect.signature(method).return_annotation):
            makers.add(name)
    # It has no cursor of its own.
    assert makers - set(re.findall(r"\.(\w+)\(", inspect.getsource(cases))) == {"progress"}
