"""A plan in words, for people. Nothing reads them back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.formats.storage.files import known_sizes
from feedline.iterators.plans.fingerprint import listing_settings
from feedline.iterators.plans.kinds import FileList, Source
from feedline.iterators.plans.nodes import Combiner, Node

_LONGEST = 240


def describe(stage: Node) -> str:
    return call_text(stage.name, _arguments(stage))


def as_written(plan: Node) -> str:
    """The plan as users would write it."""
    calls = []
    while plan.inputs and not isinstance(plan, Source | Combiner):
        calls.append(describe(plan))
        plan = plan.inputs[0]
    return ".".join([call_text(plan.name, _arguments(plan), list(map(as_written, plan.inputs))), *reversed(calls)])


def call_text(name: str, arguments: Mapping[str, Any], inputs: Sequence[str] = ()) -> str:
    text = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{name}({', '.join(filter(None, [*inputs, text if len(text) <= _LONGEST else f'{text[:_LONGEST]}...']))})"


def file_text(name: str, size: int | None) -> str:
    return name if size is None else f"{name} ({size} bytes)"


def listing_arguments(listing: Mapping[str, Any]) -> dict[str, Any]:
    """What to show for the settings of a list of files."""
    named = [file_text(*file) for file in listing["first"]]
    if listing["files"] == len(named) == 1:
        return {"file": named[0]}
    more = ["..."] * (len(named) < listing["files"])
    return {"files": listing["files"], "bytes": listing["bytes"], "listing": ", ".join(named + more)}


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", None) or type(getattr(function, "func", function)).__name__)


def _arguments(stage: Node) -> dict[str, Any]:
    if isinstance(stage, FileList):
        return listing_arguments(listing_settings(stage.paths, known_sizes(stage.paths)))
    return stage.details() | stage.settings()
