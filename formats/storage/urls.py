"""Taking URLs apart, and keeping their passwords and signatures out of everything that is shown or saved."""

from __future__ import annotations

import re
from hashlib import sha256
from typing import NamedTuple

HIDDEN = "***"

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# In a bucket, "?" is also a wildcard, so it starts a query only before "name=".
_OPTIONS = re.compile(r"\?(?=[\w.-]+=|\*\*\*)")
# A secret key may hold a slash.
_KEYS = re.compile(r"([^/:@]+:(?!\d+/)[^@]*|[^/]*)@")
_PUBLIC_OPTION = re.compile(
    r"(endpoint_override|scheme|region|anonymous|force_virtual_addressing|tls_ca_file_path|project_id|replication"
    r"|user|default_bucket_location|retry_limit_seconds)=(?:(?!%40)[^@])*"
)
_SIGNING_OPTION = re.compile(
    r"(x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|(access_)?token|sig|s[et])=",
    re.IGNORECASE,
)


def is_url(path: str) -> bool:
    return "://" in path and _SCHEME.match(path) is not None


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


class Url(NamedTuple):
    """`path` is as it was written, without the slash that follows the host."""

    scheme: str
    login: str
    host: str
    path: str
    query: str

    @staticmethod
    def parse(text: str) -> Url:
        scheme, _, rest = text.partition("://")
        scheme, login = scheme.lower(), ""
        if is_web(text):
            rest, _, query = rest.partition("#")[0].partition("?")
            authority, _, path = rest.partition("/")
            login, _, host = authority.rpartition("@")
            return Url(scheme, login, host, path, query)
        rest, query = (*_OPTIONS.split(rest, maxsplit=1), "")[:2]
        if keys := _KEYS.match(rest):
            login, rest = keys[1], rest[keys.end() :]
        host, _, path = rest.partition("/")
        return Url(scheme, login, host, path, query)

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def whole(self) -> str:
        """The URL with its secrets."""
        login, query = self.login and self.login + "@", self.query and "?" + self.query
        return f"{self.scheme}://{login}{self.host}/{self.path}{query}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Url:
        return self._replace(path=self.path.rpartition("/")[0])

    def child(self, name: str) -> Url:
        return self._replace(path=f"{self.path.rstrip('/')}/{name}" if self.path else name)

    def secret_options(self) -> list[str]:
        options = filter(None, self.query.split("&"))
        return [option for option in options if self.is_web or not _PUBLIC_OPTION.fullmatch(option)]

    @property
    def has_secrets(self) -> bool:
        return bool(self.secret_options()) or self.login not in ("", "anonymous")

    @property
    def lost_secrets(self) -> bool:
        """Whether this is only how a URL was printed."""
        return self.login == HIDDEN or self.query.startswith(HIDDEN)

    def identity(self) -> str:
        """Tells objects apart, holds no secret, and stays the same when the URL is signed again."""
        naming = "&".join(option for option in self.secret_options() if not _SIGNING_OPTION.match(option))
        return f"{self}{sha256(naming.encode()).hexdigest()[:12] if naming else ''}"

    def scrub(self, text: str) -> str:
        """Another library's message, without this URL's secrets."""
        values = [option.rpartition("=")[2] for option in self.secret_options()]
        for secret in [self.query if self.is_web else "", self.login, *self.login.split(":", 1), *values]:
            if len(secret) >= 6:
                text = text.replace(secret, HIDDEN)
        return text

    def __str__(self) -> str:
        if not self.has_secrets:
            return self.whole
        query = HIDDEN if self.secret_options() else self.query
        return self._replace(login=self.login and HIDDEN, query=query).whole

    def __repr__(self) -> str:
        return repr(str(self))


class SecretUrl(str):
    """A URL that prints without its secrets, so that no message or key that names a file has to think of them."""

    __slots__ = ()

    def __str__(self) -> str:
        return str(Url.parse(self))

    def __repr__(self) -> str:
        return repr(str(self))

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __reduce__(self) -> tuple[type[SecretUrl], tuple[str]]:
        return SecretUrl, (revealed(self),)


def revealed(path: str) -> str:
    """`path` as a plain `str`, secrets and all."""
    return str.__str__(path)


def holds_secret(value: object) -> bool:
    """Whether `value` is a URL that must not be saved."""
    return isinstance(value, str) and is_url(value) and Url.parse(value).has_secrets
