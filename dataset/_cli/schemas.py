"""What the records of a group of files hold, and the code that reads them."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from feedline._cli.files import DataFile
from feedline._cli.formats import FORMATS
from feedline._files.infer_features import infer_features
from feedline.formats.columns.trees import leaves
from feedline.formats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from feedline.formats.example.features import dtype_name
from feedline.iterators.plans.specs import TensorSpec

_JSON_TYPES = {dict: "object", list: "list", type(None): "null"}


class Contents(NamedTuple):
    """`setup` is the code that comes before the source, and `parsing` the calls that follow it."""

    holds: str
    fields: dict[str, str]
    setup: tuple[str, ...] = ()
    parsing: str = ""


def contents_of(files: list[DataFile], sample: int | None) -> Contents:
    """From the first `sample` records. Only Examples are looked for in more than the first file."""
    file = files[0]
    if file.format == "tfrecord":
        return _example_contents([each.path for each in files], sample)
    if file.format in ("jsonl", "tar"):
        with file.dataset()._elements() as records:
            return Contents("objects" if file.format == "jsonl" else "samples", _keys_of(islice(records, sample)))
    if file.format in ("csv", "parquet"):
        with suppress(FailedPreconditionError):
            columns = leaves(file.dataset().element_spec)
            return Contents("rows", {".".join(map(str, path)): _type_of(spec) for path, spec in columns})
    return Contents({"text": "lines", "token": "sequences of tokens"}.get(file.format, "bytes"), {})


def code_for(file: DataFile, filenames: list[str], contents: Contents) -> str:
    names = repr(filenames[0]) if len(filenames) == 1 else repr(filenames)
    listing = []
    if len(filenames) > 1 and len(names) > 60:
        names, listing = "files", ["files = [", *[f"    {name!r}," for name in filenames], "]"]
    options = "".join(f", {name}={value!r}" for name, value in file.options.items())
    source = f"ds = fl.{FORMATS[file.format].source.__name__}({names}{options}){contents.parsing}"
    imports = ["import feedline as fl", *["import numpy as np"] * any("np." in line for line in contents.setup)]
    return "\n".join([*imports, *listing, *contents.setup, source])


def _example_contents(paths: list[str], sample: int | None) -> Contents:
    context, lists = _features(paths, sample, sequences=False), _features(paths, sample, sequences=True)
    fields = {name: _feature_type(feature) for name, feature in context.items()}
    if lists:
        fields |= {f"{name} (each step)": _feature_type(feature) for name, feature in lists.items()}
        parsing = ".map(lambda record: fl.parse_single_sequence_example(record, context, sequences))"
        return Contents(
            "SequenceExamples", fields, _dict_code("context", context) + _dict_code("sequences", lists), parsing
        )
    if context:
        return Contents("Examples", fields, _dict_code("features", context), ".parse_example(features)")
    return Contents("bytes that are not Examples of one spec", {})


def _features(paths: list[str], sample: int | None, *, sequences: bool) -> dict[str, Any]:
    try:
        return infer_features(paths, max_records=sample, sequences=sequences)
    except (DataLossError, InvalidArgumentError):
        return {}


def _dict_code(name: str, features: dict[str, Any]) -> tuple[str, ...]:
    return (f"{name} = {{", *[f"    {key!r}: fl.{feature!r}," for key, feature in features.items()], "}")


def _feature_type(feature: Any) -> str:
    return dtype_name(feature.dtype).removeprefix("np.") + _sizes(getattr(feature, "shape", (None,)))


def _type_of(spec: TensorSpec) -> str:
    return f"{getattr(spec.dtype, '__name__', spec.dtype)}{_sizes(spec.shape or ())}"


def _sizes(shape: tuple[int | None, ...]) -> str:
    return "".join(f"[{'' if size is None else size}]" for size in shape)


def _keys_of(records: Any) -> dict[str, str]:
    types: dict[str, set[str]] = {}
    found: Counter[str] = Counter()
    total = 0
    for record in records:
        total += 1
        found.update(record.keys())
        for key, value in record.items():
            types.setdefault(key, set()).add(_JSON_TYPES.get(type(value), type(value).__name__))
    return {key: " or ".join(sorted(kinds) + ["absent"] * (found[key] < total)) for key, kinds in types.items()}
