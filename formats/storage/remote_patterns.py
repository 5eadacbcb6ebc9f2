"""The files that the URL of a folder, a glob or a brace range names."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice
from urllib.parse import unquote

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.commits import chosen_commits
from feedline.formats.storage.patterns import (
    expand_braces,
    has_braces,
    has_wildcards,
    is_data_name,
    split_at_real_folder,
    without_indexes,
)
from feedline.formats.storage.remote import entries, find_all, noted, pinned
from feedline.formats.storage.store import Entry, RefusedError
from feedline.formats.storage.table_folders import refuse_tables
from feedline.formats.storage.urls import Url

# A few first, so that a mistaken range fails before thousands of requests are made.
_FIRST_NAMES = 64
_MOST_NAMES_AT_ONCE = 1 << 16


def remote_matches(patterns: Sequence[Url]) -> list[list[Url]]:
    """The files that each names. Those of one branch of a repository are all of one commit."""
    commits = chosen_commits()
    urls = [pinned(url, commits) for url in patterns]
    return [_matches(url, entry, url) for url, entry in zip(urls, _as_written(urls), strict=True)]


def _as_written(urls: Sequence[Url]) -> list[Entry | None]:
    """The file or folder that has exactly each name."""
    patterns = list(dict.fromkeys(url for url in urls if has_braces(url.path) or has_wildcards(url.path)))
    known = dict(zip(patterns, map_in_parallel(_named_like_pattern, patterns), strict=True))
    plain = [url for url in urls if url not in known]
    known.update(zip(plain, find_all(plain), strict=True))
    return [known[url] for url in urls]


def _named_like_pattern(url: Url) -> Entry | None:
    # A web server may answer anything to a pattern, and in a file's URL these characters are escaped.
    if url.is_web and (has_braces(url.path) or "*" in url.path):
        return None
    try:
        return find_all([url])[0]
    except RefusedError:
        # That is how S3 says that a key is absent to someone who may not list.
        return None


def _matches(url: Url, entry: Entry | None, given: Url) -> list[Url]:
    if entry is not None and not entry.is_folder:
        return [url]
    source = "" if url == given else f" (from {given!r})"
    if entry is not None:
        if found := _files_under(url):
            return found
        raise MissingFileError(f"the folder {url!r}{source} holds no data files")
    folder, rest = split_at_real_folder(url.path, lambda path: _is_folder(url._replace(path=path)))
    if has_braces(rest):
        return _brace_matches(url, folder, rest, given)
    if has_wildcards(url.path) and (found := sorted(set(_glob(url._replace(path=""), url.path.split("/"))))):
        return [url._replace(path=path) for path in without_indexes([match.path for match in found], url.path)]
    hint = "; a glob over HTTP needs the server's index pages" if url.is_web and "*" in url.path else ""
    raise MissingFileError(f"no file matches {url!r}{source}{hint}")


def _is_folder(url: Url) -> bool:
    return (entry := _named_like_pattern(url)) is not None and entry.is_folder


def _files_under(folder: Url) -> list[Url]:
    def names_in(path: str) -> list[str]:
        try:
            return [entry.name for entry in entries(folder._replace(path=path.lstrip("/")))]
        except (RefusedError, InvalidArgumentError):
            return []

    files = {entry.name: entry for entry in entries(folder, recursive=True) if not entry.is_folder}
    refuse_tables(folder, _plain(folder, folder.path), files, names_in)
    names = [name for name in without_indexes(sorted(files)) if all(map(is_data_name, name.split("/")))]
    return [noted(folder.child(name), files[name]) for name in names]


def _brace_matches(url: Url, folder: str, rest: str, given: Url) -> list[Url]:
    found: list[Url] = []
    choices = (url._replace(path=folder + choice) for choice in expand_braces(rest))
    count = _FIRST_NAMES
    while some := list(islice(choices, count)):
        for choice, entry in zip(some, _as_written(some), strict=True):
            found += _matches(choice, entry, given)
        count = min(64 * count, _MOST_NAMES_AT_ONCE)
    return found


def _glob(folder: Url, parts: list[str]) -> list[Url]:
    """Lists only the folders that can hold a match."""
    part, *rest = parts
    if rest and not has_wildcards(part):
        return _glob(folder.child(part), rest)
    listed = entries(folder, recursive=part == "**")
    if part == "**" or not rest:
        files = [entry for entry in listed if not entry.is_folder]
        fitting = [entry for entry in files if _fits(_plain(folder, entry.name).split("/"), parts)]
        return [noted(folder.child(entry.name), entry) for entry in fitting]
    folders = {_plain(folder, entry.name): folder.child(entry.name) for entry in listed if entry.is_folder}
    inner = [folders[part]] if part in folders else [url for name, url in folders.items() if _fits([name], [part])]
    return [url for found in map_in_parallel(lambda url: _glob(url, rest), inner) for url in found]


def _plain(store: Url, name: str) -> str:
    return unquote(name) if store.is_web else name


def _fits(names: list[str], parts: list[str]) -> bool:
    """As in a shell, a wildcard does not match a leading dot."""
    if not names or not parts:
        return not names and not parts
    visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] == "**":
        return _fits(names, parts[1:] or ["*"]) or (visible and _fits(names[1:], parts))
    same_folder = len(names) > 1 and names[0] == parts[0]
    return (same_folder or (visible and fnmatchcase(names[0], parts[0]))) and _fits(names[1:], parts[1:])
