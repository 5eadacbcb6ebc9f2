"""Stubs of the web APIs of Google Cloud Storage and the Hugging Face Hub, for what no emulator shows."""

import gzip
import hashlib
import json
import re
import zlib
from urllib.parse import parse_qsl, unquote

from remote_servers import WebHandler, WebServer

PAGE_ENTRIES = 3


def listing(names, prefix, recursive):
    """The names under `prefix`. Unless `recursive`, a folder stands for its files, and ends in a slash."""
    inside = [name[len(prefix) :] for name in names if name.startswith(prefix)]
    return sorted({prefix + (name if recursive else "".join(name.partition("/")[:2])) for name in inside})


class _JsonHandler(WebHandler):
    def send_json(self, value, headers=None):
        self.answer(200, json.dumps(value).encode(), {"Content-Type": "application/json"} | (headers or {}))


class GcsStub(WebServer):
    """The bucket `b`, and a token server. The names in `gzipped` are stored with `Content-Encoding: gzip`."""

    def __init__(self):
        super().__init__(_GcsHandler)
        self.gzipped = set()
        self.token_seconds, self.tokens = 3600, 0


class _GcsHandler(_JsonHandler):
    def route(self, path, query, body, wanted, cut):
        server, name = self.server, path.removeprefix("storage/v1/b/b/o/")
        if path == "token":
            server.tokens += 1
            self.send_json({"access_token": f"token-{server.tokens}", "expires_in": server.token_seconds})
        elif path == "storage/v1/b/b/o":
            self.send_page(query)
        elif name not in server.files:
            self.answer(404)
        elif query.get("alt") != "media":
            self.send_json(self.item(name))
        else:
            data = server.files[name]
            headers = {"x-goog-generation": str(zlib.crc32(data))}
            if name in server.gzipped and "gzip" not in self.headers["Accept-Encoding"]:
                self.answer(200, gzip.decompress(data), headers, cut, chunked=True)
            else:
                self.send_file(data, wanted, cut, headers)

    def send_page(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("pageToken", 0))
        names = listing(self.server.files, prefix, "delimiter" not in query)
        page = names[start : start + PAGE_ENTRIES]
        folders = [name for name in page if "delimiter" in query and name.endswith("/") and name != prefix]
        more = {"nextPageToken": str(start + len(page))} if start + len(page) < len(names) else {}
        self.send_json({"items": [self.item(name) for name in page if name not in folders], "prefixes": folders} | more)

    def item(self, name):
        encoding = {"contentEncoding": "gzip"} if name in self.server.gzipped else {}
        return {"name": name, "size": str(len(self.server.files[name]))} | encoding


class HubStub(WebServer):
    """The dataset `me/set`. Like the Hub, it redirects to another server, `cdn`, for the bytes of a file."""

    def __init__(self, cdn):
        super().__init__(_HubHandler)
        self.cdn, self.commits, self.branches = cdn, {}, {}

    def commit(self, files, branch="main"):
        name = self.branches[branch] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[name] = files
        self.cdn.files |= {str(zlib.crc32(data)): data for data in files.values()}
        return name


class _HubHandler(_JsonHandler):
    def route(self, _, query, body, wanted, cut):
        server, address = self.server, self.path.partition("?")[0]
        found = re.fullmatch(r"(?:/api)?/datasets/me/set/(revision|paths-info|tree|resolve)/([^/]+)/?(.*)", address)
        call, revision, path = map(unquote, found.groups()) if found else ("", "", "")
        if (files := server.commits.get(commit := server.branches.get(revision, revision))) is None:
            return self.answer(404)

        def item(name):
            facts = {"type": "file", "size": len(files[name])} if name in files else {"type": "directory", "size": 0}
            return {"path": name.rstrip("/")} | facts

        if call == "revision":
            self.send_json({"sha": commit})
        elif call == "paths-info":
            path = dict(parse_qsl(body.decode()))["paths"]
            self.send_json([item(path)] if path in files or listing(files, f"{path}/", False) else [])
        elif call == "tree" and (names := listing(files, path and f"{path}/", query["recursive"] == "true")):
            stop = int(query.get("cursor", 0)) + PAGE_ENTRIES
            link = {"Link": f'<{server.url}{address}?recursive={query["recursive"]}&cursor={stop}>; rel="next"'}
            self.send_json(list(map(item, names[stop - PAGE_ENTRIES : stop])), link if stop < len(names) else None)
        elif call == "resolve" and path in files:
            self.answer(302, headers={"Location": f"{server.cdn.url}/{zlib.crc32(files[path])}"})
        else:
            self.answer(404)
