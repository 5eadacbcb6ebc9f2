"""Hive partitioning: folders named `key=value`, whose keys are columns of the files beneath them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.files import is_remote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def partition_schema(paths: Iterable[str]) -> Any:
    """As in pyarrow, a key is an integer if all its values are, and otherwise text."""
    values: dict[str, set[str | None]] = {}
    for path in paths:
        for key, value in _folder_values(path).items():
            values.setdefault(key, set()).add(value)
    return pa.schema({key: _type_of([text for text in texts if text is not None]) for key, texts in values.items()})


def partition_values(path: str, schema: Any) -> dict[str, Any]:
    """An Arrow scalar for each key of `schema`. One that the path lacks is null."""
    texts = _folder_values(path)
    for key, text in texts.items():
        kind = schema.field(key).type if key in schema.names else None
        if kind is None or (text is not None and kind != pa.string() and _type_of([text]) not in (kind, pa.int32())):
            raise InvalidArgumentError(
                f"{path} is in a folder {key}={text}, but the first paths give the partition columns "
                f"{dict(zip(schema.names, map(str, schema.types), strict=True))}. Pass the paths as a list or pattern."
            )
    return {field.name: pa.scalar(texts.get(field.name), pa.string()).cast(field.type) for field in schema}


def partitioning_advice(path: str, schema: Any) -> str:
    """For an error about a column that `schema` lacks. pyarrow reads such folders unasked, so users expect it."""
    keys = [key for key in _folder_values(path) if key not in schema.names]
    return f'. Pass partitioning="hive" to get {keys} from its folders' if keys else ""


def _folder_values(path: str) -> dict[str, str | None]:
    folders = (path.partition("?")[0] if is_remote(path) else path.replace(os.sep, "/")).split("/")[:-1]
    # In a web address the folder's own escapes are escaped again, and so may its "=" be.
    names = map(unquote, folders) if path.lower().startswith(("http://", "https://")) else folders
    pairs = [name.split("=", 1) for name in names if "=" in name[1:]]
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def _type_of(texts: list[str]) -> Any:
    if not texts or not all(map(_INTEGER.fullmatch, texts)):
        return pa.string()
    return pa.int32() if all(-(1 << 31) <= int(text) < 1 << 31 for text in texts) else pa.int64()
