"""Reading one version of an object through a client whose reads neither name a version nor report one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.store import Interrupted, Version, changed
from feedline.formats.storage.urls import Url

# Given an offset and a count, it gives fewer bytes only at the end.
Read = Callable[[int, int], bytes]


class CheckedAfterReads:
    """If the object is still the same after a read, that is the version which was read."""

    def __init__(self, url: Url, version: Version, read: Read, version_now: Callable[[], Version]) -> None:
        size, self.tag = version
        if size is None:
            raise InvalidArgumentError(f"the store of {url} does not tell its size; copy the file to another")
        self.size, self._url, self._version_now = size, url, version_now
        self._read: Read | None = read

    def read_some(self, offset: int, count: int) -> bytes:
        if (read := self._read) is None:
            raise ValueError(f"{self._url} is closed")
        try:
            data = read(offset, count)
        except (Interrupted, RemoteFileError, MissingFileError):
            self._check_version()
            raise
        self._check_version()
        if not data:
            raise Interrupted("the server sent no data")
        return data

    def close(self) -> None:
        """The client's file is closed when the last request lets go of it."""
        self._read = None

    def _check_version(self) -> None:
        with contextlib.suppress(MissingFileError):
            if self._version_now() == (self.size, self.tag):
                return
        raise changed(self._url) from None
