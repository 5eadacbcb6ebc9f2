"""Transactions and leases on an etcd cluster, tried on each member in turn until a deadline."""

from __future__ import annotations

import base64
import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from feedline.formats.arguments import require
from feedline.formats.errors import Error, InvalidArgumentError

Operation = dict[str, Any]

_DEFAULT_PORT = 2379
_PAUSE_SECONDS = 0.05
# The rest of the time is left for reporting the failure.
_SHARE_FOR_ATTEMPTS = 0.9


class EtcdError(Error, ConnectionError):
    """No member of the etcd cluster carried out a request in time."""


class LeaseExpired(Exception):
    pass


class Endpoint(NamedTuple):
    protocol: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.protocol}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


class Cluster(NamedTuple):
    """`tls` may hold the paths `ca_cert`, `cert_cert` and `cert_key`."""

    endpoints: tuple[Endpoint, ...]
    tls: dict[str, str]


def parse_endpoints(endpoints: Any, default_protocol: str) -> tuple[Endpoint, ...]:
    texts = endpoints.split(",") if isinstance(endpoints, str) else endpoints
    try:
        parsed = tuple(_endpoint(text.strip(), default_protocol) for text in texts if text.strip())
    except (AttributeError, TypeError, ValueError):
        parsed = ()
    if not parsed:
        shown = re.sub(r"[^/,']*@", "***@", repr(endpoints))
        raise InvalidArgumentError(f'etcd_endpoints must be like "http://host:2379,http://other:2379", not {shown}')
    return parsed


def _endpoint(text: str, default_protocol: str) -> Endpoint:
    parts = urlsplit(text if "://" in text else f"{default_protocol}://{text}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.path.strip("/"):
        raise ValueError
    return Endpoint(parts.scheme, parts.hostname, parts.port or _DEFAULT_PORT)


class Value(NamedTuple):
    text: str
    revision: int


class Outcome(NamedTuple):
    """`values` is what the `get` operations of the branch that ran found."""

    succeeded: bool
    revision: int
    values: dict[str, Value]


def get(key: str) -> Operation:
    return {"request_range": {"key": _encoded(key)}}


def get_folder(folder: str) -> Operation:
    """Every key that starts with `folder` and a slash."""
    return {"request_range": {"key": _encoded(folder + "/"), "range_end": _encoded(folder + "0")}}


def put(key: str, text: str, lease: int = 0) -> Operation:
    return {"request_put": {"key": _encoded(key), "value": _encoded(text), "lease": str(lease)}}


def delete(key: str) -> Operation:
    return {"request_delete_range": {"key": _encoded(key)}}


def has_revision(key: str, revision: int) -> Operation:
    """The condition that `key` was last written at `revision`. With 0, that it does not exist."""
    return {"key": _encoded(key), "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decoded(text: str) -> str:
    return base64.b64decode(text).decode()


class Etcd:
    """One thread's connections. A request whose answer was lost is sent again, so each must be safe to repeat."""

    def __init__(self, cluster: Cluster, patience: float) -> None:
        library = require("etcd3gw", "etcd")
        self._failures = (library.exceptions.Etcd3Exception, OSError, ValueError)
        self._endpoints, self._patience, self._current = cluster.endpoints, patience, 0
        self._clients = [
            library.Etcd3Client(host, port, protocol, api_path="/v3/", **cluster.tls)
            for protocol, host, port in cluster.endpoints
        ]
        for client in self._clients:
            # A web proxy is for the outside world, and would hold up heartbeats.
            client.session.trust_env = False

    def transaction(
        self, conditions: Sequence[Operation], then: Sequence[Operation], otherwise: Sequence[Operation] = ()
    ) -> Outcome:
        answer = self._post("kv/txn", {"compare": conditions, "success": then, "failure": otherwise})
        values = {
            _decoded(pair["key"]): Value(_decoded(pair.get("value", "")), int(pair["mod_revision"]))
            for response in answer.get("responses", ())
            for pair in response.get("response_range", {}).get("kvs", ())
        }
        return Outcome(answer.get("succeeded", False), int(answer["header"]["revision"]), values)

    def grant_lease(self, seconds: int) -> int:
        return int(self._post("lease/grant", {"TTL": seconds})["ID"])

    def renew_lease(self, lease: int) -> None:
        if int(self._post("lease/keepalive", {"ID": str(lease)})["result"].get("TTL", 0)) <= 0:
            raise LeaseExpired

    def close(self) -> None:
        for client in self._clients:
            client.session.close()

    def _post(self, path: str, request: dict[str, Any]) -> Any:
        allowed = _SHARE_FOR_ATTEMPTS * self._patience
        deadline = time.monotonic() + allowed
        problems: dict[int, str] = {}
        while (left := deadline - time.monotonic()) > 0:
            client = self._clients[self._current]
            # A member that hangs must leave time for the others.
            client.timeout = min(left, allowed / len(self._clients))
            try:
                answer = client.post(client.get_url(path), json=request)
                if "header" in answer or "result" in answer:
                    return answer
                problem = str(answer)
            except self._failures as error:
                problem = getattr(error, "detail_text", None) or str(error)
            if "lease not found" in problem:
                raise LeaseExpired
            # The last attempt is cut off by the deadline, which says less than an earlier one did.
            problems.setdefault(self._current, _gist(problem))
            self._current = (self._current + 1) % len(self._clients)
            time.sleep(max(0, min(_PAUSE_SECONDS, deadline - time.monotonic())))
        tried = ", ".join(f"{at} ({problems.get(number, 'not tried')})" for number, at in enumerate(self._endpoints))
        raise EtcdError(
            f"etcd could not be reached within {self._patience:g} s at {tried}. Check that etcd 3.4 or later runs "
            "there; timeout_sec and outage_sec set how long to wait."
        )


def _gist(problem: str) -> str:
    found = re.search(r"""\[(?:Errno -?\d+|SSL: \w+)\] ([^'"(]+)|"(?:error|message)":"([^"]+)|(timed out)""", problem)
    return (found[found.lastindex or 0] if found else " ".join(problem.split())[:200]).strip()
