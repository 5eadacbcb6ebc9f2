"""S3 and stores like it, through botocore.

Arrow's client does not show a response's headers, so it needs three requests to read one version of a small object.
"""

from __future__ import annotations

import contextlib
import functools
import os
import ssl
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import proxy_bypass

import botocore.config
import botocore.session
import urllib3
from botocore import exceptions
from botocore.parsers import ResponseParserError

from feedline.formats.errors import InvalidArgumentError, MissingFileError, RemoteFileError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.store import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    Busy,
    Entry,
    Handle,
    Interrupted,
    Page,
    RefusedError,
    Version,
    bucket_entry,
    changed,
    first_request_bytes,
    missing,
    paged,
)
from feedline.formats.storage.urls import Url
from feedline.formats.storage.web import asked_pause, may_pass, proxy_settings

_OPTIONS = ("endpoint_override", "scheme", "region", "anonymous", "force_virtual_addressing", "tls_ca_file_path")
# A client reads these when it is made.
_VARIABLES = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
_PART_BYTES = 1 << 23
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 8
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "OperationAborted")
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    urllib3.exceptions.HTTPError,
    ResponseParserError,
)


class S3Store:
    def __init__(self, url: Url) -> None:
        environment = (*map(os.environ.get, _VARIABLES), *proxy_settings())
        with _translated(url), _making_lock(os.getpid()):
            self._client = _client(url._replace(host="", path=""), environment, os.getpid())

    def find(self, url: Url) -> Entry | None:
        if url.name:
            with contextlib.suppress(MissingFileError):
                return Entry(url.name, False, self.version(url)[0])
        with contextlib.suppress(MissingFileError):
            if any(self._page(url, {"MaxKeys": 1}, None)) or not url.path:
                return Entry(url.name, True)
        return None

    def version(self, url: Url) -> Version:
        with _translated(url):
            response = self._client.head_object(**_object(url))
        return response["ContentLength"], _tag(response)

    def open(self, url: Url, last_size: int | None) -> Handle:
        return _Object(self._client, url, first_request_bytes(last_size))

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        return paged(folder, functools.partial(self._page, folder, {} if recursive else {"Delimiter": "/"}))

    def upload(self, url: Url, source: BinaryIO) -> None:
        size = source.seek(0, os.SEEK_END)
        source.seek(0)
        with _translated(url):
            if size <= _PART_BYTES:
                self._client.put_object(**_object(url), Body=source.read())
                return
            upload = _object(url) | {"UploadId": self._client.create_multipart_upload(**_object(url))["UploadId"]}
            try:
                parts = self._send_parts(upload, source, max(_PART_BYTES, -(-size // _MOST_PARTS)))
                self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
            except BaseException:
                with contextlib.suppress(Exception):
                    self._client.abort_multipart_upload(**upload)
                raise

    def make_folder(self, url: Url) -> None:
        """A bucket needs none."""

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), _translated(url):
            self._client.delete_object(**_object(url))

    def _page(self, folder: Url, query: dict[str, Any], token: str | None) -> Page:
        prefix, start = folder.child("").path, {"ContinuationToken": token} if token else {}
        with _translated(folder):
            page = self._client.list_objects_v2(Bucket=folder.host, Prefix=prefix, **query, **start)
        if "MaxKeys" not in query and page.get("IsTruncated") and not page.get("NextContinuationToken"):
            raise RemoteFileError(f"the server of {folder} lists only some files; name them by a list or a brace range")
        found = [bucket_entry(inner["Prefix"][len(prefix) :], None) for inner in page.get("CommonPrefixes", ())]
        found += [bucket_entry(item["Key"][len(prefix) :], item["Size"]) for item in page.get("Contents", ())]
        return found, page.get("NextContinuationToken")

    def _send_parts(self, upload: dict[str, str], source: BinaryIO, part_bytes: int) -> list[dict[str, Any]]:
        def send(part: tuple[int, bytes]) -> dict[str, Any]:
            number, data = part
            response = self._client.upload_part(**upload, PartNumber=number, Body=data)
            return {"PartNumber": number, "ETag": response["ETag"]}

        sent, waiting = [], enumerate(iter(lambda: source.read(part_bytes), b""), 1)
        while parts := list(islice(waiting, _PARTS_AT_ONCE)):
            sent += map_in_parallel(send, parts)
        return sent


class _Object:
    size: int
    tag: str | None

    def __init__(self, client: Any, url: Url, head_bytes: int) -> None:
        self._client, self._url, self._head = client, url, b""
        try:
            response = self._get(0, head_bytes)
        except _BeyondEndError:
            # Only an empty object has no first byte.
            size, self.tag = S3Store(url).version(url)
            self.size = size or 0
            return
        self.size, self.tag = _size(response), _tag(response)
        # Later reads ask for less at a time, if connections keep breaking.
        with contextlib.suppress(Interrupted):
            self._head = self._body(response, head_bytes)

    def read_some(self, offset: int, count: int) -> bytes:
        if offset < len(self._head):
            return self._head[offset : offset + count]
        try:
            response = self._get(offset, count)
        except (MissingFileError, _BeyondEndError):
            raise changed(self._url) from None
        with contextlib.closing(response["Body"]):
            if (_size(response), _tag(response)) != (self.size, self.tag):
                raise changed(self._url)
            if not response.get("ContentRange", "bytes 0-").startswith(f"bytes {offset}-"):
                raise RemoteFileError(f"the server of {self._url} did not send the range from byte {offset:,}")
            if not (data := self._body(response, count)):
                raise Interrupted("the server sent no data")
            return data

    def close(self) -> None:
        self._head = b""

    def _get(self, offset: int, count: int) -> Any:
        with _translated(self._url):
            return self._client.get_object(**_object(self._url), Range=f"bytes={offset}-{offset + count - 1}")

    def _body(self, response: Any, count: int) -> bytes:
        with _translated(self._url), contextlib.closing(response["Body"]) as body:
            data: bytes = body.read(count)
        return data


class _BeyondEndError(Exception):
    """The range that was asked for starts after the object's last byte."""


def _object(url: Url) -> dict[str, str]:
    return {"Bucket": url.host, "Key": url.path}


def _size(response: Any) -> int:
    return int(response["ContentRange"].rpartition("/")[2] if "ContentRange" in response else response["ContentLength"])


def _tag(response: Any) -> str | None:
    tag: str | None = response.get("ETag") or response.get("LastModified")
    return tag


@contextlib.contextmanager
def _translated(url: Url) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        answer, code = error.response.get("ResponseMetadata", {}), error.response.get("Error", {}).get("Code")
        status = answer.get("HTTPStatusCode", 500)
        if status == 416:
            raise _BeyondEndError from None
        if status == 404 and code != "NoSuchUpload":
            raise missing(url) from None
        if may_pass(status) or code in _PASSING_CODES:
            raise Busy(str(error), asked_pause(urllib3.HTTPHeaderDict(answer.get("HTTPHeaders", {})))) from None
        raise RefusedError(
            f"{url} was refused: {url.scrub(str(error))}. Check the address, the region and the credentials"
        ) from None
    except _BROKEN_CONNECTION as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise RemoteFileError(f"{url} cannot be used: {url.scrub(str(error))}") from None
        raise Interrupted(str(error)) from None
    except exceptions.BotoCoreError as error:
        raise InvalidArgumentError(f"{url} cannot be used: {url.scrub(str(error))}") from None


@functools.cache
def _making_lock(process: int) -> threading.Lock:
    """Making a client is slow, so threads that start together wait for one."""
    return threading.Lock()


@functools.lru_cache(maxsize=16)
def _client(root: Url, environment: tuple[str | None, ...], process: int) -> Any:
    """What the URL says, and otherwise what AWS's settings do. The other arguments say when a new one is needed."""
    options = dict(parse_qsl(root.query))
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise InvalidArgumentError(f"an S3 URL has the unknown options {unknown}; S3 takes {', '.join(_OPTIONS)}")
    flags = {name for name, value in options.items() if value.lower() in ("1", "true")}
    endpoint = options.get("endpoint_override") or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    scheme, _, address = (endpoint or "").rpartition("://")
    scheme = options.get("scheme") or scheme or "https"
    key, _, secret = map(unquote, root.login.partition(":"))

    session = botocore.session.Session()
    # Parsing times would take most of a listing's time, and they are only ever compared.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    anonymous = "anonymous" in flags or root.login == "anonymous" or not (key or session.get_credentials())
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if anonymous else None,
        s3={"addressing_style": "virtual" if "force_virtual_addressing" in flags else "path" if endpoint else "auto"},
        connect_timeout=CONNECT_SECONDS,
        read_timeout=SILENCE_SECONDS,
        retries={"total_max_attempts": 1},
        max_pool_connections=128,
        # Many stores other than AWS refuse the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    authorities = options.get("tls_ca_file_path") or session.get_config_variable("ca_bundle")
    # botocore refuses a host with an underscore, as a container's name may have. Each request gets it back.
    if "_" in (host := address.partition("/")[0].partition(":")[0]):
        address = address.replace(host, stand_in := host.replace("_", "-"), 1)
        session.register("before-sign.s3", functools.partial(_rename_host, stand_in, host))
        if proxy_bypass(host):
            config = config.merge(botocore.config.Config(proxies={}))
    return session.create_client(
        "s3",
        options.get("region") or os.getenv("AWS_REGION") or None,
        use_ssl=scheme == "https",
        verify=authorities or ssl.get_default_verify_paths().cafile,
        endpoint_url=f"{scheme}://{address}" if endpoint else None,
        config=config,
        **({"aws_access_key_id": key, "aws_secret_access_key": secret} if key and not anonymous else {}),
    )


def _rename_host(old: str, new: str, request: Any, **_: object) -> None:
    parts = urlsplit(request.url)
    request.url = parts._replace(netloc=new.join(parts.netloc.rsplit(old, 1))).geturl()
