"""`feedline checkpoint`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from feedline._cli.cursors import headway_of
from feedline._cli.output import Console
from feedline._wording import counted
from feedline.formats.errors import CheckpointError, MissingFileError
from feedline.formats.storage.files import is_file, path_text
from feedline.iterators.checkpoints.json_values import decode_value
from feedline.iterators.checkpoints.state import State, read_state, unseal
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.prose import call_text, listing_arguments
from feedline.iterators.saver import latest_checkpoint

SUMMARY = "check a checkpoint, and tell its epoch, position and files in words"

Facts = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint file, or a Saver's folder for its newest one")


def run(arguments: Namespace, output: Console) -> None:
    given = path_text(arguments.path)
    path = given if is_file(given) else latest_checkpoint(given)
    if path is None:
        raise MissingFileError(f"{given} is neither a checkpoint file nor a folder in which a Saver has saved one")
    state = read_state(path)
    try:
        facts = _facts(state)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not laid out as this Feedline lays out checkpoints ({error!r})") from None
    output.document |= {"path": f"{path}"} | facts
    output.lines(_sentences(f"{path}", facts))


def _facts(state: Any) -> Facts:
    fields = unseal(state.get("feedline", "") if isinstance(state, Mapping) else "", state)
    facts: Facts = {"kind": (kind := fields["feedline"]), "version": fields["version"]}
    if kind == "saver":
        return facts | {"step": fields["step"], "members": _members(fields["states"])}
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
    return {
        name: _facts(state) if isinstance(state, Mapping) and "feedline" in state else {"kind": "other"}
        for name, state in states.items()
    }


def _run_facts(fields: State) -> Facts:
    stages, cursor = saved_run(fields)
    headway = headway_of(stages, cursor.stream)
    elastic = any(stage.name == "shard" and "num_shards" not in stage.settings for stage in stages)
    # The ranks that restore an elastic state count their own batches.
    if not elastic and cursor.position is not None:
        headway.position = cursor.position
    listings = [stage.settings for stage in stages if stage.name == "list_files"]
    return {
        "epoch": fields["epoch"],
        **asdict(headway),
        "elastic": elastic,
        "files": [
            {"count": one["files"], "bytes": one["bytes"], "named": [{"name": n, "bytes": b} for n, b in one["first"]]}
            for one in listings
        ],
        "pipeline": [call_text(name, listing_arguments(one) if one in listings else one) for name, one in stages],
    }


def _sentences(name: str, facts: Facts) -> Iterator[str]:
    kind = facts["kind"]
    if kind == "other":
        yield f"{name}: a state that is not Feedline's"
        return
    step = f" at step {facts['step']:,}" if "step" in facts else ""
    yield f"{name}: {'an' if kind.startswith('i') else 'a'} {kind}{step}"
    yield from (f"  {line}" for line in _details(facts))


def _details(facts: Facts) -> Iterator[str]:
    if "current" in facts:
        yield "It has not been fed." if facts["current"] is None else f"It was last fed {facts['current']!r}."
    for name, member in facts.get("members", {}).items():
        yield from _sentences(name, member)
    if "initializers" in facts:
        yield from _initializers(facts)
    if "epoch" not in facts:
        return
    yield f"Epoch {facts['epoch']}, counting from 0: {_position(facts)}."
    if facts["elastic"]:
        yield "It is elastic: it restores any rank of any number of shards, at any batch size."
    for listing in facts["files"]:
        names, more = [file["name"] for file in listing["named"]], listing["count"] - len(listing["named"])
        size = "" if listing["bytes"] is None else f" of {counted(listing['bytes'], 'byte')}"
        yield f"{counted(listing['count'], 'file')}{size}: {', '.join(names + [f'{more:,} not named'] * bool(more))}."
    yield from facts["notes"]
    yield "Pipeline:"
    yield from (f"  {line}" for line in facts["pipeline"])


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
