"""Requests over HTTP: proxies, redirects, and which answers are worth another attempt."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin

import urllib3

from feedline.formats.errors import MissingFileError, RemoteFileError
from feedline.formats.storage.store import CONNECT_SECONDS, SILENCE_SECONDS, Busy, Interrupted, RefusedError, missing
from feedline.formats.storage.urls import Url

Headers = dict[str, str]

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_MOST_REDIRECTS = 10
# A redirect's target that fails so many times in a row may have gone for good.
_MOST_TARGET_FAILURES = 3
_WORTH_DRAINING_BYTES = 1 << 16


class Resource:
    """What answers for the file or folder `url`. It lies at `address`, whose server alone is sent `own_headers`."""

    def __init__(
        self, url: Url, address: Url | None = None, own_headers: Callable[[], Headers] = dict, tag_header: str = "ETag"
    ) -> None:
        self.url, self.tag_header = url, tag_header
        self._address, self._own_headers = address or url, own_headers
        # Where the last redirects led. Asking for them again would cost a request, and often some of a quota.
        self._target: Url | None = None
        self._target_failures = 0
        self._renewing = threading.Lock()

    @contextlib.contextmanager
    def request(self, method: str, headers: Headers | None = None, body: BinaryIO | None = None) -> Iterator[Any]:
        """A successful response, whose body has yet to be read."""
        with self._translated(), _released(self._respond(method, headers or {}, body)) as response:
            yield response

    def json(self, method: str = "GET", headers: Headers | None = None, body: BinaryIO | None = None) -> Any:
        with self.request(method, headers, body) as response:
            return json_of(response)

    def _respond(self, method: str, headers: Headers, body: BinaryIO | None) -> Any:
        if (target := self._target) is None:
            return self._follow(self._address, method, headers, body)
        try:
            with self._translated():
                return self._follow(target, method, headers, body)
        except Interrupted:
            self._target_failures += 1
            if self._target_failures < _MOST_TARGET_FAILURES:
                raise
        except (RemoteFileError, MissingFileError):
            pass
        # The target has expired. Of the requests that found that out together, one asks for a new one.
        with self._renewing:
            if self._target is target:
                return self._follow(self._address, method, headers, body)
        return self._follow(self._target or self._address, method, headers, body)

    def _follow(self, start: Url, method: str, headers: Headers, body: BinaryIO | None) -> Any:
        """urllib3's own redirects would log signed URLs, and keep the first proxy."""
        at, home = start, self._address
        for _ in range(_MOST_REDIRECTS):
            at_home = (at.scheme, at.host) == (home.scheme, home.host)
            with self._translated(at):
                if at_home:
                    response = _send(method, at._replace(login=home.login), headers | self._own_headers(), body)
                else:
                    response = _send(method, at, headers, body)
            location = response.get_redirect_location()
            if response.status < 300 or response.status == 416:
                self._target_failures = 0
                if at is not self._target:
                    self._target = None if at is home else at
                return response
            with _released(response):
                if not location:
                    raise self._failure(method, response)
            at = Url.parse(urljoin(response.url, location))
        raise RemoteFileError(f"{self.url} redirects more than {_MOST_REDIRECTS} times")

    def _failure(self, method: str, response: Any) -> Exception:
        status, answer = response.status, f"HTTP {response.status} {response.reason}"
        if status in (404, 410):
            return missing(self.url)
        if may_pass(status):
            return Busy(answer, asked_pause(response.headers))
        advice = "that its credentials or signature still hold" if status in (401, 403) else f"that it takes {method}"
        if status == 403 and self.url.is_web and not Url.parse(response.url).name:
            advice = f"that the server has index pages for folders, and {advice}"
        return RefusedError(f"{self.url} was refused with {answer}; check {advice}")

    @contextlib.contextmanager
    def _translated(self, at: Url | None = None) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            problem = (at or self._target or self._address).scrub(str(error))
            if "CERTIFICATE_VERIFY_FAILED" in problem or isinstance(error, urllib3.exceptions.LocationValueError):
                raise RemoteFileError(f"{self.url} cannot be used: {self.url.scrub(problem)}") from None
            raise Interrupted(problem) from None


def json_of(response: Any) -> Any:
    try:
        return json.loads(response.read(decode_content=True))
    except ValueError:
        raise Interrupted("the answer is cut short, or is not JSON") from None


def proxy_settings() -> tuple[str | None, ...]:
    return tuple(map(os.environ.get, _PROXY_VARIABLES))


def may_pass(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status != 501)


def asked_pause(headers: Mapping[str, str]) -> float:
    """How many seconds the server wants to be left alone for."""
    if (asked := headers.get("Retry-After", "").strip()).isdecimal():
        return float(asked)
    if until := parsedate_tz(asked):
        # By the server's own clock, since ours may differ.
        now = parsedate_tz(headers.get("Date", ""))
        return mktime_tz(until) - (mktime_tz(now) if now else time.time())
    # The Hugging Face Hub says when a spent quota is renewed.
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) + 1 if spent else 0


@functools.lru_cache(maxsize=256)
def _proxy_for(scheme: str, host: str, settings: tuple[str | None, ...]) -> Url | None:
    """Looking through the whole environment takes a third as long as a request, so `settings` says when to."""
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    return Url.parse(proxy if "://" in proxy else "http://" + proxy)


def _send(method: str, url: Url, headers: Headers, body: BinaryIO | None) -> Any:
    headers = {"Accept-Encoding": "identity"} | headers
    if url.login:
        headers |= urllib3.make_headers(basic_auth=unquote(url.login))
    if body is not None:
        headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
        body.seek(0)
    address = url._replace(login="").whole
    response = _pool(_proxy_for(url.scheme, url.host, proxy_settings()), os.getpid()).urlopen(
        method, address, headers=headers, body=body, redirect=False, preload_content=False, decode_content=False
    )
    response.url = address
    return response


@contextlib.contextmanager
def _released(response: Any) -> Iterator[Any]:
    try:
        yield response
    finally:
        # Reading a short remainder keeps the connection for the next request.
        if response.length_remaining is not None and response.length_remaining <= _WORTH_DRAINING_BYTES:
            response.drain_conn()
        response.close()
        response.release_conn()


@functools.lru_cache(maxsize=4)
def _pool(proxy: Url | None, process: int) -> Any:
    timeout = urllib3.Timeout(connect=CONNECT_SECONDS, read=SILENCE_SECONDS)
    options: dict[str, Any] = {"maxsize": 128, "retries": False, "timeout": timeout}
    if proxy is None:
        return urllib3.PoolManager(**options)
    login = urllib3.make_headers(proxy_basic_auth=unquote(proxy.login) or None)
    return urllib3.ProxyManager(proxy._replace(login="").whole, proxy_headers=login, **options)
