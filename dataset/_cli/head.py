"""`feedline head`."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from base64 import b64encode
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from feedline._cli.files import add_file_arguments, count, data_file, file_entry, paths_of
from feedline._cli.output import Console
from feedline.formats.kernels.codes import Kind
from feedline.formats.kernels.example_reader import FeatureValues, read_example, read_feature, read_feature_lists
from feedline.formats.kernels.protobuf import MalformedError

SUMMARY = "print the first records of each file, with Examples decoded"

_LONGEST_TEXT, _LONGEST_BINARY, _LONGEST_LIST = 200, 24, 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--records", type=count, default=10, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument("--full", action="store_true", help="do not shorten long values; --json never does")
    parser.add_argument("--raw", action="store_true", help="do not decode Examples")
    add_file_arguments(parser)


def run(arguments: Namespace, output: Console) -> None:
    paths = paths_of(arguments)
    for path in paths:
        with file_entry(path, output) as entry:
            file = data_file(path, arguments)
            entry |= {"format": file.format, "records": []}
            output.lines([f"==> {path} <=="] * (len(paths) > 1))
            decodes = file.format == "tfrecord" and not arguments.raw
            with file.dataset()._elements() as records:
                for record in islice(records, arguments.records):
                    value = _to_builtins(_decode_example(record) if decodes else record)
                    if arguments.json:
                        entry["records"].append(_to_json_value(value))
                    else:
                        output.lines([_line(value, arguments.full)])


def _decode_example(record: bytes) -> Any:
    """An Example or a SequenceExample as dicts of lists. Any other record stays as it is."""
    try:
        context = {name: _feature_values(feature) for name, feature in sorted(read_example(record).items())}
        lists = {
            name: [_feature_values(read_feature(step)) for step in steps]
            for name, steps in sorted(read_feature_lists(record).items())
        }
    except MalformedError:
        return record
    return {"context": context, "sequences": lists} if lists else context or record


def _feature_values(feature: FeatureValues) -> Any:
    return np.frombuffer(b"".join(feature.values), "<f4") if feature.kind == Kind.FLOAT else feature.values


def _to_builtins(value: Any) -> Any:
    """Python's own numbers, strings, bytes, lists and dicts."""
    if isinstance(value, Mapping):
        return {str(key): _to_builtins(item) for key, item in value.items()}
    if hasattr(value, "to_list"):
        return _to_builtins(value.to_list())
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_builtins(item) for item in value]
    if isinstance(value, np.floating):
        # The shortest digits that mean this float32, and not those of the float64 that equals it.
        return float(str(value))
    if isinstance(value, np.generic) and value.dtype.kind in "biu":
        return value.item()
    return value if isinstance(value, int | float | str | bytes | None) else str(value)


def _text_in(data: bytes) -> str | None:
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return None
    return text if "".join(text.split()).isprintable() else None


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_to_json_value, value))
    if isinstance(value, bytes):
        return {"base64": b64encode(value).decode()} if (text := _text_in(value)) is None else text
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _line(value: Any, full: bool) -> str:
    if isinstance(value, str):
        return value if full or len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}..."
    return repr(value) if full else _short_repr(value)


def _short_repr(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_short_repr(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        more = [f"... ({len(value):,} in all)"] * (len(value) > _LONGEST_LIST)
        return f"[{', '.join([*map(_short_repr, value[:_LONGEST_LIST]), *more])}]"
    if isinstance(value, str | bytes):
        longest = _LONGEST_BINARY if isinstance(value, bytes) and _text_in(value) is None else _LONGEST_TEXT
        if len(value) > longest:
            return f"{value[:longest]!r}... ({len(value):,} {'bytes' if isinstance(value, bytes) else 'characters'})"
    return repr(value)
