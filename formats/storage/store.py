"""What a kind of remote storage provides, and how its failures are retried."""

from __future__ import annotations

import logging
import os
import random
import threading
from collections.abc import Callable
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

from feedline.formats.errors import DataLossError, InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.urls import Url

T = TypeVar("T")

PARTIAL_SUFFIX = ".feedline-partial"
CONNECT_SECONDS = 10
SILENCE_SECONDS = 30

_ATTEMPTS_VARIABLE = "FEEDLINE_REMOTE_ATTEMPTS"
_DEFAULT_ATTEMPTS = 8
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 20
# Its own generator, since users seed the global one and count on its draws.
_jitter = random.SystemRandom()


class Interrupted(Exception):
    """A request failed in a way that may pass."""


class Entry(NamedTuple):
    """A file or folder. `name` is relative to what was listed, and `size` is None where the store does not say."""

    name: str
    is_folder: bool
    size: int | None = None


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

    def version(self, url: Url) -> tuple[int | None, str | None]:
        """The size and the tag."""

    def open(self, url: Url) -> Handle: ...

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        """Empty if there is no such folder."""

    def upload(self, url: Url, source: BinaryIO) -> None:
        """Gives `url` all of `source`, or leaves it as it was."""

    def make_folder(self, url: Url) -> None: ...

    def remove(self, url: Url) -> None: ...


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
            problem = url.scrub(str(error))
        failures += 1
        pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_PAUSE_SECONDS)
        if failures >= attempts or (unwanted or threading.Event()).wait(pause * _jitter.uniform(0.5, 1)):
            raise RemoteFileError(
                f"could not {verb} {url} in {failures} attempts: {problem}. Check the address and the network, or "
                f"allow more attempts with the environment variable {_ATTEMPTS_VARIABLE}"
            )
        logging.getLogger("feedline").info("Trying again to %s %s: %s", verb, url, problem)


def _attempts() -> int:
    text = os.environ.get(_ATTEMPTS_VARIABLE) or str(_DEFAULT_ATTEMPTS)
    if not text.isdecimal() or not int(text):
        raise InvalidArgumentError(f"{_ATTEMPTS_VARIABLE} must be a whole number of at least 1, not {text!r}")
    return int(text)
