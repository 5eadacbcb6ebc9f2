"""Finding, opening and writing files. Local paths are handled in place, and URLs are passed to `remote`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import numpy as np

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage import remote
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.commits import chosen_commits
from feedline.formats.storage.local_patterns import local_matches, refuse_collapsed_url
from feedline.formats.storage.remote_patterns import remote_matches
from feedline.formats.storage.store import PARTIAL_SUFFIX, missing, partial_name
from feedline.formats.storage.urls import SecretUrl, Url, is_url, revealed
from feedline.formats.storage.writing import closing_own, naming, open_for

AnyPath = str | bytes | os.PathLike[Any]

# A cache saves the identities of its files. This is how it finds their secrets again, if the process was given them.
_secret_urls: dict[str, Url] = {}


class FileVersion(NamedTuple):
    """Changes when a file is written again. The size and the stamp are None for a missing file."""

    # Holds no secrets, and can be passed back in as a path.
    identity: str
    size: int | None
    stamp: int | str | None


def path_text(path: Any) -> str:
    """A local path or a URL. One with a password or a signature hides it when printed, so do not build on f"{path}"."""
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise InvalidArgumentError(f"a path must be a str, bytes or PathLike, not {type(path).__name__}") from None
    if not is_url(text):
        return str(text)
    if text[:7].lower() == "file://":
        return _local_path(text)
    url = Url.parse(text)
    if not url.has_secrets:
        return str(text)
    if not url.lost_secrets:
        _secret_urls[url.identity()] = url
    return SecretUrl(revealed(text))


def _local_path(url: str) -> str:
    host, _, path = url[len("file://") :].partition("/")
    if host not in ("", "localhost"):
        raise InvalidArgumentError(f"{url!r} names the host {host!r}; a local file is file:///folder/name")
    return unquote(path if os.name == "nt" else "/" + path, errors="surrogateescape")


def is_remote(path: AnyPath) -> bool:
    return is_url(path_text(path))


def expand_paths(filenames: Any) -> tuple[str, ...]:
    """The files that a path, URL, folder, glob, brace range or list of them names.

    A list and a brace range keep their order. The matches of a glob are sorted, and so are the files under a folder.
    """
    names = list(_names(filenames))
    expanded = iter(remote_matches([Url.parse(name) for name in names if is_url(name)]))
    paths: list[str] = []
    for name in names:
        paths += [path_text(url.whole) for url in next(expanded)] if is_url(name) else local_matches(name, name)
    return tuple(paths)


def _names(filenames: Any) -> Iterator[str]:
    if isinstance(filenames, np.ndarray):
        filenames = filenames.reshape(-1).tolist()
    if not isinstance(filenames, list | tuple):
        yield path_text(filenames)
    elif not filenames:
        raise MissingFileError("the list of files is empty; check the pattern or folder that it came from")
    else:
        for inner in filenames:
            yield from _names(inner)


def pinned(path: str) -> str:
    """`path`, or if it names a branch of a repository, that file at a commit."""
    if is_url(path) and (fixed := remote.pinned(url := Url.parse(path), chosen_commits())) != url:
        return path_text(fixed.whole)
    return path


def is_file(path: AnyPath) -> bool:
    if is_url(name := path_text(path)):
        entry = remote.find(Url.parse(name))
        return entry is not None and not entry.is_folder
    return os.path.isfile(name)


def is_folder(path: AnyPath) -> bool:
    if is_url(name := path_text(path)):
        entry = remote.find(Url.parse(name))
        return entry is not None and entry.is_folder
    return os.path.isdir(name)


def file_size(path: AnyPath) -> int:
    if is_url(name := path_text(path)):
        return remote.size(Url.parse(name))
    try:
        return os.stat(name).st_size
    except FileNotFoundError:
        raise missing(name) from None


def file_sizes(paths: Sequence[AnyPath]) -> list[int | None]:
    """None for a file that is missing, or whose server does not say. Remote files are looked up together."""
    names = [path_text(path) for path in paths]
    entries = iter(remote.find_all([Url.parse(name) for name in names if is_url(name)]))
    return [getattr(next(entries), "size", None) if is_url(name) else _local_size(name) for name in names]


def measured_sizes(paths: Sequence[str]) -> list[int | None]:
    """As `file_sizes`, but a file whose server does not say is fetched. None is for a file that is missing."""

    def measure(path: str) -> int | None:
        with contextlib.suppress(MissingFileError):
            return file_size(path)
        return None

    sizes = dict(zip(paths, file_sizes(paths), strict=True))
    unknown = [path for path, size in sizes.items() if size is None and is_url(path)]
    sizes.update(zip(unknown, map_in_parallel(measure, unknown), strict=True))
    return [sizes[path] for path in paths]


def file_identity(path: AnyPath) -> str:
    """The absolute path, or the URL without its secrets."""
    return Url.parse(name).identity() if is_url(name := path_text(path)) else os.path.abspath(name)


def file_version(path: AnyPath) -> FileVersion:
    if not is_url(name := path_text(path)):
        return _local_version(name)
    url = _secret_urls.get(name) or Url.parse(name)
    if url.lost_secrets:
        return FileVersion(revealed(name), None, None)
    return FileVersion(url.identity(), *remote.version(url))


def file_versions(paths: Sequence[AnyPath]) -> list[FileVersion]:
    """`file_version` of each, with remote files looked up in parallel."""
    return map_in_parallel(file_version, paths) if any(map(is_remote, paths)) else list(map(file_version, paths))


def are_current(versions: Sequence[FileVersion]) -> bool:
    """Some web servers tell no size before the whole file has been sent."""
    pairs = zip(versions, file_versions([version.identity for version in versions]), strict=True)
    return all(now == then or (now.stamp is not None and now == then._replace(size=None)) for then, now in pairs)


def known_version(path: str) -> FileVersion:
    """`file_version` without a request: for a URL, what its latest listing or response said."""
    if not is_url(path):
        return _local_version(path)
    identity = Url.parse(path).identity()
    return FileVersion(identity, *remote.last_seen.get(identity, (None, None)))


def known_sizes(paths: Sequence[str]) -> list[int | None]:
    return [known_version(path).size if is_url(path) else _local_size(path) for path in paths]


def _local_size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except OSError:
        return None


def _local_version(path: str) -> FileVersion:
    try:
        status = os.stat(path)
    except OSError:
        return FileVersion(path, None, None)
    return FileVersion(os.path.abspath(path), status.st_size, status.st_mtime_ns)


def base_name(path: AnyPath) -> str:
    """The last part of a path, as it would be on a disk, and without a URL's query."""
    if not is_url(name := path_text(path)):
        return os.path.basename(name)
    url = Url.parse(name)
    return unquote(url.name) if url.is_web else url.name


