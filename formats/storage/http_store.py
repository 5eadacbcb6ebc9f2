"""Web servers. Every response's status, range and version is checked, since servers differ in what they honour."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin

import urllib3

from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.remote_file import HEAD_BYTES
from feedline.formats.storage.store import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Entry,
    Handle,
    Interrupted,
    changed,
    missing,
    retrying,
)
from feedline.formats.storage.urls import Url

_MOST_REDIRECTS = 10
_MOST_INDEX_BYTES = 1 << 28
_STEP_BYTES = 1 << 18
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")


class HttpStore:
    def find(self, url: Url) -> Entry | None:
        # Not HEAD, which a URL that was signed for GET does not allow.
        try:
            with _get(url, 0, 1) as response:
                is_folder = Url.parse(response.url).name == "" and _is_page(response)
                return Entry(url.name, is_folder, _version(response)[0])
        except MissingFileError:
            return None

    def version(self, url: Url) -> tuple[int | None, str | None]:
        with _get(url, 0, 1) as response:
            return _version(response)

    def open(self, url: Url) -> Handle:
        with _get(url, 0, HEAD_BYTES) as response:
            size, tag = _version(response)
            if size is not None and (response.status != 200 or size <= HEAD_BYTES):
                return _Ranges(url, size, tag, _body(response, min(size, HEAD_BYTES)) if size else b"")
        return _Download(url, size, tag)

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        """The links of the folder's index page that lead into it."""
        try:
            with _request("GET", folder.child("")) as response:
                if not _is_page(response):
                    raise InvalidArgumentError(f"{folder} has no index page; name its files by a list or a brace range")
                page = _Links(response.url)
                page.feed(response.read(_MOST_INDEX_BYTES).decode(errors="replace"))
        except MissingFileError:
            return []
        found = [Entry(name.rstrip("/"), name.endswith("/")) for name in sorted(page.names)]
        for inner in [entry.name for entry in found if entry.is_folder and recursive]:
            found += [entry._replace(name=f"{inner}/{entry.name}") for entry in self.entries(folder.child(inner), True)]
        return found

    def upload(self, url: Url, source: BinaryIO) -> None:
        with _request("PUT", url, {"Content-Length": str(source.seek(0, os.SEEK_END))}, source):
            pass

    def make_folder(self, url: Url) -> None:
        """Servers that take PUT make folders as they need them."""

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), _request("DELETE", url):
            pass


class _Ranges:
    def __init__(self, url: Url, size: int, tag: str | None, head: bytes) -> None:
        self._url, self._head = url, head
        self.size, self.tag = size, tag

    def read_some(self, offset: int, count: int) -> bytes:
        if offset < len(self._head):
            return self._head[offset : offset + count]
        with _get_again(self._url, (self.size, self.tag), offset, count) as response:
            return _body(response, count)

    def close(self) -> None:
        self._head = b""


class _Download:
    """For a server without ranges: one response is copied to a temporary file, as far as it is needed."""

    def __init__(self, url: Url, size: int | None, tag: str | None) -> None:
        self._url, self._version, self.tag = url, (size, tag), tag
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        self._copied, self._closed = 0, False
        self._steps: Any = None
        self._lock = threading.Lock()
        try:
            while size is None and retrying("read", url, self._step):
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
        steps, self._steps = self._steps or _download(self._url, self._version, self._copied), None
        if data := next(steps, b""):
            self._copy.seek(self._copied)
            self._copied += self._copy.write(data)
            self._steps = steps
        return bool(data)


def _download(url: Url, version: tuple[int | None, str | None], offset: int) -> Iterator[bytes]:
    with _get_again(url, version, offset, None) as response:
        while data := response.read1(_STEP_BYTES):
            yield data


class _Links(HTMLParser):
    def __init__(self, address: str) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._folder = address.partition("?")[0]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        target = urljoin(self._folder, dict(attrs).get("href") or "") if tag == "a" else ""
        if target.startswith(self._folder) and re.fullmatch(r"[^/?#]+/?", name := target[len(self._folder) :]):
            self.names.add(name)


def _is_page(response: Any) -> bool:
    return "html" in response.headers.get("Content-Type", "")


