"""Against an emulator of Google Cloud Storage, and against a stub for faults, pages, transcoding and tokens."""

import gzip
import itertools
import json
import random
import sys

import numpy as np
import pytest
import urllib3
from remote_servers import free_port, listening, serving
from store_stubs import GcsStub

import feedline as fl
from feedline.formats.storage import files

DATA = random.Random(0).randbytes(1_500_000)
LINES = [f"line {number}" for number in range(10_000)]
TEXT = "\n".join(LINES).encode()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Google's library must not look for credentials on the network, nor find a developer's."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def gcs():
    with serving(GcsStub()) as server:
        options = f"?endpoint_override=127.0.0.1:{server.server_port}&scheme=http"
        server.at = lambda path, login="anonymous@": f"gs://{login}b/{path}{options}"
        yield server


def names(pattern):
    return [path.partition("b/")[2].partition("?")[0] for path in files.expand_paths(pattern)]


def test_writing_listing_reading_and_restoring_with_the_emulator(monkeypatch):
    pytest.importorskip("gcp_storage_emulator")
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "--port", str(port), "-M"]
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
    with listening(command, port):
        assert urllib3.request("POST", f"{endpoint}/storage/v1/b?project=test", json={"name": "data"}).status == 200
        contents = {"d/de/a b+%.bin": DATA, "d/en/a.bin": DATA[:1000]}
        for name, data in contents.items():
            with files.atomic_write(f"gs://data/{name}") as file:
                file.write(data)
        urls = tuple(f"gs://data/{name}" for name in contents)
        assert files.expand_paths("gs://data/d") == files.expand_paths("gs://data/d/*/*.bin") == urls
        assert list(map(files.read_bytes, urls)) == list(contents.values())
        with iter(fl.FixedLengthRecordDataset("gs://data/d", 1000)) as iterator:
            saver = fl.Saver({"train": iterator}, max_to_keep=1)
            assert saver.restore("gs://data/run") is None
            for step in range(2):
                next(iterator)
                saver.save("gs://data/run", step)
            next(iterator)
            assert saver.restore("gs://data/run") == 1 and b"".join(iterator) == DATA[2000:] + DATA[:1000]
        assert files.list_folder("gs://data/run") == ["feedline-1.json"]


def test_folders_are_found_with_and_without_markers_on_every_page(gcs):
    wanted = [f"d/{language}/a" for language in ("de", "en", "es", "fr", "it")]
    gcs.files = dict.fromkeys(["d/", "d/en/", "d2/x/a", *wanted], b"")
    for pattern in "d", "d/", "d/*/a", "d/**/a":
        assert names(gcs.at(pattern)) == wanted
    faults = itertools.cycle([None, 503])
    gcs.fault = lambda offset: next(faults)
    assert files.list_folder(gcs.at("d")) == ["de", "en", "es", "fr", "it"]


@pytest.mark.filterwarnings("ignore:This rank reads")
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_an_object_with_content_encoding_gzip_is_whole_and_resumable(gcs, name):
    gcs.files[name], gcs.gzipped = gzip.compress(TEXT), {name}
    dataset = fl.TextLineDataset(gcs.at("*"), compression_type="GZIP" if name.endswith(".gz") else "")
    with iter(dataset) as first, iter(dataset) as second:
        assert list(itertools.islice(first, 5000)) == LINES[:5000]
        second.load_state_dict(first.state_dict())
        assert list(second) == list(first) == LINES[5000:]
    lanes = fl.Dataset.from_lanes(lambda lane: lane.share(dataset), 3)
    assert sorted(lanes) == sorted(LINES)


def test_content_encoding_is_undone_for_formats_that_detect_no_compression(gcs):
    tokens = np.arange(1000, dtype=np.uint16)
    gcs.files["a.bin"], gcs.gzipped = gzip.compress(tokens.tobytes()), {"a.bin"}
    assert b"".join(fl.FixedLengthRecordDataset(gcs.at("a.bin"), 2)) == tokens.tobytes()
    assert np.array_equal(np.concatenate(list(fl.TokenDataset(gcs.at("a.bin"), 100, dtype=np.uint16))), tokens)


def test_a_small_file_is_one_request_and_no_byte_of_a_large_one_is_asked_for_twice(gcs):
    gcs.files = {"small": DATA[:300_000], "large": DATA}
    large, small = files.expand_paths(gcs.at("*"))
    gcs.requests.clear()
    assert files.read_bytes(small) == DATA[:300_000] and len(gcs.requests) == 1
    gcs.requests.clear()
    assert files.read_bytes(large) == DATA
    ranges = [request[2].removeprefix("bytes=").split("-") for request in gcs.requests]
    assert sum(int(last) - int(first) + 1 for first, last in ranges) == len(DATA)


def test_a_new_generation_is_not_mixed_with_the_old(gcs):
    gcs.files["data"] = DATA
    with files.open_file(gcs.at("data")) as file:
        gcs.files["data"] = DATA[::-1]
        with pytest.raises(fl.DataLossError, match="replaced or removed"):
            file.read()


def test_an_outage_costs_the_stated_attempts_and_is_not_an_empty_folder(gcs):
    gcs.fault = lambda offset: 503
    with pytest.raises(fl.RemoteFileError, match="8 attempts: HTTP 503"):
        files.list_folder(gcs.at("run"))
    assert len(gcs.requests) == 8


def test_a_name_that_looks_like_options_is_not_taken_for_another(gcs):
    gcs.files |= {"d/a.txt": b"a", "d/a.txt?page=2": b"b"}
    with pytest.raises(fl.InvalidArgumentError, match=r"'d/a\.txt\?page=2'.*rename"):
        fl.TextLineDataset(gcs.at("d"))
    assert list(fl.TextLineDataset(gcs.at("d/*.txt"))) == ["a"]


def test_anonymous_may_have_an_empty_password(gcs):
    gcs.files["a"] = b"data"
    assert files.read_bytes(gcs.at("a", "anonymous:@")) == b"data"


def test_options(gcs):
    gcs.files["a"] = b"x"
    assert files.read_bytes(gcs.at("a").replace("gs:", "gcs:") + "&retry_limit_seconds=5&project_id=p") == b"x"
    with pytest.raises(fl.InvalidArgumentError, match="endpoint_override"):
        files.read_bytes(gcs.at("a") + "&endpoint=x")


def test_a_service_accounts_token_is_sent_and_renewed(gcs, tmp_path):
    pytest.importorskip("cryptography")
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    gcs.files["a"] = b"x"
    with pytest.raises(fl.RemoteFileError, match="gs://anonymous@b/"):
        files.read_bytes(gcs.at("a", ""))
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()
    account = {"type": "service_account", "project_id": "p", "client_email": "test@example.invalid"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": key, "token_uri": f"{gcs.url}/token"}))
    for gcs.token_seconds, token in (1, "token-1"), (3600, "token-2"), (3600, "token-2"):
        assert files.read_bytes(gcs.at("a", "")) == b"x" and gcs.requests[-1][3] == f"Bearer {token}"
