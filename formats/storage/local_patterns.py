"""The files that a local folder, glob or brace range names. A folder that cannot be read is an error."""

from __future__ import annotations

import errno
import fnmatch
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from feedline.formats.errors import MissingFileError
from feedline.formats.storage.patterns import (
    expand_first_braces,
    has_braces,
    has_wildcards,
    is_data_name,
    split_at_real_folder,
    without_indexes,
)
from feedline.formats.storage.store import PARTIAL_SUFFIX
from feedline.formats.storage.table_folders import HIDDEN_LOG_FOLDER, refuse_tables

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)
_SEPARATOR = re.compile(f"[{re.escape(os.sep)}/]+")


def local_matches(pattern: str, given: str) -> list[str]:
    if stat.S_ISREG(mode := _mode(pattern)):
        return [pattern]
    source = "" if pattern == given else f" (from {given!r})"
    if stat.S_ISDIR(mode):
        paths = sorted(_files_under(pattern))
        refuse_tables(pattern, os.path.abspath(pattern), paths, _names_if_allowed)
        if paths:
            return without_indexes(paths)
        raise MissingFileError(f"the folder {pattern!r}{source} holds no data files")
    if mode:
        raise MissingFileError(
            f"{pattern!r}{source} is a pipe or a device, which cannot be read again to resume. Copy it to a file, or "
            "read it in Dataset.from_generator."
        )
    folder, rest = split_at_real_folder(pattern, _is_folder)
    if has_braces(rest):
        return [path for choice in expand_first_braces(rest) for path in local_matches(folder + choice, given)]
    found = _glob("", _SEPARATOR.split(pattern))
    if paths := sorted({path for path in found if stat.S_ISREG(_mode(path)) and not path.endswith(PARTIAL_SUFFIX)}):
        return without_indexes(paths, pattern)
    refuse_collapsed_url(pattern)
    where = "" if os.path.isabs(pattern) else f" in {os.getcwd()!r}"
    raise MissingFileError(f"no file matches {pattern!r}{source}{where}")


def refuse_collapsed_url(path: str) -> None:
    if found := re.match(r"(s3|gs|hdfs|hf|https?):/(?!/)", path):
        raise MissingFileError(f"a path starts with {found[0]!r}; pass a URL as a str, since pathlib drops a slash")


def _mode(path: str) -> int:
    """0 if there is no such file."""
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return 0


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(_mode(path))


def _listed(folder: str) -> list[os.DirEntry[str]]:
    """Empty if there is no such folder."""
    try:
        with os.scandir(folder or ".") as entries:
            # Many file systems have this at their top, and only root may look into it.
            return [entry for entry in entries if entry.name != "lost+found"]
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return []


def _names_if_allowed(folder: str) -> list[str]:
    try:
        return [entry.name for entry in _listed(folder)]
    except PermissionError:
        return []


def _files_under(folder: str) -> Iterator[str]:
    for entry in _listed(folder):
        if entry.name.endswith(PARTIAL_SUFFIX) or not (is_data_name(entry.name) or entry.name == HIDDEN_LOG_FOLDER):
            continue
        path = os.path.join(folder, entry.name)
        try:
            is_inner = entry.is_dir()
        except OSError as error:
            if error.errno == errno.ELOOP:
                continue
            is_inner = False
        # A link to nothing may stand for data that is missing, so reading it must fail.
        if not is_inner:
            yield path
        elif not _leads_back(path):
            yield from _files_under(path)


def _glob(folder: str, parts: list[str]) -> Iterator[str]:
    """`folder` is empty or ends in a separator."""
    part, *rest = parts
    if part == "**":
        for inner in _folders_from(folder):
            yield from _glob(inner, rest or ["*"])
        return
    names = [part]
    if has_wildcards(part) and not (rest and _is_folder(folder + part)):
        shown = [entry.name for entry in _listed(folder) if part.startswith(".") or not entry.name.startswith(".")]
        names = fnmatch.filter(shown, part)
    for name in names:
        yield from _glob(folder + name + os.sep, rest) if rest else [folder + name]


def _folders_from(top: str) -> Iterator[str]:
    yield top
    for entry in _listed(top):
        path, may_be_folder = top + entry.name, entry.is_symlink() or entry.is_dir()
        if may_be_folder and not entry.name.startswith(".") and _is_folder(path) and not _leads_back(path):
            yield from _folders_from(path + os.sep)


def _leads_back(folder: str) -> bool:
    """Whether `folder` is a link to one of the folders on the way to it, or to a folder that holds one."""
    if os.path.islink(folder):
        target = os.path.realpath(folder)
        for parent in Path(folder).parents:
            if parent.resolve().is_relative_to(target):
                return True
            if parent.name == "..":
                break
    return False
