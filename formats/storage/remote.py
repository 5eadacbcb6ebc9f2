"""The operations of `files` for URLs, with retries, and with many files looked up at once."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from typing import BinaryIO, TypeVar, cast
from urllib.parse import unquote

from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.patterns import expand_braces, has_braces, is_data_name, without_indexes
from feedline.formats.storage.remote_file import RemoteFile
from feedline.formats.storage.store import PARTIAL_SUFFIX, Entry, Handle, Store, missing, retrying
from feedline.formats.storage.urls import Url
from feedline.formats.storage.writing import closing_own, in_temporary_folder, open_for, spool_for

T = TypeVar("T")

# From this many files of one folder on, listing the folder is likely to be quicker than asking for each.
_WORTH_LISTING = 64
_NAMES_AT_ONCE = 1 << 16
_WILDCARD = re.compile(r"[*?[]")

# The size and the tag of each file that was matched or opened, so that checkpoints and caches need not ask again.
last_seen: dict[str, tuple[int | None, str | None]] = {}


def _store(url: Url) -> Store:
    if url.lost_secrets:
        raise InvalidArgumentError(f"{url} was printed without its credentials; pass the URL as it was first given")
    if url.is_web:
        from feedline.formats.storage.http_store import HttpStore

        return HttpStore()
    from feedline.formats.storage.arrow_store import ArrowStore

    return ArrowStore(url)


def _ask(verb: str, url: Url, request: Callable[[Store], T]) -> T:
    return retrying(verb, url, lambda: request(_store(url)))


def find(url: Url) -> Entry | None:
    return _ask("look up", url, lambda store: store.find(url))


def entries(folder: Url, recursive: bool = False) -> list[Entry]:
    found = _ask("list", folder, lambda store: store.entries(folder, recursive))
    return [entry for entry in found if entry.name and not entry.name.endswith(PARTIAL_SUFFIX)]


def find_all(urls: Sequence[Url]) -> list[Entry | None]:
    folders: defaultdict[Url, set[Url]] = defaultdict(set)
    for url in urls:
        if url.name and not url.is_web:
            folders[url.parent].add(url)
    crowded = [folder for folder, members in folders.items() if len(members) >= _WORTH_LISTING]
    known: dict[Url, Entry | None] = {}
    for folder, listing in zip(crowded, map_in_parallel(_listing_if_allowed, crowded), strict=True):
        if listing is not None:
            known |= {url: listing.get(url.name) for url in folders[folder]}
    others = list(dict.fromkeys(url for url in urls if url not in known))
    known.update(zip(others, map_in_parallel(find, others), strict=True))
    for url, entry in known.items():
        if entry is not None and not entry.is_folder:
            _noted(url, entry)
    return [known[url] for url in urls]


def _noted(url: Url, entry: Entry) -> Url:
    last_seen[url.identity()] = (entry.size, None)
    return url


def _listing_if_allowed(folder: Url) -> dict[str, Entry] | None:
    try:
        # In a bucket a file and a folder can have one name, and the file is meant.
        return {entry.name: entry for entry in sorted(entries(folder), key=lambda entry: not entry.is_folder)}
    except RemoteFileError:
        return None


def version(url: Url) -> tuple[int | None, str | None]:
    try:
        return _ask("look up", url, lambda store: store.version(url))
    except MissingFileError:
        return None, None


def size(url: Url) -> int:
    entry = find(url)
    if entry is None or entry.is_folder:
        raise missing(url)
    if entry.size is not None:
        return entry.size
    with open_file(url) as file:
        return file.seek(0, 2)


def open_file(url: Url) -> BinaryIO:
    return cast(BinaryIO, RemoteFile(url, _handle(url)))


def opener(url: Url) -> Callable[[], BinaryIO]:
    shared = _SharedHandle(_handle(url))
    return lambda: cast(BinaryIO, RemoteFile(url, shared))


def _handle(url: Url) -> Handle:
    handle = _ask("open", url, lambda store: store.open(url))
    last_seen[url.identity()] = (handle.size, handle.tag)
    return handle


class _SharedHandle:
    def __init__(self, handle: Handle) -> None:
        self.size, self.tag, self._handle = handle.size, handle.tag, handle
        weakref.finalize(self, handle.close)

    def read_some(self, offset: int, count: int) -> bytes:
        return self._handle.read_some(offset, count)

    def close(self) -> None:
        """It is closed when its last user has gone."""


@contextlib.contextmanager
def atomic_write(url: Url) -> Iterator[BinaryIO]:
    """Nothing is sent until the file is whole, so that a failed upload can start again."""
    if not url.name:
        raise InvalidArgumentError(f"cannot write {url!r}: it is a folder; give a file's name")
    # A mistake in the URL should not come to light only after hours of writing.
    _ask("write", url, lambda store: None)
    with closing_own(spool_for(str(url))) as spool:
        # Some writers close the file that they are given.
        with closing_own(open_for(str(url), os.dup(spool.fileno()), "wb", in_temporary_folder())) as file:
            yield file
        _ask("write", url, lambda store: store.upload(url, spool))


def make_folder(url: Url) -> None:
    _ask("make", url, lambda store: store.make_folder(url))


def remove_file(url: Url) -> None:
    _ask("remove", url, lambda store: store.remove(url))


def expand(patterns: Sequence[Url]) -> list[list[Url]]:
    """The files that each names."""
    # A web server may answer anything to a pattern, and in a file's URL these characters are escaped.
    literal = [url for url in patterns if not (url.is_web and (has_braces(url.path) or "*" in url.path))]
    known = dict(zip(literal, find_all(literal), strict=True))
    return [_matches(url, known.get(url), url) for url in patterns]


def _matches(url: Url, entry: Entry | None, given: Url) -> list[Url]:
    if entry is not None and not entry.is_folder:
        return [url]
    source = "" if url == given else f" (from {given!r})"
    if entry is not None:
        files = {inner.name: inner for inner in entries(url, recursive=True) if not inner.is_folder}
        names = [name for name in without_indexes(sorted(files)) if all(map(is_data_name, name.split("/")))]
        if found := [_noted(url.child(name), files[name]) for name in names]:
            return found
        raise MissingFileError(f"the folder {url!r}{source} holds no data files")
    if has_braces(url.path):
        return _brace_matches(url, given)
    parts = url.path.split("/")
    if _WILDCARD.search(url.path) and (found := sorted(set(_glob(url._replace(path=""), parts)))):
        return [url._replace(path=path) for path in without_indexes([match.path for match in found], url.path)]
    hint = "; a glob over HTTP needs the server's index pages" if url.is_web and "*" in url.path else ""
    raise MissingFileError(f"no file matches {url!r}{source}{hint}")


def _brace_matches(url: Url, given: Url) -> list[Url]:
    found: list[Url] = []
    choices = (url._replace(path=path) for path in expand_braces(url.path))
    # A few first, so that a mistaken range fails before thousands of requests are made.
    count = _WORTH_LISTING
    while some := list(islice(choices, count)):
        for choice, entry in zip(some, find_all(some), strict=True):
            found += _matches(choice, entry, given)
        count = min(64 * count, _NAMES_AT_ONCE)
    return found


def _glob(folder: Url, parts: list[str]) -> list[Url]:
    """Lists only the folders that can hold a match."""
    part, *rest = parts
    if rest and not _WILDCARD.search(part):
        return _glob(folder.child(part), rest)
    listed = entries(folder, recursive=part == "**")
    names = [(entry, (unquote(entry.name) if folder.is_web else entry.name).split("/")) for entry in listed]
    if part == "**" or not rest:
        files = [entry for entry, name in names if not entry.is_folder and _fits(name, parts)]
        return [_noted(folder.child(entry.name), entry) for entry in files]
    inner = [folder.child(entry.name) for entry, name in names if entry.is_folder and _fits(name, [part])]
    return [url for found in map_in_parallel(lambda url: _glob(url, rest), inner) for url in found]


def _fits(names: list[str], parts: list[str]) -> bool:
    """As in a shell, a wildcard does not match a leading dot."""
    if not names or not parts:
        return not names and not parts
    visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] == "**":
        return _fits(names, parts[1:] or ["*"]) or (visible and _fits(names[1:], parts))
    return visible and fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])
