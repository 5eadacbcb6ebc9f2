"""HDFS, through Arrow."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow
import pyarrow.fs

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.store import Entry, Handle, Interrupted, RefusedError, Version, missing, partial_name
from feedline.formats.storage.unversioned_reads import CheckedAfterReads
from feedline.formats.storage.urls import Url

# Arrow reports nearly everything as a plain OSError, so only the words tell a refusal from a failure.
_REFUSAL = re.compile(r"Permission denied|Unable to load lib")


class HdfsStore:
    def __init__(self, url: Url) -> None:
        with _translated(url):
            self._files = _file_system(url._replace(path=""), os.getpid())

    def find(self, url: Url) -> Entry | None:
        with _translated(url):
            info = self._files.get_file_info(_path(url))
        if info.type == pyarrow.fs.FileType.NotFound or (info.is_file and url.path.endswith("/")):
            return None
        return Entry(url.name, not info.is_file, info.size)

    def version(self, url: Url) -> Version:
        with _translated(url):
            info = self._files.get_file_info(_path(url))
        if not info.is_file:
            raise missing(url)
        return info.size, None if info.mtime_ns is None else str(info.mtime_ns)

    def open(self, url: Url, last_size: int | None) -> Handle:
        # Taken first, so that a file which is replaced in between fails its check.
        version = self.version(url)
        with _translated(url):
            file = self._files.open_input_file(_path(url))

        def read(offset: int, count: int) -> bytes:
            with _translated(url):
                return bytes(file.read_at(count, offset))

        return CheckedAfterReads(url, version, read, lambda: self.version(url))

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        path = _path(folder)
        with _translated(folder):
            infos = self._files.get_file_info(pyarrow.fs.FileSelector(path, True, recursive))
        start = len(path.strip("/"))
        return [Entry(info.path.lstrip("/")[start:].strip("/"), not info.is_file, info.size) for info in infos]

    def upload(self, url: Url, source: BinaryIO) -> None:
        partial = _path(url.parent.child(partial_name(url.name)))
        source.seek(0)
        with _translated(url):
            try:
                with self._files.open_output_stream(partial, compression=None) as stream:
                    shutil.copyfileobj(source, stream, 1 << 20)
                self._rename(partial, _path(url))
            except BaseException:
                with contextlib.suppress(OSError):
                    self._files.delete_file(partial)
                raise

    def make_folder(self, url: Url) -> None:
        with _translated(url):
            self._files.create_dir(_path(url))

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), _translated(url):
            self._files.delete_file(_path(url))

    def _rename(self, partial: str, target: str) -> None:
        try:
            self._files.move(partial, target)
        except OSError:
            # HDFS does not rename onto a file.
            if not self._files.get_file_info(target).is_file:
                raise
            self._files.delete_file(target)
            self._files.move(partial, target)


def _path(url: Url) -> str:
    return "/" + url.path.rstrip("/")


@contextlib.contextmanager
def _translated(url: Url) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise missing(url) from None
    except OSError as error:
        if isinstance(error, PermissionError) or _REFUSAL.search(str(error)):
            raise RefusedError(f"{url} was refused: {url.scrub(str(error))}. Check Hadoop's settings") from None
        raise Interrupted(str(error)) from None
    except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
        raise InvalidArgumentError(f"{url} cannot be used: {url.scrub(str(error))}") from None


@functools.lru_cache(maxsize=64)
def _file_system(root: Url, process: int) -> Any:
    return pyarrow.fs.FileSystem.from_uri(root.whole)[0]
