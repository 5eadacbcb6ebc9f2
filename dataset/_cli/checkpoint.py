"""`feedline checkpoint`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from feedline._cli.cursors import headway_of
from feedline._cli.output import Console
from feedline._wording import counted
from feedline.formats.errors import CheckpointError, MissingFileError
from feedline.formats.storage.files import is_file, path_text
from feedline.iterators.checkpoints.folders import SavedSteps
from feedline.iterators.checkpoints.json_values import decode_value
from feedline.iterators.checkpoints.lane_cursors import TurnsCursor
from feedline.iterators.checkpoints.merging import BY_RANK, merged_parts
from feedline.iterators.checkpoints.state import State, is_state, read_state, unseal_any
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.fingerprint import RANK, SavedStage
from feedline.iterators.plans.prose import call_text, listing_arguments
from feedline.iterators.saver import latest_checkpoint, parts_beside, read_parts

SUMMARY = "check a checkpoint, and tell its epoch, position and files in words"

Facts = dict[str, Any]
_MOST_LISTED = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint file, or a Saver's folder for its newest one")


def run(arguments: Namespace, output: Console) -> None:
    given = path_text(arguments.path)
    path = given if is_file(given) else latest_checkpoint(given)
    if path is None:
        partly = ": only some ranks have saved their part" * bool(SavedSteps(given).unfinished)
        raise MissingFileError(
            f"{given} is neither a checkpoint file nor a folder in which a Saver has saved one{partly}"
        )
    paths = [path] if is_file(given) else parts_beside(path)
    state = read_state(path) if len(paths) == 1 else read_parts(paths)
    try:
        facts = _facts(state) if len(paths) == 1 else _facts_of_parts(state)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not laid out as this Feedline lays out checkpoints ({error!r})") from None
    facts |= {} if is_file(given) else _unfinished(given, facts["step"])
    output.document |= {"path": f"{path}"} | facts
    output.lines(_sentences(f"{path}", facts))


def _facts_of_parts(parts: Sequence[State]) -> Facts:
    """Of the step that several ranks have saved, as a restore would merge it."""
    states = {}
    for name, first in parts[0]["states"].items():
        ranks = [part["states"].get(name) for part in parts]
        states[name] = merged_parts(ranks) if is_state(first) else first
    facts = {"kind": "saver", "version": parts[0]["version"], "step": parts[0]["step"], "ranks": len(parts)}
    return facts | {"members": _members(states)}


def _unfinished(folder: str, step: int) -> Facts:
    found = SavedSteps(folder)
    later = [
        {"step": saved.step, "ranks": saved.num_ranks, "saved": len(found.ranks[saved])}
        for saved in found.unfinished
        if saved.step > step
    ]
    return {"unfinished": later} if later else {}


def _facts(state: Any) -> Facts:
    fields = unseal_any(state)
    facts: Facts = {"kind": (kind := fields["feedline"]), "version": fields["version"]}
    if kind == "saver":
        return facts | {"step": fields["step"], "members": _members(fields["states"])}
    if kind == BY_RANK:
        by_rank = {f"rank {rank}": own for rank, own in enumerate(fields["states"])}
        return facts | {"ranks": len(by_rank), "members": _members(by_rank)}
    if kind == "feedable iterator":
        return facts | {"current": fields["current"], "members": _members(fields["iterators"])}
    if kind == "data loader":
        return _facts(fields["iterator"]) | facts | {"started": fields["started"]}
    if "initializers" in fields:
        facts |= {
            "active_initializer": fields["active"],
            "initializers": len(fields["initializers"]),
            "feeds": [repr(decode_value(feed[1])) if feed[0] == "value" else None for feed in fields["feeds"]],
        }
    return facts if fields["pipeline"] is None else facts | _run_facts(fields)


def _members(states: State) -> dict[str, Facts]:
    return {name: _facts(state) if is_state(state) else {"kind": "other"} for name, state in states.items()}


def _run_facts(fields: State) -> Facts:
    stages, cursor = saved_run(fields)
    headway = headway_of(stages, cursor.stream)
    resizable = [stage.settings for stage in stages if stage.name == "shard" and "num_shards" not in stage.settings]
    elastic = any(RANK not in settings for settings in resizable)
    # The ranks that restore an elastic state count their own batches.
    if not elastic and cursor.position is not None:
        headway.position = cursor.position
    lanes = None if headway.turns is None else _lane_facts(headway.turns)
    in_lane = [] if headway.turns is None else [*map(headway.turns.pipeline_of, headway.turns.saved_lanes()), []][0]
    listings = [stage.settings for stage in [*in_lane, *stages] if stage.name == "list_files"]

    def calls(found: list[SavedStage]) -> list[str]:
        return [call_text(name, listing_arguments(one) if one in listings else one) for name, one in found]

    return {
        "epoch": fields["epoch"],
        **{key: value for key, value in vars(headway).items() if key != "turns"},
        **({} if lanes is None else {"lanes": lanes, "lane_pipeline": calls(in_lane[:-1])}),
        **({"lanes_of_rank": resizable[0][RANK]} if resizable and not elastic else {}),
        "elastic": elastic,
        "files": [
            {"count": one["files"], "bytes": one["bytes"], "named": [{"name": n, "bytes": b} for n, b in one["first"]]}
            for one in listings
        ],
        "pipeline": calls(stages),
    }


def _lane_facts(turns: TurnsCursor) -> list[Facts]:
    return [
        {"lane": one.lane, "position": one.position, "notes": headway_of(turns.pipeline_of(one), one.cursor).notes}
        for one in turns.saved_lanes()
    ]


def _sentences(name: str, facts: Facts) -> Iterator[str]:
    kind = facts["kind"]
    if kind == "other":
        yield f"{name}: a state that is not Feedline's"
        return
    step = f" at step {facts['step']:,}" if "step" in facts else ""
    ranks = f", of {counted(facts['ranks'], 'rank')}" if "ranks" in facts else ""
    yield f"{name}: {'an' if kind.startswith('i') else 'a'} {kind}{step}{ranks}"
    yield from (f"  {line}" for line in _details(facts))


def _details(facts: Facts) -> Iterator[str]:
    if "current" in facts:
        yield "It has not been fed." if facts["current"] is None else f"It was last fed {facts['current']!r}."
    for later in facts.get("unfinished", ()):
        yield f"Step {later['step']:,} is unfinished: {later['saved']:,} of {later['ranks']:,} ranks have saved it."
    members = list(facts.get("members", {}).items())
    if facts["kind"] == BY_RANK:
        yield "It restores the same number of ranks, each to its own place."
        yield from _sentences(*members[0])
        yield from _few([f"{name}: {_position(member)}." for name, member in members[1:] if "epoch" in member], "rank")
        return
    for name, member in members:
        yield from _sentences(name, member)
    if "initializers" in facts:
        yield from _initializers(facts)
    if "epoch" not in facts:
        return
    yield f"Epoch {facts['epoch']}, counting from 0: {_position(facts)}."
    if facts["elastic"]:
        yield "It is elastic: it restores any rank of any number of shards, at any batch size."
    if "lanes_of_rank" in facts:
        rank, ranks = facts["lanes_of_rank"]
        yield f"It restores rank {rank} of {ranks}. Merged, it restores any number of ranks, if no lane has ended."
    for listing in facts["files"]:
        names, more = [file["name"] for file in listing["named"]], listing["count"] - len(listing["named"])
        size = "" if listing["bytes"] is None else f" of {counted(listing['bytes'], 'byte')}"
        yield f"{counted(listing['count'], 'file')}{size}: {', '.join(names + [f'{more:,} not named'] * bool(more))}."
    yield from facts["notes"]
    if lanes := facts.get("lanes"):
        lines = [
            " ".join([f"Lane {one['lane']} has given {counted(one['position'], 'element')}.", *one["notes"]])
            for one in lanes
        ]
        yield from _few(lines, "lane")
        yield f"Pipeline of lane {lanes[0]['lane']}:"
        yield from (f"  {line}" for line in facts["lane_pipeline"])
    yield "Pipeline:"
    yield from (f"  {line}" for line in facts["pipeline"])


def _few(lines: list[str], noun: str) -> Iterator[str]:
    yield from lines[:_MOST_LISTED]
    if lines[_MOST_LISTED:]:
        yield f"--json has the other {counted(len(lines) - _MOST_LISTED, noun)}."


def _initializers(facts: Facts) -> Iterator[str]:
    if facts["active_initializer"] is None:
        yield "It has not been initialized."
    elif facts["kind"].startswith("re"):
        yield f"Initializer {facts['active_initializer'] + 1} of {facts['initializers']} is active, in the order made."
    for feed in facts["feeds"]:
        yield f"It was fed {feed}." if feed else "It was fed an array or a secret, which a restore needs fed again."


def _position(facts: Facts) -> str:
    position, elements = facts["position"], facts["elements_batched"]
    if position == 0:
        return "at its start"
    if facts["global_position"] is not None:
        return f"{counted(facts['global_position'], 'element')} dealt out to all the ranks together"
    if position is None:
        return "under way, and only the pipeline itself can tell how far"
    if elements is None:
        return f"{counted(position, 'batch' if facts['kind'] == 'data loader' else 'element')} delivered"
    return f"{counted(position, 'batch')} delivered, with {counted(elements, 'element')}"
