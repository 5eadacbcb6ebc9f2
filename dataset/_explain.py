"""`Dataset.explain`: the plan as it will run. It calls none of the user's functions and reads no records."""

from __future__ import annotations

from collections.abc import Iterator

from feedline._operators.prefetch import Prefetch
from feedline._sources.indexed_files import IndexedFiles
from feedline._wording import printable, table
from feedline.formats.fixed_length import FixedFraming
from feedline.iterators.plans.kinds import Elementwise, Selector, elastic_stages, optimize, refreshed, shards_in
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, random_stages, stages, walk
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.plans.prose import describe


def explain(plan: Node) -> str:
    running = optimize(refreshed(plan))
    rows = [(_count(stage), _access(stage), "  " * depth + describe(stage)) for stage, depth in _outline(running, 0)]
    lines = table([("elements", "access", "stage"), *rows], right={0})
    return "\n".join([*lines, "", *map(printable, _remarks(plan, running))])


def _outline(plan: Node, depth: int) -> Iterator[tuple[Node, int]]:
    """Each stage after its inputs. The branches that a stage combines are indented."""
    line = [plan]
    while len(line[-1].inputs) == 1:
        line.append(line[-1].inputs[0])
    for branch in line[-1].inputs:
        yield from _outline(branch, depth + 1)
    for stage in reversed(line):
        yield stage, depth


def _count(stage: Node) -> str:
    if stage.random_access() and stage.endless():
        return "infinite"
    if any(map(_counts_by_index, walk(stage))):
        return "from index" if stage.random_access() else "unknown"
    count = stage.cardinality()
    return {INFINITE: "infinite", UNKNOWN: "unknown"}.get(count, f"{count:,}")


def _counts_by_index(stage: Node) -> bool:
    """Counting these would build their index, which reads the files."""
    return isinstance(stage, IndexedFiles) and not isinstance(stage.catalog.framing, FixedFraming)


def _access(stage: Node) -> str:
    return "any order" if stage.random_access() else "in order"


def _remarks(plan: Node, running: Node) -> Iterator[str]:
    written = stages(plan)
    if holders := placeholders_of(plan):
        yield f"Needs feeds for {', '.join(map(repr, holders))}; counts and access may be known only then."
    if [stage.name for stage in written] != [stage.name for stage in stages(running)]:
        moved = _names(
            [stage for stage in written if isinstance(stage, Selector) and isinstance(stage.input, Elementwise)]
        )
        yield f"Moved: {moved} runs earlier than written, so that only the elements that are kept are computed."
    if unseeded := [stage for stage, drawn in random_stages(plan) if drawn.unseeded]:
        yield f"Randomness: no seed in {_names(unseeded)}, so runs differ. A checkpoint keeps the seed that was drawn."
    elif random := [stage for stage, _ in random_stages(plan)]:
        yield f"Randomness: seeded, in {_names(random)}. The stream depends only on the data and the epoch."
    if elastic_stages(plan):
        yield "Checkpoints: elastic. One rank's state restores any rank of any number of shards."
    elif shards_in(plan):
        yield "Checkpoints: tied to this shard. For an elastic resume, put only maps, batch and prefetch after shard."
    else:
        yield "Checkpoints: exact. Workers, prefetch and progress may change between a save and a restore."
    if not any(isinstance(stage, Prefetch) for stage in written):
        yield "No prefetch: the training loop waits while each element is made. End with .prefetch() to overlap them."


def _names(found: list[Node]) -> str:
    return ", ".join(dict.fromkeys(stage.name for stage in found))
