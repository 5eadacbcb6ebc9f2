"""A plan in words: for people, and as the fingerprint that ties a checkpoint to its pipeline."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.nodes import Node, stages

# Arguments are cut here, so that many files or features do not make a large checkpoint.
_LONGEST = 240


def describe(stage: Node) -> str:
    return _call(stage.name, stage.details() | stage.settings())


def chain(plan: Node) -> str:
    """The plan as users would write it."""
    calls = []
    while plan.inputs and not plan.takes_inputs:
        calls.append(describe(plan))
        plan = plan.inputs[0]
    name, _, arguments = describe(plan).partition("(")
    inputs = "".join(f"{chain(source)}, " for source in plan.inputs)
    return ".".join([f"{name}({inputs}{arguments}".replace(", )", ")"), *reversed(calls)])


def elastic_stages(plan: Node) -> int:
    """How many stages, from the end back to the last `shard`, an elastic resume may resize. 0 if it is not elastic."""
    count = 0
    while plan.resharded_settings() is not None:
        count += not plan.transparent
        if plan.deals_out():
            return count
        plan = plan.inputs[0]
    return 0


def fingerprint(plan: Node, *, elastic: bool = True) -> list[str]:
    """One line for each stage that has a bearing on the stream."""
    relevant = _relevant(plan)
    fixed = len(relevant) - (elastic_stages(plan) if elastic else 0)
    return [
        _call(stage.name, stage.settings() if number < fixed else stage.resharded_settings() or {})
        for number, stage in enumerate(relevant)
    ]


def check_fingerprint(plan: Node, saved: Sequence[str], current: Sequence[str]) -> None:
    relevant = _relevant(plan)
    if len(saved) == len(current):
        for stage, before, now in zip(relevant, saved, current, strict=True):
            if not stage.accepts(before, now):
                raise _mismatch([before], [now], stage)
        return
    changes = SequenceMatcher(None, saved, current, autojunk=False).get_opcodes()
    _, start, stop, new_start, new_stop = next(change for change in changes if change[0] != "equal")
    raise _mismatch(saved[start:stop], current[new_start:new_stop], None)


def digest(text: str) -> str:
    return f"{zlib.crc32(text.encode('utf-8', 'surrogatepass')):08x}"


def _relevant(plan: Node) -> list[Node]:
    return [stage for stage in stages(plan) if not stage.transparent]


def _call(name: str, arguments: dict[str, Any]) -> str:
    text = ", ".join(f"{key}={value}" for key, value in arguments.items())
    return f"{name}({text if len(text) <= _LONGEST else f'{text[:_LONGEST]}... #{digest(text)}'})"


def _mismatch(saved: Sequence[str], current: Sequence[str], stage: Node | None) -> CheckpointError:
    advice = "Build the pipeline as it was, on the same data, or start without this checkpoint."
    if stage is not None and stage.deals_out():
        advice += " The shards can change only where nothing but maps, batching and prefetch follows shard."
    return CheckpointError(
        f"The checkpoint is of another pipeline or other data: it has {'.'.join(saved) or 'nothing'} "
        f"where this one has {'.'.join(current) or 'nothing'}. {advice}"
    )
