"""What Feedline 0.1 stored, whose fingerprint was a line of prose for each stage.

Its cursors are still read as they are. Its lines were cut short, so they cannot be parsed in full: instead the plan at
hand is worded as 0.1 would have worded it. A setting that is added to a node must therefore be left out while it has
its default. The golden files check that.
"""

from __future__ import annotations

import re
from typing import Any

from feedline.formats.storage.files import base_name, file_sizes
from feedline.iterators.checkpoints.state import RunCursor, State
from feedline.iterators.plans.fingerprint import (
    FileSizes,
    SavedStage,
    all_settings,
    digest,
    fingerprint,
    plain_settings,
    saved_stages,
)
from feedline.iterators.plans.kinds import FileList
from feedline.iterators.plans.nodes import Node

_LONGEST = 240


def saved_run(state: State, plan: Node | None = None) -> tuple[list[SavedStage], RunCursor]:
    """The stages and the place in a state of any version. To compare it with a plan, pass that plan."""
    if state["version"] > 1:
        return list(map(SavedStage.from_lists, state["pipeline"])), RunCursor(*state["cursor"] or ())
    known = {}
    if plan is not None:
        relevant, sizes = saved_stages(plan), FileSizes(plan, measure=file_sizes).by_path
        known = dict(zip(_lines(relevant, sizes), fingerprint(relevant, sizes), strict=True))
    # A line that the plan has too stands for that stage. Any other is parsed, to say how it differs.
    return [known.get(line) or _parsed_line(line) for line in state["pipeline"]], RunCursor(None, state["cursor"])


def version1_cache_lines(plan: Node) -> list[str]:
    """The part of a cache's key that describes its input."""
    return _lines(all_settings(plan), FileSizes(plan, measure=file_sizes).by_path)


def version1_child_digest(plan: Node) -> str:
    """What stands for an open child in the cursor of an interleave. Later versions hold a number there."""
    return digest(".".join("repeat" if line.startswith("repeat(") else line for line in version1_cache_lines(plan)))


def _parsed_line(line: str) -> SavedStage:
    """As much as a line tells. It never equals a stage of which it tells only a part."""
    name, _, text = line.removesuffix(")").partition("(")
    if name == "list_files":
        return SavedStage(name, _parsed_listing(text))
    pairs = re.findall(r"(?:^|, )([^\s=,]+)=(.*?)(?=, [^\s=,]+=|$)", text)
    constants = {"None": None, "True": True, "False": False}
    settings = {key: int(value) if value.isdecimal() else constants.get(value, value) for key, value in pairs}
    return SavedStage(name, plain_settings(settings))


def _parsed_listing(text: str) -> dict[str, Any]:
    totals = re.match(r"files=(\d+), bytes=(\d+), listing=", text)
    named = re.findall(r"(.+?) \((\d+|None) bytes\)(?:, |$|(?=,?\.\.\. #))", text[totals.end() if totals else 5 :])
    first = [[name, None if size == "None" else int(size)] for name, size in named]
    files, size = map(int, totals.groups()) if totals else (1, first[0][1] or 0 if first else 0)
    return {"files": files, "bytes": size, "first": first, "digest": None}


def _lines(relevant: list[tuple[Node, dict[str, Any]]], sizes: dict[str, int | None]) -> list[str]:
    lines = []
    for stage, settings in relevant:
        text = ", ".join(f"{key}={value}" for key, value in settings.items())
        if isinstance(stage, FileList):
            listing = ", ".join(f"{base_name(path)} ({sizes[path]} bytes)" for path in stage.paths)
            count, total = len(stage.paths), sum(sizes[path] or 0 for path in stage.paths)
            text = f"file={listing}" if count == 1 else f"files={count}, bytes={total}, listing={listing}"
        lines.append(f"{stage.name}({text if len(text) <= _LONGEST else f'{text[:_LONGEST]}... #{digest(text)}'})")
    return lines
