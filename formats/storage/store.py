"""What a kind of remote storage provides, and how its failures are retried."""

from __future__ import annotations

import logging
import os
import random
import threading
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from feedline.formats.errors import DataLossError, InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.urls import Url

T = TypeVar("T")
# A size, and a tag that changes when the object is written again.
Version = tuple[int | None, str | None]

PARTIAL_SUFFIX = ".feedline-partial"
CONNECT_SECONDS = 10
SILENCE_SECONDS = 30
# Readers look at the start of a file more than once, to tell its compression and its encoding.
HEAD_BYTES = 1 << 16
# A file up to this size is fetched whole, in one request.
_SMALL_BYTES = 1 << 20

_ATTEMPTS_VARIABLE = "FEEDLINE_REMOTE_ATTEMPTS"
_DEFAULT_ATTEMPTS = 8
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 20
# The Hugging Face Hub renews its quotas every five minutes.
_LONGEST_ASKED_PAUSE_SECONDS = 600
# Its own generator, since users seed the global one and count on its draws.
_jitter = random.SystemRandom()


class Interrupted(Exception):
    """A request failed in a way that may pass."""


class Busy(Interrupted):
    """The server answered that it cannot serve now. It asked for a pause of `seconds`, or 0."""

    def __init__(self, answer: str, seconds: float) -> None:
        super().__init__(answer)
        self.seconds = seconds


class RefusedError(RemoteFileError):
    """The server will not do this, however often it is asked."""


class Entry(NamedTuple):
    """A file or folder. `name` is relative to what was listed, and `size` is None where the store does not say."""

    name: str
    is_folder: bool
    size: int | None = None


# A part of a listing, and the token that asks for the next if there is one.
Page = tuple[list[Entry], str | None]


class Handle(Protocol):
    """One version of one object. Several threads may read it at once."""

    size: int
    # Changes when the object is written again.
    tag: str | None

    def read_some(self, offset: int, count: int) -> bytes:
        """From 1 to `count` bytes of the version that was opened."""

    def close(self) -> None: ...


class Store(Protocol):
    """Each method makes one attempt, and raises `Interrupted` if another is worthwhile."""

    def find(self, url: Url) -> Entry | None: ...

    def version(self, url: Url) -> Version: ...

    def open(self, url: Url, last_size: int | None) -> Handle:
        """`last_size` is what an earlier look-up found."""

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        """All of them, or an error. If there is no such folder, it gives none or raises `MissingFileError`."""

    def upload(self, url: Url, source: BinaryIO) -> None:
        """Gives `url` all of `source`, or leaves it as it was."""

    def make_folder(self, url: Url) -> None: ...

    def remove(self, url: Url) -> None: ...


def first_request_bytes(last_size: int | None) -> int:
    return _SMALL_BYTES if last_size is not None and last_size <= _SMALL_BYTES else HEAD_BYTES


def bucket_entry(name: str, size: int | None) -> Entry:
    """In a bucket's listing, folders and the objects that mark them end in a slash."""
    return Entry(name.rstrip("/"), True) if name.endswith("/") else Entry(name, False, size)


def partial_name(name: str) -> str:
    """A hidden name for a file that is being written."""
    return f".{name[:40]}.{os.urandom(8).hex()}{PARTIAL_SUFFIX}"


def paged(folder: Url, page: Callable[[str | None], Page]) -> list[Entry]:
    """All of a listing. Each page after the first has attempts of its own, or a long listing might never end."""
    found, token = page(None)
    while token:
        try:
            more, token = retrying("list", folder, partial(page, token))
        except MissingFileError:
            raise Interrupted("a page of the listing could not be found") from None
        found += more
    return found


def walk(top: Url, children: Callable[[Url], list[Entry]]) -> list[Entry]:
    """Everything under `top`, for a store that lists one folder at a time. Each folder has attempts of its own."""

    def inside(parent: Entry) -> list[Entry]:
        folder = top.child(parent.name)
        try:
            entries = retrying("list", folder, lambda: children(folder))
        except MissingFileError:
            raise Interrupted(f"{folder} was listed, and then could not be found") from None
        return [entry._replace(name=f"{parent.name}/{entry.name}") for entry in entries]

    found, level = [], children(top)
    while level:
        found += level
        listings = map_in_parallel(inside, [entry for entry in level if entry.is_folder])
        level = [entry for listing in listings for entry in listing]
    return found


def missing(url: object) -> MissingFileError:
    return MissingFileError(f"the file {url!r} does not exist")


def changed(url: Url) -> DataLossError:
    return DataLossError(f"{url} was replaced or removed while it was being read; write new data under a new name")


def retrying(verb: str, url: Url, attempt: Callable[[], T], unwanted: threading.Event | None = None) -> T:
    """The result of the first `attempt` that is not interrupted. Setting `unwanted` ends the attempts early."""
    attempts, failures = _attempts(), 0
    while True:
        try:
            return attempt()
        except Interrupted as error:
            problem, asked = url.scrub(str(error)), error.seconds if isinstance(error, Busy) else 0
        if asked > _LONGEST_ASKED_PAUSE_SECONDS:
            raise RemoteFileError(
                f"could not {verb} {url}: {problem}. The server asks for a pause of {asked:,.0f} seconds, and Feedline "
                f"waits at most {_LONGEST_ASKED_PAUSE_SECONDS}. Try again then, or make fewer requests"
            )
        failures += 1
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_PAUSE_SECONDS)
        pause = max(asked, 0) + pause * _jitter.uniform(0.5, 1)
        if failures < attempts:
            # A long wait would otherwise look like a hang.
            level = logging.WARNING if asked > _LONGEST_PAUSE_SECONDS else logging.INFO
            logging.getLogger("feedline").log(level, "Trying again in %.2f s to %s %s: %s", pause, verb, url, problem)
        if failures >= attempts or (unwanted or threading.Event()).wait(pause):
            raise RemoteFileError(
                f"could not {verb} {url} in {failures} attempts: {problem}. Check the address and the network, or "
                f"allow more attempts with the environment variable {_ATTEMPTS_VARIABLE}"
            )


def _attempts() -> int:
    text = os.environ.get(_ATTEMPTS_VARIABLE) or str(_DEFAULT_ATTEMPTS)
    if not text.isdecimal() or not int(text):
        raise InvalidArgumentError(f"{_ATTEMPTS_VARIABLE} must be a whole number of at least 1, not {text!r}")
    return int(text)
