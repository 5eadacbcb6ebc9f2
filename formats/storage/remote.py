"""The operations of `files` for URLs, with retries, and with many files looked up at once."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar, cast

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.remote_file import RemoteFile
from feedline.formats.storage.store import (
    PARTIAL_SUFFIX,
    Entry,
    Handle,
    RefusedError,
    Store,
    Version,
    missing,
    retrying,
)
from feedline.formats.storage.urls import Url
from feedline.formats.storage.writing import closing_own, in_temporary_folder, open_for, spool_for

T = TypeVar("T")

# From this many files of one folder on, listing the folder is likely to be quicker than asking for each.
_WORTH_LISTING = 64

# The size and the tag of each file that was matched or opened, so that checkpoints and caches need not ask again.
last_seen: dict[str, Version] = {}


def _store(url: Url) -> Store:
    if url.lost_secrets:
        raise InvalidArgumentError(f"{url} was printed without its credentials; pass the URL as it was first given")
    if url.is_web:
        from feedline.formats.storage.http_store import HttpStore

        return HttpStore()
    if url.scheme in ("gs", "gcs"):
        from feedline.formats.storage.gcs_store import GcsStore

        return GcsStore(url)
    if _is_on_hub(url):
        from feedline.formats.storage.hub_store import HubStore

        return HubStore(url)
    if url.scheme in ("s3", "s3a"):
        from feedline.formats.storage.s3_store import S3Store

        return S3Store(url)
    if url.scheme in ("hdfs", "viewfs"):
        from feedline.formats.storage.hdfs_store import HdfsStore

        return HdfsStore(url)
    from feedline.formats.storage.fsspec_store import FsspecStore

    return FsspecStore(url)


def _is_on_hub(url: Url) -> bool:
    return (url.scheme, url.host) == ("hf", "datasets")


def pinned(url: Url, commits: dict[str, str]) -> Url:
    if not _is_on_hub(url):
        return url
    from feedline.formats.storage import hub_store

    return hub_store.pinned(url, commits)


def _ask(verb: str, url: Url, request: Callable[[Store], T]) -> T:
    return retrying(verb, url, lambda: request(_store(url)))


def find(url: Url) -> Entry | None:
    return _ask("look up", url, lambda store: store.find(url))


def entries(folder: Url, recursive: bool = False) -> list[Entry]:
    """Empty if there is no such folder."""
    try:
        found = _ask("list", folder, lambda store: store.entries(folder, recursive))
    except MissingFileError:
        return []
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
            noted(url, entry)
    return [known[url] for url in urls]


def noted(url: Url, entry: Entry) -> Url:
    """`url`, a file that was found. Its text must lead back to it, or another file might be read in its place."""
    if "?" in url.path and Url.parse(url.whole).path != url.path:
        raise InvalidArgumentError(
            f"the name {url.path!r} in {url._replace(path='')} cannot be a part of a URL, where '?name=' starts the "
            "options; rename the file, or leave it out with a glob"
        )
    last_seen[url.identity()] = (entry.size, None)
    return url


def _listing_if_allowed(folder: Url) -> dict[str, Entry] | None:
    try:
        # In a bucket a file and a folder can have one name, and the file is meant.
        return {entry.name: entry for entry in sorted(entries(folder), key=lambda entry: not entry.is_folder)}
    except RefusedError:
        return None


def version(url: Url) -> Version:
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
    identity = url.identity()
    last_size, _ = last_seen.get(identity, (None, None))
    handle = _ask("open", url, lambda store: store.open(url, last_size))
    last_seen[identity] = (handle.size, handle.tag)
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