def plain_path(path: str) -> str:
    """For ordering files as on a disk: of a URL only the path, without a web address's escapes."""
    if not is_url(path):
        return path
    url = Url.parse(path)
    return unquote(url.path) if url.is_web else url.path


def join_path(folder: AnyPath, name: str) -> str:
    """The path of `name` in `folder`. A URL's query stays at its end."""
    text = path_text(folder)
    return path_text(Url.parse(text).child(name).whole) if is_url(text) else os.path.join(text, name)


def folder_of(path: AnyPath) -> str:
    """The folder that holds `path`, or "" for a bare name. A URL keeps its query."""
    if not is_url(text := path_text(path)):
        return os.path.dirname(text)
    return path_text(Url.parse(text).parent.whole)


def add_suffix(path: AnyPath, suffix: str) -> str:
    """`path` with more at the end of its name. A URL's query stays at its end."""
    if not is_url(text := path_text(path)):
        return text + suffix
    url = Url.parse(text)
    return path_text(url._replace(path=url.path + suffix).whole)


def open_file(path: AnyPath) -> BinaryIO:
    """Opens `path` for reading bytes, with seeking."""
    if is_url(name := path_text(path)):
        return remote.open_file(Url.parse(name))
    try:
        return open(name, "rb")
    except FileNotFoundError:
        raise missing(name) from None


def opener(path: str) -> Callable[[], BinaryIO]:
    """For opening one file many times. A remote one is opened now, and not again."""
    return remote.opener(Url.parse(path)) if is_url(path) else lambda: open_file(path)


def read_bytes(path: AnyPath) -> bytes:
    with open_file(path) as file:
        return file.read()


def atomic_write(path: AnyPath) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file that takes the name `path` only when it is whole and stored. A failure leaves what was there before."""
    name = path_text(path)
    return remote.atomic_write(Url.parse(name)) if is_url(name) else _write_and_rename(name)


@contextlib.contextmanager
def _write_and_rename(path: str) -> Iterator[BinaryIO]:
    refuse_collapsed_url(path)
    # A rename onto a link would replace the link, and leave what it names as it was.
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise MissingFileError(f"cannot write {target!r}: its folder does not exist; make the folder first")
    if os.path.isdir(target):
        raise InvalidArgumentError(f"cannot write {target!r}: it is a folder; give a file's name")
    if (os.path.exists(path) or os.path.islink(target)) and not os.path.isfile(target):
        raise InvalidArgumentError(f"cannot write {path!r}: it is not a regular file; write to one, and copy that")
    partial = os.path.join(folder, partial_name(name))
    process = os.getpid()
    try:
        with closing_own(open_for(path, partial, "xb")) as file:
            yield file
            file.flush()
            with naming(path):
                os.fsync(file.fileno())
        with naming(path):
            os.replace(partial, target)
    except BaseException:
        if process == os.getpid():
            with contextlib.suppress(OSError):
                os.remove(partial)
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
    if is_url(folder := path_text(path)):
        return sorted({entry.name for entry in remote.entries(Url.parse(folder))})
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted(name for name in names if not name.endswith(PARTIAL_SUFFIX))


def inner_folders(path: AnyPath) -> list[str]:
    """The paths of the folders in a folder."""
    if is_url(folder := path_text(path)):
        return [join_path(folder, entry.name) for entry in remote.entries(Url.parse(folder)) if entry.is_folder]
    with os.scandir(folder) as entries:
        return [entry.path for entry in entries if entry.is_dir()]


def make_folder(path: AnyPath) -> None:
    """Makes the folder and its parents, unless they are there."""
    if is_url(name := path_text(path)):
        remote.make_folder(Url.parse(name))
    else:
        refuse_collapsed_url(name)
        os.makedirs(name, exist_ok=True)


def remove_file(path: AnyPath) -> None:
    """Removes the file, unless it has gone already."""
    if is_url(name := path_text(path)):
        remote.remove_file(Url.parse(name))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(name)
