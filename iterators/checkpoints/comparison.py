"""Whether a checkpoint is of this pipeline and this data, and one sentence on the first difference if it is not."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, chain, pairwise, starmap
from typing import Any

from feedline.formats.errors import CheckpointError
from feedline.formats.storage.files import measured_sizes
from feedline.iterators.plans.fingerprint import (
    RANK,
    Growable,
    SavedStage,
    listing_settings,
    plain_settings,
    saved_stages,
    sized_in,
)
from feedline.iterators.plans.kinds import FileList
from feedline.iterators.plans.nodes import NamedCombiner, Node
from feedline.iterators.plans.prose import file_text

_ADVICE = "build the pipeline as it was, on the same data, or start without this checkpoint"
_OF_RANKS = ("num_shards=", "index=", f"{RANK}=")
_SHARD_ADVICE = (
    "this is one rank's own state, so give every rank the result of fl.merge_states; the number of shards can then "
    "change, if nothing but maps, batching and prefetch follows shard"
)


def check_pipeline(plan: Node, saved: Sequence[SavedStage]) -> None:
    relevant, saved = _common_members(saved_stages(plan), list(saved))
    names = [stage.name for stage, _ in relevant]
    if names != [stage.name for stage in saved]:
        raise _other_stages([stage.name for stage in saved], names)
    for number, ((stage, settings), (name, before)) in enumerate(zip(relevant, saved, strict=True)):
        if RANK not in before:
            settings.pop(RANK, None)
        difference = _other_files(stage, before) if isinstance(stage, FileList) else _other_setting(settings, before)
        if difference is not None:
            which = name if names.count(name) == 1 else f"{name} number {names[: number + 1].count(name)}"
            advice = _SHARD_ADVICE if name == "shard" and difference[0].startswith(_OF_RANKS) else _ADVICE
            raise CheckpointError(f"{which} has {difference[0]} in the checkpoint and {difference[1]} here; {advice}.")


def _common_members(current: list[Any], saved: list[SavedStage]) -> tuple[list[Any], list[SavedStage]]:
    """Both lists of stages, without the named members that only one has. Each stage comes after its inputs."""
    for back in range(1, min(len(current), len(saved)) + 1):
        (stage, settings), before = current[-back], saved[-back]
        if isinstance(stage, NamedCombiner) and stage.name == before.name:
            ours, earlier = _by_member(current[:-back], settings["members"])
            theirs, saved_earlier = _by_member(saved[:-back], before.settings["members"])
            parts = [(earlier, saved_earlier), *[(ours[name], theirs[name]) for name in ours if name in theirs]]
            kept, saved_kept = zip(*starmap(_common_members, parts), strict=True)
            same = SavedStage(before.name, before.settings | {"members": settings["members"]})
            later = saved[len(saved) - back + 1 :]
            return [*chain(*kept), *current[-back:]], [*chain(*saved_kept), same, *later]
    return current, saved


def _by_member(stages: list[Any], roster: Sequence[Sequence[Any]]) -> tuple[dict[str, list[Any]], list[Any]]:
    """The stages of each member, and those before them."""
    starts = list(accumulate([count for _, count in roster], initial=len(stages) - sum(count for _, count in roster)))
    return {name: stages[a:b] for (name, _), (a, b) in zip(roster, pairwise(starts), strict=True)}, stages[: starts[0]]


def _other_stages(saved: list[str], current: list[str]) -> CheckpointError:
    changes = SequenceMatcher(None, saved, current, autojunk=False).get_opcodes()
    _, start, stop, new_start, new_stop = next(change for change in changes if change[0] != "equal")
    before, now = (part[0] if part else "no stage" for part in (saved[start:stop], current[new_start:new_stop]))
    where = f"After {saved[start - 1]}" if start else "At its start"
    return CheckpointError(f"{where}, the checkpoint has {before} where this pipeline has {now}; {_ADVICE}.")


def _other_setting(settings: dict[str, Any], saved: dict[str, Any]) -> tuple[str, str] | None:
    current = plain_settings(settings)
    for key in sorted(current | saved, key=lambda key: key not in current or key not in saved):
        before, now = (f"{key}={side[key]}" if key in side else f"no {key}" for side in (saved, current))
        if before != now and not (isinstance(grown := settings.get(key), Growable) and grown.covers(saved.get(key))):
            return before, now
    return None


def _other_files(stage: FileList, saved: dict[str, Any]) -> tuple[str, str] | None:
    sized = sized_in(saved, stage.paths)
    sizes = dict(zip(sized, measured_sizes(sized), strict=True))
    current = listing_settings(stage.paths, list(map(sizes.get, stage.paths)))
    if current["digest"] == saved["digest"]:
        return None
    for before, now in zip(saved["first"], current["first"], strict=False):
        if list(before) != now and saved["files"] == current["files"]:
            return file_text(*before), file_text(*now) if now[1] is not None else f"no {before[0]}"
    was, is_now = (f"{side['files']:,} files of {side['bytes']:,} bytes" for side in (saved, current))
    return was, is_now if is_now != was else "files of other names or sizes"
