"""S3, Google Cloud Storage and HDFS through Arrow's file systems, and any other scheme through fsspec's."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, unquote

import pyarrow
import pyarrow.fs

from feedline.formats.arguments import require
from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.background import in_background
from feedline.formats.storage.store import (
    CONNECT_SECONDS,
    PARTIAL_SUFFIX,
    SILENCE_SECONDS,
    Entry,
    Interrupted,
    changed,
    missing,
)
from feedline.formats.storage.urls import Url

_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs")
_HADOOP_SCHEMES = ("hdfs", "viewfs")
_S3_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous", "force_virtual_addressing", "tls_ca_file_path")
_S3_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION")
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")
_UPLOAD_BYTES = 1 << 26
# Arrow reports nearly everything as a plain OSError, so only the words tell a refusal from a failure.
_REFUSAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_BUCKET|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|HTTP status (30\d|40[0-5])|Permission denied|Unable to load lib"
)


class ArrowStore:
    def __init__(self, url: Url) -> None:
        environment = tuple(os.environ.get(name, "") for name in (*_S3_VARIABLES, *_CREDENTIAL_VARIABLES))
        self._in_bucket = url.scheme in _BUCKET_SCHEMES
        with _translated(url):
            self._files = _file_system(url._replace(path=""), environment, os.getpid())

    def find(self, url: Url) -> Entry | None:
        with _translated(url):
            info = self._files.get_file_info(self._path(url))
        if info.type == pyarrow.fs.FileType.NotFound or (info.is_file and url.path.endswith("/")):
            return None
        return Entry(url.name, not info.is_file, info.size)

    def version(self, url: Url) -> tuple[int, str | None]:
        with _translated(url):
            if self._in_bucket:
                with self._files.open_input_file(self._path(url)) as file:
                    return self._version_of(url, file)
            return self._version_of(url, None)

    def open(self, url: Url) -> _ArrowHandle:
        with _translated(url):
            file = self._files.open_input_file(self._path(url))
            return _ArrowHandle(self, url, file, *self._version_of(url, file))

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        path = self._path(folder)
        with _translated(folder):
            infos = self._files.get_file_info(pyarrow.fs.FileSelector(path, True, recursive))
        start = len(path.strip("/"))
        return [Entry(info.path.lstrip("/")[start:].strip("/"), not info.is_file, info.size) for info in infos]

    def upload(self, url: Url, source: BinaryIO) -> None:
        with _translated(url):
            if self._in_bucket:
                size = source.seek(0, os.SEEK_END)
                data = memoryview(mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) if size else b"")
                # Arrow cannot abandon an upload: a stream that is dropped publishes what it has. On another thread
                # and with a view of its own, nothing but the store's refusal stops it half-way, not even Ctrl-C.
                in_background(functools.partial(self._put, self._path(url), data)).result()
            else:
                self._write_and_rename(url, source)

    def make_folder(self, url: Url) -> None:
        if not self._in_bucket:
            with _translated(url):
                self._files.create_dir(self._path(url))

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), _translated(url):
            self._files.delete_file(self._path(url))

    def _path(self, url: Url) -> str:
        if url.scheme in _HADOOP_SCHEMES:
            return "/" + url.path.rstrip("/")
        path = f"{url.host}/{url.path}".rstrip("/")
        if self._in_bucket:
            return path
        # Only the scheme knows whether what precedes "@" is a login or, as in Azure's URLs, a part of the path.
        login = url.login and f"{url.login}@"
        return str(self._files.handler.fs._strip_protocol(f"{url.scheme}://{login}{path}"))

    def _version_of(self, url: Url, file: Any) -> tuple[int, str | None]:
        if self._in_bucket:
            headers = file.metadata()
            if tag := headers.get("ETag") or headers.get("generation"):
                return file.size(), tag.decode()
        info = self._files.get_file_info(self._path(url))
        if not info.is_file:
            raise FileNotFoundError
        return info.size, None if info.mtime_ns is None else str(info.mtime_ns)

    def _put(self, path: str, data: memoryview) -> None:
        with self._files.open_output_stream(path, compression=None) as stream:
            for start in range(0, len(data), _UPLOAD_BYTES):
                stream.write(data[start : start + _UPLOAD_BYTES])
                # Waits for the parts in flight, each of which is a copy in memory.
                stream.flush()

    def _write_and_rename(self, url: Url, source: BinaryIO) -> None:
        target = self._path(url)
        partial = self._path(url.parent.child(f".{url.name[:40]}.{os.urandom(8).hex()}{PARTIAL_SUFFIX}"))
        source.seek(0)
        try:
            with self._files.open_output_stream(partial, compression=None) as stream:
                shutil.copyfileobj(source, stream, 1 << 20)
            try:
                self._files.move(partial, target)
            except OSError:
                # HDFS does not rename onto a file.
                if url.scheme not in _HADOOP_SCHEMES or not self._files.get_file_info(target).is_file:
                    raise
                self._files.delete_file(target)
                self._files.move(partial, target)
        except BaseException:
            with contextlib.suppress(OSError):
                self._files.delete_file(partial)
            raise


class _ArrowHandle:
    def __init__(self, store: ArrowStore, url: Url, file: Any, size: int, tag: str | None) -> None:
        self._store, self._url, self._file = store, url, file
        self.size, self.tag = size, tag

    def read_some(self, offset: int, count: int) -> bytes:
        try:
            with _translated(self._url):
                data: bytes = self._file.read_at(count, offset)
        except (Interrupted, RemoteFileError, MissingFileError):
            self._check_version()
            raise
        # Arrow's requests name no version. If the object is still the same after one, that is what it was given.
        self._check_version()
        if not data:
            raise Interrupted("the server sent no data")
        return data

    def close(self) -> None:
        """Arrow closes the file when the last request lets go of it."""
        self._file = None

    def _check_version(self) -> None:
        with contextlib.suppress(MissingFileError):
            if self._store.version(self._url) == (self.size, self.tag):
                return
        raise changed(self._url) from None


@contextlib.contextmanager
def _translated(url: Url) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise missing(url) from None
    except OSError as error:
        if isinstance(error, PermissionError) or _REFUSAL.search(str(error)):
            raise RemoteFileError(
                f"{url} was refused: {url.scrub(str(error))}. Check the address, the region and the credentials"
            ) from None
        raise Interrupted(str(error)) from None
    except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
        raise InvalidArgumentError(f"{url} cannot be used: {url.scrub(str(error))}") from None


@functools.lru_cache(maxsize=64)
def _file_system(root: Url, environment: tuple[str, ...], process: int) -> Any:
    """One client, with its connections, for each bucket. The other arguments say when a new one is needed."""
    if root.scheme in ("s3", "s3a"):
        return pyarrow.fs.S3FileSystem(**s3_arguments(root))
    if root.scheme in (*_BUCKET_SCHEMES, *_HADOOP_SCHEMES):
        return pyarrow.fs.FileSystem.from_uri(root.whole)[0]
    try:
        files = require("fsspec", "remote").url_to_fs(root.whole, use_listings_cache=False)[0]
    except ValueError as error:
        raise InvalidArgumentError(
            f"{root} cannot be used ({root.scrub(str(error))}); use s3://, gs://, hdfs://, http(s)://, file:// or a "
            "scheme of fsspec's"
        ) from None
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(files))


def s3_arguments(root: Url) -> dict[str, Any]:
    """What the URL says, and otherwise what the usual environment variables do."""
    options: dict[str, Any] = dict(parse_qsl(root.query))
    if unknown := sorted(options.keys() - set(_S3_OPTIONS)):
        raise InvalidArgumentError(f"{root} has the unknown options {unknown}; S3 takes {', '.join(_S3_OPTIONS)}")
    for flag in options.keys() & {"anonymous", "force_virtual_addressing"}:
        options[flag] = options[flag].lower() in ("1", "true")
    if root.login == "anonymous":
        options["anonymous"] = True
    elif root.login:
        options["access_key"], _, options["secret_key"] = map(unquote, root.login.partition(":"))
    s3_endpoint, any_endpoint, region, default_region = map(os.environ.get, _S3_VARIABLES)
    if endpoint := options.get("endpoint_override") or s3_endpoint or any_endpoint:
        scheme, _, address = endpoint.rpartition("://")
        options["endpoint_override"] = address.rstrip("/")
        options.setdefault("scheme", scheme or "https")
        options.setdefault("region", region or default_region or "us-east-1")
    elif "region" not in options:
        options["region"] = pyarrow.fs.resolve_s3_region(root.host)
    return options | {
        "connect_timeout": CONNECT_SECONDS,
        "request_timeout": SILENCE_SECONDS,
        "retry_strategy": pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1),
    }
