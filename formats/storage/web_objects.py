"""Reading over HTTP. Servers differ in what they honour, so each response's status, range and version is checked."""

from __future__ import annotations

import contextlib
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from urllib3.exceptions import HTTPError

from feedline.formats.errors import MissingFileError, RemoteFileError
from feedline.formats.storage.store import Handle, Interrupted, Version, changed, first_request_bytes, retrying
from feedline.formats.storage.urls import Url
from feedline.formats.storage.web import Resource

_STEP_BYTES = 1 << 18
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")


def first_byte(resource: Resource) -> contextlib.AbstractContextManager[Any]:
    """A response that tells the version. It is not to HEAD, which a URL that was signed for GET does not allow."""
    return _get(resource, 0, 1)


def current_version(resource: Resource) -> Version:
    with first_byte(resource) as response:
        return version_of(resource, response)


def version_of(resource: Resource, response: Any) -> Version:
    headers = response.headers
    tag = headers.get(resource.tag_header) or headers.get("ETag") or headers.get("Last-Modified")
    if response.status == 200:
        length = headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None, tag
    if found := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "")):
        return int(found[2]), tag
    # A range from byte 0 is refused only if the file is empty.
    return 0 if response.status == 416 else None, tag


def open_object(resource: Resource, last_size: int | None) -> Handle:
    count = first_request_bytes(last_size)
    with contextlib.ExitStack() as held:
        response = held.enter_context(_get(resource, 0, count))
        size, tag = version_of(resource, response)
        if size is not None and (response.status != 200 or size <= count):
            if size:
                _skip_to(0, resource.url, response)
            return _Ranges(resource, size, tag, _body(response, min(size, count)) if size else b"")
        whole = _body_steps(held.pop_all(), response) if response.status == 200 else None
    return _Download(resource, size, tag, whole)


class _Ranges:
    def __init__(self, resource: Resource, size: int, tag: str | None, head: bytes) -> None:
        self._resource, self._head = resource, head
        self.size, self.tag = size, tag

    def read_some(self, offset: int, count: int) -> bytes:
        if offset < len(self._head):
            return self._head[offset : offset + count]
        with _get_again(self._resource, (self.size, self.tag), offset, count) as response:
            return _body(response, count)

    def close(self) -> None:
        self._head = b""


class _Download:
    """For a server without ranges: one response is copied to a temporary file, as far as it is needed."""

    def __init__(self, resource: Resource, size: int | None, tag: str | None, steps: Iterator[bytes] | None) -> None:
        self._resource, self._version, self.tag = resource, (size, tag), tag
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._copied, self._closed = 0, False
        self._steps = steps
        self._lock = threading.Lock()
        try:
            while retrying("read", resource.url, self._step) and size is None:
                pass
        except BaseException:
            self.close()
            raise
        self.size = self._copied if size is None else size

    def read_some(self, offset: int, count: int) -> bytes:
        with self._lock:
            try:
                while self._copied <= offset and not self._closed:
                    if not self._step():
                        raise Interrupted("the response ended early")
                self._copy.seek(offset)
                return self._copy.read(count)
            finally:
                if self._closed:
                    self._release()

    def close(self) -> None:
        self._closed = True
        # A request that is under way releases them itself.
        if self._lock.acquire(blocking=False):
            self._release()
            self._lock.release()

    def _release(self) -> None:
        self._steps = None
        self._copy.close()

    def _step(self) -> bool:
        steps, self._steps = self._steps or self._ask_again(), None
        if data := next(steps, b""):
            self._copy.seek(self._copied)
            self._copied += self._copy.write(data)
            self._steps = steps
        return bool(data)

    def _ask_again(self) -> Iterator[bytes]:
        held = contextlib.ExitStack()
        return _body_steps(held, held.enter_context(_get_again(self._resource, self._version, self._copied, None)))


def _body_steps(held: contextlib.ExitStack[Any], response: Any) -> Iterator[bytes]:
    with held:
        while data := response.read1(_STEP_BYTES):
            yield data


def _skip_to(offset: int, url: Url, response: Any) -> None:
    """A server may answer with the whole file, or with a range that starts earlier."""
    if response.status != 200:
        found = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        if not found or int(found[1]) > offset:
            raise RemoteFileError(f"the server of {url} answered a request for byte {offset:,} with another range")
        offset -= int(found[1])
    while offset:
        offset -= len(_body(response, min(offset, _STEP_BYTES)))


def _body(response: Any, count: int) -> bytes:
    """Up to `count` bytes. What arrived before a connection broke is kept."""
    parts: list[bytes] = []
    try:
        while count and (part := response.read1(count)):
            parts.append(part)
            count -= len(part)
    except HTTPError:
        if not parts:
            raise
    if not parts:
        raise Interrupted("the response ended early")
    return b"".join(parts)


def _get(resource: Resource, offset: int, count: int | None) -> contextlib.AbstractContextManager[Any]:
    return resource.request("GET", {"Range": f"bytes={offset}-{'' if count is None else offset + count - 1}"})


@contextlib.contextmanager
def _get_again(resource: Resource, version: Version, offset: int, count: int | None) -> Iterator[Any]:
    try:
        with _get(resource, offset, count) as response:
            if version_of(resource, response) != version:
                raise changed(resource.url)
            _skip_to(offset, resource.url, response)
            yield response
    except MissingFileError:
        raise changed(resource.url) from None