def _version(response: Any) -> tuple[int | None, str | None]:
    headers = response.headers
    tag = headers.get("ETag") or headers.get("Last-Modified")
    if response.status == 200:
        length = headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None, tag
    if found := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "")):
        return int(found[2]), tag
    # A range from byte 0 is refused only if the file is empty.
    return 0 if response.status == 416 else None, tag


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
    except urllib3.exceptions.HTTPError:
        if not parts:
            raise
    if not parts:
        raise Interrupted("the response ended early")
    return b"".join(parts)


def _get(url: Url, offset: int, count: int | None) -> contextlib.AbstractContextManager[Any]:
    return _request("GET", url, {"Range": f"bytes={offset}-{'' if count is None else offset + count - 1}"})


@contextlib.contextmanager
def _get_again(url: Url, version: tuple[int | None, str | None], offset: int, count: int | None) -> Iterator[Any]:
    try:
        with _get(url, offset, count) as response:
            if _version(response) != version:
                raise changed(url)
            _skip_to(offset, url, response)
            yield response
    except MissingFileError:
        raise changed(url) from None


@contextlib.contextmanager
def _request(method: str, url: Url, headers: dict[str, str] | None = None, body: Any = None) -> Iterator[Any]:
    """A successful response, after any redirects. urllib3's own would log signed URLs, and keep the first proxy."""
    at = url
    try:
        for _ in range(_MOST_REDIRECTS):
            with _exchange(method, at, headers or {}, body) as response:
                if not (location := response.get_redirect_location()):
                    _check_status(method, url, response)
                    yield response
                    return
            to = Url.parse(urljoin(response.url, location))
            at = to._replace(login=at.login) if (to.scheme, to.host) == (at.scheme, at.host) else to
    except urllib3.exceptions.HTTPError as error:
        problem = at.scrub(str(error))
        if "CERTIFICATE_VERIFY_FAILED" in problem or isinstance(error, urllib3.exceptions.LocationValueError):
            raise RemoteFileError(f"{url} cannot be used: {url.scrub(problem)}") from None
        raise Interrupted(problem) from None
    raise RemoteFileError(f"{url} redirects more than {_MOST_REDIRECTS} times")


@contextlib.contextmanager
def _exchange(method: str, url: Url, headers: dict[str, str], body: Any) -> Iterator[Any]:
    headers = headers | {"Accept-Encoding": "identity"}
    if url.login:
        headers |= urllib3.make_headers(basic_auth=unquote(url.login))
    if body is not None:
        body.seek(0)
    proxy = urllib.request.getproxies().get(url.scheme)
    pool = _pool(None if not proxy or urllib.request.proxy_bypass(url.host) else proxy, os.getpid())
    address = url._replace(login="").whole
    response = pool.urlopen(
        method, address, headers=headers, body=body, redirect=False, preload_content=False, decode_content=False
    )
    response.url = address
    try:
        yield response
    finally:
        # Reading a short remainder keeps the connection for the next request.
        if response.length_remaining is not None and response.length_remaining <= HEAD_BYTES:
            response.drain_conn()
        response.close()
        response.release_conn()


def _check_status(method: str, url: Url, response: Any) -> None:
    status, answer = response.status, f"HTTP {response.status} {response.reason}"
    if status in (404, 410):
        raise missing(url)
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        raise Interrupted(answer)
    if status >= 300 and status != 416:
        advice = "that its credentials or signature still hold" if status in (401, 403) else f"that it takes {method}"
        raise RemoteFileError(f"{url} was refused with {answer}; check {advice}")


@functools.lru_cache(maxsize=4)
def _pool(proxy: str | None, process: int) -> Any:
    timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENCE_SECONDS)
    options: dict[str, Any] = {"maxsize": 64, "retries": False, "timeout": timeout}
    if proxy is None:
        return urllib3.PoolManager(**options)
    address = Url.parse(proxy if "://" in proxy else "http://" + proxy)
    login = urllib3.make_headers(proxy_basic_auth=unquote(address.login) or None)
    return urllib3.ProxyManager(address._replace(login="").whole, proxy_headers=login, **options)
