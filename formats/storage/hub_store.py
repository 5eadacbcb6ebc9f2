"""Datasets on the Hugging Face Hub, `hf://datasets/owner/name@revision/path`, through the Hub's web API.

`HfFileSystem` answers from a cache of its own, and follows a redirect for every range, so it is used only to write.
"""

from __future__ import annotations

import io
import re
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import quote, unquote, urlencode, urlsplit

from feedline.formats.arguments import require
from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage.fsspec_store import FsspecStore
from feedline.formats.storage.store import Entry, Handle, Page, RefusedError, Version, paged, retrying
from feedline.formats.storage.urls import Url
from feedline.formats.storage.web import Headers, Resource, json_of
from feedline.formats.storage.web_objects import current_version, open_object

_LOCATION = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?", re.DOTALL)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]*)>\s*;\s*rel="?next\b')


class _Location(NamedTuple):
    repository: str
    # Escaped, as the API wants it.
    revision: str
    path: str

    @staticmethod
    def of(url: Url) -> _Location:
        if not (found := _LOCATION.fullmatch(url.path)):
            raise InvalidArgumentError(f"{url} names no dataset; write hf://datasets/owner/name/path")
        return _Location(found[1], quote(unquote(found[2] or "main"), safe=""), found[3] or "")


def pinned(url: Url, commits: dict[str, str]) -> Url:
    """`url` with its branch or tag replaced by a commit. `commits` has those that were already chosen."""
    repository, revision, path = _Location.of(url)
    if _COMMIT.fullmatch(revision):
        return url
    if (branch := f"{repository}@{revision}") not in commits:
        commits[branch] = retrying("look up", url, lambda: HubStore(url).commit(url))
    return url._replace(path=f"{repository}@{commits[branch]}/{path}")


class HubStore:
    def __init__(self, url: Url) -> None:
        self._constants = require("huggingface_hub.constants", "huggingface")
        settings = require("fsspec.config", "huggingface").conf.get("hf", {})
        self._endpoint = Url.parse(settings.get("endpoint") or self._constants.ENDPOINT)
        self._token = settings.get("token")

    def commit(self, url: Url) -> str:
        repository, revision, _ = _Location.of(url)
        advice = "Check its name, and for a private or gated one, log in with `hf auth login` or set HF_TOKEN"
        try:
            return str(
                self._resource(url, f"api/datasets/{repository}/revision/{revision}", "expand=sha").json()["sha"]
            )
        except MissingFileError:
            raise MissingFileError(f"the Hub has no dataset {repository}@{unquote(revision)}. {advice}") from None
        except RefusedError as error:
            raise RefusedError(f"{error}. The Hub also refuses a dataset that does not exist. {advice}") from None

    def find(self, url: Url) -> Entry | None:
        repository, revision, path = _Location.of(url)
        if not path:
            return Entry(url.name, True)
        form = io.BytesIO(urlencode({"paths": path.rstrip("/")}).encode())
        resource = self._resource(url, f"api/datasets/{repository}/paths-info/{revision}")
        try:
            items = resource.json("POST", {"Content-Type": "application/x-www-form-urlencoded"}, form)
        except MissingFileError:
            return None
        found = [_entry(url.name, item) for item in items if item["path"] == path.rstrip("/")]
        return next((entry for entry in found if entry.is_folder or entry.name), None)

    def version(self, url: Url) -> Version:
        return current_version(self._content(url))

    def open(self, url: Url, last_size: int | None) -> Handle:
        return open_object(self._content(url), last_size)

    def entries(self, folder: Url, recursive: bool) -> list[Entry]:
        return paged(folder, lambda query: self._page(folder, query or f"recursive={str(recursive).lower()}"))

    def upload(self, url: Url, source: BinaryIO) -> None:
        FsspecStore(url).upload(url, source)

    def make_folder(self, url: Url) -> None:
        """A repository needs none."""

    def remove(self, url: Url) -> None:
        FsspecStore(url).remove(url)

    def _page(self, folder: Url, query: str) -> Page:
        repository, revision, path = _Location.of(folder.child(""))
        tree = f"api/datasets/{repository}/tree/{revision}/{quote(path.rstrip('/'), safe='')}".rstrip("/")
        with self._resource(folder, tree, query).request("GET") as response:
            items, link = json_of(response), _NEXT_PAGE.search(response.headers.get("Link", ""))
        found = [_entry(item["path"][len(path) :], item) for item in items if item["path"].startswith(path)]
        return found, urlsplit(link[1]).query if link else None

    def _content(self, url: Url) -> Resource:
        repository, revision, path = _Location.of(url)
        return self._resource(url, f"datasets/{repository}/resolve/{revision}/{quote(path)}")

    def _resource(self, url: Url, path: str, query: str = "") -> Resource:
        return Resource(url, self._endpoint.child(path)._replace(query=query), self._authorization)

    def _authorization(self) -> Headers:
        token = self._token
        if token is True or (token is None and not self._constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            token = require("huggingface_hub", "huggingface").get_token()
        return {"Authorization": f"Bearer {token}"} if token else {}


def _entry(name: str, item: Any) -> Entry:
    return Entry(name, False, item["size"]) if item["type"] == "file" else Entry(name, True)
