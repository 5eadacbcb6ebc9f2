"""Any other scheme, through fsspec. Its `find`, `walk`, `isfile` and `exists` hide failures, so they are not used."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import threading
from collections.abc import Iterator
from datetime import datetime
from typing import Any, BinaryIO

import pyarrow.fs

from feedline.formats.arguments import require
from feedline.formats.errors import Error, InvalidArgumentError, MissingFileError
from feedline.formats.storage.patterns import has_wildcards
from feedline.formats.storage.store import (
    Entry,
    Handle,
    Interrupted,
    RefusedError,
    Version,
    missing,
    partial_name,
    walk,
)
from feedline.formats.storage.unversioned_reads import CheckedAfterReads
from feedline.formats.storage.urls import Url

# What stores call a version, in lower case and without underscores, the surest first.
_TAG_KEYS = (
    *("etag", "generation", "versionid", "blobid", "xethash", "sha", "md5hash", "contenthash", "checksum", "crc"),
    *("mtime", "lastmodified", "modified", "modify", "modificationtime", "updated", "uploadedat", "created"),
)


class FsspecStore:
    def __init__(self, url: Url) -> None:
        with _translated(url):
            self._files = _file_system(url._replace(path=""), os.getpid())

    def find(self, url: Url) -> Entry | None:
        try:
            entry = _entry(url.name, self._info(url))
        except MissingFileError:
            return None
        return None if url.path.endswith("/") and not entry.is_folder else entry

    def version(self, url: Url) -> Version:
        if _entry(url.name, info := self._info(url)).is_folder:
            raise missing(url)
        return info["size"], _tag(info)

    def open(self, url: Url, last_size: int | None) -> Handle:
        reader = _Reader(self._files, url, self._path(url))
        return CheckedAfterReads(url, self.version(url), reader.read, lambda: self.version(url))

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        return walk(folder, self._children) if recursive else self._children(folder)

    def upload(self, url: Url, source: BinaryIO) -> None:
        partial = self._path(url.parent.child(partial_name(url.name)))
        source.seek(0)
        with _translated(url):
            try:
                with self._files.open(partial, "wb") as stream:
                    shutil.copyfileobj(source, stream, 1 << 20)
                self._rename(partial, self._path(url))
            except BaseException:
                with contextlib.suppress(Exception):
                    self._delete(partial)
                raise

    def make_folder(self, url: Url) -> None:
        with _translated(url), contextlib.suppress(FileExistsError):
            self._files.mkdir(self._path(url), create_parents=True)

    def remove(self, url: Url) -> None:
        if self.find(url) is not None:
            with contextlib.suppress(MissingFileError), _translated(url):
                self._delete(self._path(url))

    def _rename(self, path: str, target: str) -> None:
        # Unless a store has a rename of its own, `mv` takes both names for globs.
        if has_wildcards(target) and type(self._files).mv is require("fsspec", "remote").AbstractFileSystem.mv:
            self._files.cp_file(path, target)
            self._delete(path)
        else:
            self._files.mv(path, target, recursive=True)

    def _delete(self, path: str) -> None:
        # All stores have `rm`, but it takes a glob.
        (self._files.rm_file if has_wildcards(path) else self._files.rm)(path)

    def _info(self, url: Url) -> Any:
        with _translated(url):
            return self._files.info(self._afresh(url))

    def _children(self, folder: Url) -> list[Entry]:
        with _translated(folder):
            infos = self._files.ls(path := self._afresh(folder), detail=True)
        # Some stores list a folder among its own entries, and all list a file as itself.
        named = [(info["name"].strip("/"), info) for info in infos]
        return [_entry(name.rpartition("/")[2], info) for name, info in named if name != path.strip("/")]

    def _afresh(self, url: Url) -> str:
        """The path, with all that was cached about it dropped. Some stores ignore `use_listings_cache`."""
        self._files.invalidate_cache(path := self._path(url))
        return path

    def _path(self, url: Url) -> str:
        # Only the scheme knows whether what precedes "@" is a login or, as in Azure's URLs, a part of the path.
        login = url.login and f"{url.login}@"
        whole = f"{url.scheme}://{login}{f'{url.host}/{url.path}'.rstrip('/')}"
        return str(require("fsspec.core", "remote").strip_protocol(whole))


class _Reader:
    def __init__(self, files: Any, url: Url, path: str) -> None:
        self._files, self._url, self._path = files, url, path
        self._file: Any = None
        self._lock = threading.Lock()

    def read(self, offset: int, count: int) -> bytes:
        with _translated(self._url):
            # These stores take ranges side by side. For the others, opening or seeking can be dear.
            if self._files.async_impl:
                return bytes(self._files.cat_file(self._path, start=offset, end=offset + count))
            with self._lock:
                file, self._file = self._file or self._files.open(self._path, "rb"), None
                file.seek(offset)
                data: bytes = file.read(count)
                self._file = file
                return data

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


def _entry(name: str, info: Any) -> Entry:
    return Entry(name, True) if info["type"] == "directory" else Entry(name, False, info["size"])


def _tag(info: Any) -> str | None:
    if isinstance(mtime := info.get("mtime"), int | float | datetime):
        # Stored caches and indexes hold the time in Arrow's form.
        return str(pyarrow.fs.FileInfo("", mtime=mtime).mtime_ns)
    offered = {str(key).lower().replace("_", ""): value for key, value in info.items() if value is not None}
    return next((str(offered[key]) for key in _TAG_KEYS if key in offered), None)


@contextlib.contextmanager
def _translated(url: Url) -> Iterator[None]:
    try:
        yield
    except (Error, ImportError, MemoryError):
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise missing(url) from None
    except PermissionError as error:
        raise RefusedError(
            f"{url} was refused: {url.scrub(str(error))}. Check the address and the credentials"
        ) from None
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InvalidArgumentError(f"{url} cannot be used: {url.scrub(repr(error))}") from None
    # Each store's client has errors of its own for a broken connection.
    except Exception as error:
        raise Interrupted(f"{type(error).__name__}: {error}") from None


@functools.lru_cache(maxsize=64)
def _file_system(root: Url, process: int) -> Any:
    try:
        return require("fsspec", "remote").url_to_fs(root.whole, use_listings_cache=False)[0]
    except ValueError as error:
        raise InvalidArgumentError(
            f"{root} cannot be used ({root.scrub(str(error))}); use s3://, gs://, hdfs://, hf://, http(s)://, file:// "
            "or a scheme of fsspec's"
        ) from None
