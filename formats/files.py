"""Every access to a file goes through here, so that other kinds of storage have one place to plug in."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from feedline.formats.errors import InvalidArgumentError, MissingFileError

AnyPath = str | bytes | os.PathLike[Any]

_PARTIAL_SUFFIX = ".feedline-partial"
# What Spark and Hadoop leave beside their data.
_MARKERS = ("_SUCCESS", "_metadata", "_common_metadata", "_committed_", "_started_", "_temporary")
_BRACES = r"\{(?:([0-9]+)\.\.([0-9]+)|([^{},]*(?:,[^{},]*)+))\}"


def path_text(path: Any) -> str:
    try:
        return str(os.fsdecode(path))
    except TypeError:
        raise InvalidArgumentError(f"a path must be a str, bytes or PathLike, not {type(path).__name__}") from None


def expand_paths(filenames: Any) -> tuple[str, ...]:
    """The files that a path, folder, glob, brace range or list of them names.

    A list and a brace range keep their order. The matches of a glob are sorted, and so are the files under a folder.
    """
    if isinstance(filenames, np.ndarray):
        filenames = filenames.reshape(-1).tolist()
    if isinstance(filenames, list | tuple):
        if not filenames:
            raise MissingFileError("the list of files is empty; check the pattern or folder that it came from")
        return tuple(path for name in filenames for path in expand_paths(name))
    name = path_text(filenames)
    return (name,) if os.path.isfile(name) else tuple(_matches(name, name))


def _matches(pattern: str, given: str) -> list[str]:
    if os.path.isfile(pattern):
        return [pattern]
    source = "" if pattern == given else f" (from {given!r})"
    if os.path.isdir(pattern):
        if paths := sorted(_files_under(pattern)):
            return paths
        raise MissingFileError(f"the folder {pattern!r}{source} holds no data files")
    if braces := re.search(_BRACES, pattern):
        before, after = pattern[: braces.start()], pattern[braces.end() :]
        return [path for choice in _choices(braces) for path in _matches(before + choice + after, given)]
    found = glob.glob(pattern, recursive=True)
    if paths := sorted({path for path in found if os.path.isfile(path) and not path.endswith(_PARTIAL_SUFFIX)}):
        return paths
    where = "" if os.path.isabs(pattern) else f" in {os.getcwd()!r}"
    raise MissingFileError(f"no file matches {pattern!r}{source}{where}")


def _choices(braces: re.Match[str]) -> Iterator[str]:
    first, last, words = braces.groups()
    if words is not None:
        return iter(words.split(","))
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))


def _files_under(folder: str) -> Iterator[str]:
    for name in list_folder(folder):
        if not name.startswith((".", *_MARKERS)):
            path = os.path.join(folder, name)
            yield from _files_under(path) if os.path.isdir(path) else [path]


def _missing(path: AnyPath) -> MissingFileError:
    return MissingFileError(f"the file {path_text(path)!r} does not exist")


def file_size(path: AnyPath) -> int:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        raise _missing(path) from None


def base_name(path: AnyPath) -> str:
    return os.path.basename(path_text(path))


def open_file(path: AnyPath) -> BinaryIO:
    """Opens `path` for reading bytes, with seeking."""
    try:
        return open(path, "rb")
    except FileNotFoundError:
        raise _missing(path) from None


def read_bytes(path: AnyPath) -> bytes:
    with open_file(path) as file:
        return file.read()


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only when it is whole and on disk. A failure leaves what was there before."""
    target = os.path.abspath(path_text(path))
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise MissingFileError(f"cannot write {target!r}: its folder does not exist; make the folder first")
    if os.path.isdir(target):
        raise InvalidArgumentError(f"cannot write {target!r}: it is a folder; give a file's name")
    partial = os.path.join(folder, f".{name[:40]}.{os.urandom(8).hex()}{_PARTIAL_SUFFIX}")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except BaseException:
        remove_file(partial)
        raise
    _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    # Windows, and some network and FUSE file systems, cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def list_folder(path: AnyPath) -> list[str]:
    """The sorted base names in a folder, without unfinished writes. Empty if there is no such folder."""
    try:
        names = os.listdir(path_text(path))
    except FileNotFoundError:
        return []
    return sorted(name for name in names if not name.endswith(_PARTIAL_SUFFIX))


def make_folder(path: AnyPath) -> None:
    """Makes the folder and its parents, unless they are there."""
    os.makedirs(path, exist_ok=True)


def remove_file(path: AnyPath) -> None:
    """Removes the file, unless it has gone already."""
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
