"""`Dataset.explain`: the plan as it will run. It reads no records, and of users' functions calls only that of lanes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from feedline._operators.batch import Batch
from feedline._operators.ignore_errors import IgnoreErrors
from feedline._operators.map import Map
from feedline._operators.prefetch import Prefetch
from feedline._operators.shard import Shard
from feedline._sources.indexed_files import IndexedFiles
from feedline._sources.lane_shares import shares_in, times_read
from feedline._sources.lanes import Lanes
from feedline._wording import printable, table
from feedline.formats.fixed_length import FixedFraming
from feedline.iterators.plans.kinds import (
    Elementwise,
    Selector,
    Source,
    is_elastic,
    optimize,
    rank_among_lanes,
    refreshed,
    shards_in,
)
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, stages, walk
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
    for branch in _first_lane(line[-1]) if isinstance(line[-1], Lanes) else line[-1].inputs:
        yield from _outline(branch, depth + 1)
    for stage in reversed(line):
        yield stage, depth


def _first_lane(lanes: Lanes) -> list[Node]:
    return [optimize(lanes.maker.plan_of(index)).inputs[0] for index in lanes.rota.lanes[:1]]


def _count(stage: Node) -> str:
    if stage.random_access() and stage.endless():
        return "infinite"
    if any(map(_counts_by_index, _with_lanes(stage))):
        return "from index" if stage.random_access() else "unknown"
    count = stage.cardinality()
    return {INFINITE: "infinite", UNKNOWN: "unknown"}.get(count, f"{count:,}")


def _with_lanes(plan: Node) -> Iterator[Node]:
    for stage in stages(plan):
        for lane in _first_lane(stage) if isinstance(stage, Lanes) else ():
            yield from _with_lanes(lane)
        yield stage


def _counts_by_index(stage: Node) -> bool:
    """Counting these would build their index, which reads the files."""
    return isinstance(stage, IndexedFiles) and not isinstance(stage.catalog.framing, FixedFraming)


def _access(stage: Node) -> str:
    return "any order" if stage.random_access() else "in order"


def _remarks(plan: Node, running: Node) -> Iterator[str]:
    written = stages(plan)
    if holders := placeholders_of(plan):
        yield f"Needs feeds for {', '.join(map(repr, holders))}; counts and access may be known only then."
    moved = [stage for stage in written if isinstance(stage, Selector) and isinstance(stage.input, Elementwise)]
    if moved:
        yield f"Moved: {_names(moved)} runs earlier than written, so that only the elements that are kept are computed."
    yield from _fused_jobs(running)
    drawing = [(stage, drawn) for stage in _with_lanes(running) if (drawn := stage.randomness())]
    if unseeded := [stage for stage, drawn in drawing if drawn.unseeded and not drawn.for_children]:
        yield f"Randomness: no seed in {_names(unseeded)}, so runs differ. A checkpoint keeps the seed that was drawn."
    elif random := [stage for stage, drawn in drawing if not drawn.for_children]:
        yield f"Randomness: seeded, in {_names(random)}. The stream depends only on the data and the epoch."
    for stage in stages(running):
        if isinstance(stage, Lanes):
            yield from _work_of_lanes(stage)
        elif isinstance(stage, Shard) and stage.num_shards > 1:
            read = "only those" if stage.input.random_access() else "all of them"
            yield f"This rank: keeps one in {stage.num_shards} of the elements of {stage.input.name}, and reads {read}."
    yield from dict.fromkeys(remark for stage in _with_lanes(running) for remark in stage.remarks())
    if rank_among_lanes(plan):
        yield (
            "Checkpoints: this rank's state restores this rank. Merged with the rest, by fl.merge_states or a Saver, "
            "it restores any number of ranks, as long as no lane has ended."
        )
    elif is_elastic(plan):
        yield "Checkpoints: elastic. One rank's state restores any rank of any number of shards."
    elif shards_in(plan):
        yield (
            "Checkpoints: tied to this shard, or once merged, to this number of ranks. For an elastic resume, put only "
            "maps, batch and prefetch after shard."
        )
    else:
        yield "Checkpoints: exact. Workers, prefetch and progress may change between a save and a restore."
    if not any(isinstance(stage, Prefetch) for stage in written):
        yield "No prefetch: the training loop waits while each element is made. End with .prefetch() to overlap them."


def _fused_jobs(plan: Node) -> Iterator[str]:
    """No job is fused under `ignore_errors`."""
    if isinstance(plan, IgnoreErrors):
        return
    batch = plan if isinstance(plan, Batch) and plan.stacks else None
    last = plan if batch is None else batch.input
    if not isinstance(last, Map) or not last.parallelism or last.rows_at_once:
        for source in _first_lane(plan) if isinstance(plan, Lanes) else plan.inputs:
            yield from _fused_jobs(source)
        return
    maps = [*last.fused(), last]
    yield from _fused_jobs(maps[0].input)
    calls = " and ".join(f"{stage.name}({stage.details()['function']})" for stage in maps)
    if len(maps) > 1:
        yield f"Fused: {calls} run as one job, so their workers pass results from one to the next."
    if batch is not None:
        yield f"Fused: the workers of {calls} can make whole batches, where those are large and read in order."


def _work_of_lanes(lanes: Lanes) -> Iterator[str]:
    rota, count = lanes.rota, lanes.num_lanes
    if not (own := rota.lanes):
        return
    listed = ", ".join(map(str, own[:4])) + ", ..." * (len(own) > 4)
    kept = "all" if rota.stride == 1 else f"one in {rota.stride}"
    yield f"This rank: runs {len(own)} of the {count} lanes ({listed}), and keeps {kept} of their elements."
    for share in shares_in(lanes.maker.plan_of(own[0])):
        part = times_read(share, own, count) * len(own) / count
        read = f"{part:.1%} of it" if part < 1 else f"it {part:.3g} times"
        yield f"This rank: has {len(own) / count:.1%} of {_source_name(share.whole)} in its lanes, and reads {read}."


def _source_name(plan: Node) -> str:
    return next((stage.name for stage in walk(plan) if isinstance(stage, Source)), plan.name)


def _names(found: Sequence[Node]) -> str:
    return ", ".join(dict.fromkeys(stage.name for stage in found))
