"""Against a file system that has only what fsspec's guide asks for, and fails to order."""

import io
import os
from collections import Counter

import pytest

import feedline as fl
from feedline.formats.storage import files

fsspec = pytest.importorskip("fsspec")


class ClientError(Exception):
    """Like those of aiohttp and httpx, it is no OSError."""


@pytest.fixture
def store():
    class Flaky(fsspec.AbstractFileSystem):
        protocol = f"flaky{os.urandom(4).hex()}"
        objects, failures, error, tag_key = {}, Counter(), ConnectionResetError, "etag"

        def info(self, path, **_):
            if path in self.objects:
                data = self.objects[path]
                return {"name": path, "type": "file", "size": len(data), self.tag_key: hash(data) % 10**6}
            if any(name.startswith(f"{path}/") for name in self.objects):
                return {"name": path, "type": "directory", "size": 0}
            raise FileNotFoundError(path)

        def ls(self, path, **_):
            self.fail(path)
            inside = {name[len(path) + 1 :].partition("/")[0] for name in self.objects if name.startswith(f"{path}/")}
            return [self.info(f"{path}/{name}") for name in inside]

        def _open(self, path, **_):
            self.fail(path)
            return io.BytesIO(self.objects[path])

        def fail(self, path):
            if self.failures[path]:
                self.failures[path] -= 1
                raise self.error

    fsspec.register_implementation(Flaky.protocol, Flaky)
    Flaky.url = f"{Flaky.protocol}://b"
    Flaky.objects |= {"b/d/de/a.txt": b"de\n", "b/d/en/a.txt": b"en\n"}
    return Flaky


@pytest.mark.parametrize("error", [ConnectionResetError, ClientError])
@pytest.mark.parametrize("failing", ["b/d", "b/d/de", "b/d/de/a.txt"])
@pytest.mark.parametrize("pattern", ["d", "d/*/*.txt", "**/a.txt"])
def test_a_failure_is_retried_and_then_raised(store, pattern, failing, error):
    store.error, store.failures[failing] = error, 3
    assert list(fl.TextLineDataset(f"{store.url}/{pattern}")) == ["de", "en"]
    store.failures[failing] = 100
    with pytest.raises(fl.RemoteFileError, match="8 attempts"):
        list(fl.TextLineDataset(f"{store.url}/{pattern}"))


def test_a_range_is_given_by_name(store):
    """As in s3fs and the stores built on it, the second argument is not the start."""
    store.async_impl = True
    store.cat_file = lambda self, path, version_id=None, start=None, end=None: self.objects[path][start:end]
    assert files.read_bytes(f"{store.url}/d/en/a.txt") == b"en\n"


def test_a_listed_folder_that_is_then_called_missing_is_not_empty(store):
    store.error, store.failures["b/d/de"] = FileNotFoundError, 1
    assert list(fl.TextLineDataset(f"{store.url}/d")) == ["de", "en"]


@pytest.mark.parametrize("error", [ConnectionResetError, PermissionError])
def test_a_run_does_not_start_again_because_its_folder_cannot_be_listed(store, error):
    store.error, store.failures["b/d"] = error, 100
    with pytest.raises(fl.RemoteFileError):
        fl.Saver({"it": iter(fl.Dataset.range(3))}).restore(f"{store.url}/d")


@pytest.mark.parametrize("key", ["mtime", "ETag", "blob_id", "last_modified", "created"])
def test_whatever_tells_versions_apart_is_used(store, key, tmp_path):
    store.tag_key, url = key, f"{store.url}/d/en/a.txt"
    cached = fl.Dataset.from_tensor_slices([url]).flat_map(fl.TextLineDataset).cache(tmp_path / "cache")
    assert list(cached) == ["en"]
    with files.open_file(url) as file:
        store.objects["b/d/en/a.txt"] = b"EN\n"
        with pytest.raises(fl.DataLossError, match="replaced or removed"):
            file.read()
    assert list(fl.Dataset.from_tensor_slices([url]).flat_map(fl.TextLineDataset).cache(tmp_path / "cache")) == ["EN"]
