"""Google Cloud Storage, through its JSON API.

Arrow's client holds the GIL while it waits, starts to download the whole object at every read, and lists only those
folders that have a marker object.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, quote, urlencode

from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.store import Entry, Handle, Interrupted, Page, Version, bucket_entry, paged
from feedline.formats.storage.urls import Url
from feedline.formats.storage.web import Headers, Resource
from feedline.formats.storage.web_objects import current_version, open_object

_OPTIONS = ("endpoint_override", "scheme")
# Arrow's URLs may have these. They concern new buckets, and its own retries.
_UNUSED_OPTIONS = ("location", "default_bucket_location", "project_id", "retry_limit_seconds")
_EMULATOR_VARIABLES = ("CLOUD_STORAGE_EMULATOR_ENDPOINT", "STORAGE_EMULATOR_HOST")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_LISTED_FIELDS = "items(name,size,contentEncoding),prefixes,nextPageToken"


class GcsStore:
    def __init__(self, url: Url) -> None:
        options = dict(parse_qsl(url.query))
        if unknown := sorted(options.keys() - {*_OPTIONS, *_UNUSED_OPTIONS}):
            raise InvalidArgumentError(f"{url} has the unknown options {unknown}; GCS takes {', '.join(_OPTIONS)}")
        if url.login not in ("", "anonymous", "anonymous:"):
            raise InvalidArgumentError(f"{url} cannot hold credentials; set GOOGLE_APPLICATION_CREDENTIALS instead")
        emulator = (
            None if "endpoint_override" in options else next(filter(None, map(os.getenv, _EMULATOR_VARIABLES)), None)
        )
        endpoint = options.get("endpoint_override") or emulator or "storage.googleapis.com"
        scheme = options.get("scheme", "http" if emulator else "https")
        self._endpoint = Url.parse(endpoint if "://" in endpoint else f"{scheme}://{endpoint}")
        self._anonymous = bool(url.login or emulator)

    def find(self, url: Url) -> Entry | None:
        if url.name:
            with contextlib.suppress(MissingFileError):
                return Entry(url.name, False, _size(self._object(url).json()))
        with contextlib.suppress(MissingFileError):
            if any(self._page(url, {"maxResults": 1}, None)) or not url.path:
                return Entry(url.name, True)
        return None

    def version(self, url: Url) -> Version:
        return current_version(self._content(url))

    def open(self, url: Url, last_size: int | None) -> Handle:
        return open_object(self._content(url), last_size)

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        return paged(folder, functools.partial(self._page, folder, {} if recursive else {"delimiter": "/"}))

    def upload(self, url: Url, source: BinaryIO) -> None:
        # An object appears only when all of the announced length has arrived.
        target = self._resource(url, f"upload/storage/v1/b/{url.host}/o", uploadType="media", name=url.path)
        with target.request("POST", {"Content-Type": "application/octet-stream"}, source):
            pass

    def make_folder(self, url: Url) -> None:
        """A bucket needs none."""

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), self._object(url).request("DELETE"):
            pass

    def _page(self, folder: Url, query: dict[str, Any], token: str | None) -> Page:
        prefix = folder.child("").path
        query = query | {"prefix": prefix, "pageToken": token, "fields": _LISTED_FIELDS}
        page = self._resource(folder, f"storage/v1/b/{folder.host}/o", **query).json()
        found = [bucket_entry(inner[len(prefix) :], None) for inner in page.get("prefixes", ())]
        found += [bucket_entry(item["name"][len(prefix) :], _size(item)) for item in page.get("items", ())]
        return found, page.get("nextPageToken")

    def _content(self, url: Url) -> Resource:
        return self._object(url, alt="media")

    def _object(self, url: Url, **query: object) -> Resource:
        return self._resource(url, f"storage/v1/b/{url.host}/o/{quote(url.path, safe='')}", **query)

    def _resource(self, url: Url, path: str, **query: object) -> Resource:
        def headers() -> Headers:
            encoding = {"Accept-Encoding": "gzip"} if _stays_compressed(url.name) else {}
            return encoding if self._anonymous else encoding | _authorization(url)

        given = urlencode({key: value for key, value in query.items() if value}, quote_via=quote)
        return Resource(url, self._endpoint.child(path)._replace(query=given), headers, tag_header="x-goog-generation")


def _stays_compressed(name: str) -> bool:
    """The server decompresses an object with `Content-Encoding: gzip` unless it is asked not to."""
    return name.lower().endswith((".gz", ".gzip", ".tgz"))


def _size(item: Any) -> int | None:
    is_decompressed = item.get("contentEncoding") == "gzip" and not _stays_compressed(item["name"])
    return None if is_decompressed else int(item["size"])


def _authorization(url: Url) -> Headers:
    from google.auth import exceptions

    try:
        return _login(os.getenv("GOOGLE_APPLICATION_CREDENTIALS"), os.getpid()).headers()
    except exceptions.GoogleAuthError as error:
        if isinstance(error, exceptions.TransportError) or error.retryable:
            raise Interrupted(str(error)) from None
        raise RemoteFileError(
            f"Google's credentials for {url} cannot be used ({error}). Run `gcloud auth application-default login` or "
            f"set GOOGLE_APPLICATION_CREDENTIALS, or for a public bucket write gs://anonymous@{url.host}/"
        ) from None


class _Login:
    """Google's application default credentials, whose token is renewed before it expires."""

    def __init__(self) -> None:
        self._credentials: Any = None
        self._lock = threading.Lock()

    def headers(self) -> Headers:
        import google.auth.transport.requests

        headers: Headers = {}
        with self._lock:
            self._credentials = self._credentials or google.auth.default([_SCOPE])[0]
            if not self._credentials.valid:
                self._credentials.refresh(google.auth.transport.requests.Request())
            self._credentials.apply(headers)
        return headers


@functools.lru_cache(maxsize=4)
def _login(key_file: str | None, process: int) -> _Login:
    """The arguments say when a new one is needed."""
    return _Login()
