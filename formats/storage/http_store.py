"""Web servers, whose folders are known by their index pages."""

from __future__ import annotations

import contextlib
import re
from html.parser import HTMLParser
from typing import Any, BinaryIO
from urllib.parse import urljoin

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.store import Entry, Handle, Version, walk
from feedline.formats.storage.urls import Url
from feedline.formats.storage.web import Resource
from feedline.formats.storage.web_objects import current_version, first_byte, open_object, version_of

_MOST_INDEX_BYTES = 1 << 28


class HttpStore:
    def find(self, url: Url) -> Entry | None:
        try:
            with first_byte(resource := Resource(url)) as response:
                is_folder = Url.parse(response.url).name == "" and _is_page(response)
                return Entry(url.name, is_folder, version_of(resource, response)[0])
        except MissingFileError:
            return None

    def version(self, url: Url) -> Version:
        return current_version(Resource(url))

    def open(self, url: Url, last_size: int | None) -> Handle:
        return open_object(Resource(url), last_size)

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        return walk(folder, _linked_entries) if recursive else _linked_entries(folder)

    def upload(self, url: Url, source: BinaryIO) -> None:
        with Resource(url).request("PUT", body=source):
            pass

    def make_folder(self, url: Url) -> None:
        """Servers that take PUT make folders as they need them."""

    def remove(self, url: Url) -> None:
        with contextlib.suppress(MissingFileError), Resource(url).request("DELETE"):
            pass


def _linked_entries(folder: Url) -> list[Entry]:
    """The links of the folder's index page that lead into it."""
    with Resource(folder.child("")).request("GET") as response:
        if not _is_page(response):
            raise InvalidArgumentError(f"{folder} has no index page; name its files by a list or a brace range")
        page = _Links(response.url)
        page.feed(response.read(_MOST_INDEX_BYTES, decode_content=True).decode(errors="replace"))
    return [Entry(name.rstrip("/"), name.endswith("/")) for name in sorted(page.names)]


class _Links(HTMLParser):
    def __init__(self, address: str) -> None:
        super().__init__()
        self.names: set[str] = set()
        self._folder = address.partition("?")[0]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        target = urljoin(self._folder, dict(attrs).get("href") or "") if tag == "a" else ""
        if target.startswith(self._folder) and re.fullmatch(r"[^/?#]+/?", name := target[len(self._folder) :]):
            self.names.add(name)


def _is_page(response: Any) -> bool:
    return "html" in response.headers.get("Content-Type", "")
