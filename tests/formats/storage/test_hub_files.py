"""Against a stub of the Hugging Face Hub."""

import random

import pytest
from remote_servers import WebServer, serving
from store_stubs import HubStub

import feedline as fl
from feedline.formats.storage import files, remote_file

config = pytest.importorskip("fsspec.config")
constants = pytest.importorskip("huggingface_hub.constants")

ROOT = "hf://datasets/me/set"


@pytest.fixture
def hub(monkeypatch):
    with serving(WebServer()) as cdn, serving(HubStub(cdn)) as server:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.delenv("HF_OIDC_RESOURCE", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setitem(config.conf, "hf", {})
        yield server


def shards(word):
    return {f"train/{number}.txt": f"{word} {number}\n".encode() for number in range(5)}


def test_folders_globs_and_braces_name_the_files_of_one_commit(hub):
    commit = hub.commit(shards("old") | {"README.md": b"", "train/.gitattributes": b""})
    wanted = tuple(f"{ROOT}@{commit}/{name}" for name in shards(""))
    for pattern in "/train", "/train/", "/*/*.txt", "/**/*.txt", "/train/{0..4}.txt", "@main/train", f"@{commit}/train":
        assert files.expand_paths(ROOT + pattern) == wanted
    assert len(files.expand_paths(ROOT)) == 6


@pytest.mark.parametrize("written", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet"])
def test_a_revision_with_slashes(hub, written):
    hub.commit({"a b#.txt": b"converted"}, "refs/convert/parquet")
    assert list(fl.TextLineDataset(f"{ROOT}@{written}/a b#.txt")) == ["converted"]


D, URLS = fl.Dataset, [f"{ROOT}/{name}" for name in shards("")]
PIPELINES = {
    "a list": lambda: fl.TextLineDataset(URLS),
    "list_files": lambda: D.list_files(URLS).flat_map(fl.TextLineDataset),
    "a dataset of paths": lambda: fl.TextLineDataset(D.from_tensor_slices(URLS)),
    "those shuffled": lambda: fl.TextLineDataset(D.from_tensor_slices(URLS)).shuffle_files(),
    "a function": lambda: D.from_tensor_slices(URLS).flat_map(fl.TextLineDataset),
    "lanes": lambda: D.from_lanes(lambda lane: lane.share(fl.TextLineDataset(URLS)), 5),
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_a_commit_during_an_epoch_is_not_seen(hub, pipeline):
    def commit_after_the_first_answer(offset):
        if len(hub.requests) > 1 and len(hub.commits) == 1:
            hub.commit(shards("new"))

    hub.commit(shards("old"))
    hub.fault = commit_after_the_first_answer
    assert sorted(pipeline()) == [f"old {number}" for number in range(5)]
    assert sorted(pipeline()) == [f"new {number}" for number in range(5)]


def test_a_checkpoint_outlives_a_commit_that_leaves_its_files_alone(hub):
    hub.commit(shards("old"))
    with iter(fl.TextLineDataset(f"{ROOT}/train")) as iterator:
        next(iterator)
        state = iterator.state_dict()
    hub.commit(shards("old") | {"README.md": b"news"})
    with iter(fl.TextLineDataset(f"{ROOT}/train")) as iterator:
        iterator.load_state_dict(state)
        assert next(iterator) == "old 1"
    hub.commit(shards("longer"))
    with iter(fl.TextLineDataset(f"{ROOT}/train")) as iterator, pytest.raises(fl.CheckpointError):
        iterator.load_state_dict(state)


def test_a_file_is_resolved_once_and_the_token_stays_with_the_hub(hub, monkeypatch):
    monkeypatch.setattr(remote_file, "PIECE_BYTES", 300_000)
    hub.commit({"data": (data := random.Random(0).randbytes(1_500_000))})
    assert b"".join(fl.FixedLengthRecordDataset(f"{ROOT}/data", 1000)) == data
    assert sum("/resolve/" in request[1] for request in hub.requests) == 1 and len(hub.cdn.requests) > 3
    assert {request[3] for request in hub.requests} == {"Bearer dummy"}
    assert {request[3] for request in hub.cdn.requests} == {None}


def test_a_new_process_takes_the_endpoint_from_its_environment(hub, run_python, tmp_path):
    hub.commit(shards("old"))
    script = f"import feedline as fl; print(*fl.TextLineDataset('{ROOT}/train/0.txt'))"
    assert run_python(script, env={"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}).stdout == "old 0\n"


def test_what_is_missing_is_named(hub):
    hub.commit(shards("old"))
    for url, message in {
        f"{ROOT}@v2/train": "no dataset me/set@v2",
        "hf://datasets/me/other/train": "no dataset me/other",
        f"{ROOT}/test/*": "no file matches",
        "hf://datasets/me": "owner/name",
    }.items():
        with pytest.raises(fl.InvalidArgumentError, match=message):
            fl.TextLineDataset(url)
    hub.fault = lambda offset: 401
    with pytest.raises(fl.RemoteFileError, match="HF_TOKEN"):
        fl.TextLineDataset(ROOT)
