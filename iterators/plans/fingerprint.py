"""What ties a checkpoint or a cache to its pipeline: each stage's name and settings, as data of bounded size."""

from __future__ import annotations

import zlib
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Rows
from feedline.formats.storage.files import FileVersion, base_name, file_size, file_sizes, known_sizes
from feedline.iterators.plans.kinds import FileList, Transparent, elastic_stages, rank_among_lanes
from feedline.iterators.plans.nodes import NamedCombiner, Node, Operator, stages, walk
from feedline.iterators.plans.random_keys import Unseeded

# Longer values, and the settings or file names beyond these many characters, are kept as digests.
_LONGEST_VALUE = 80
_LONGEST_STAGE = 320
_LONGEST_NAMES = 120
_OTHERS = "other settings"
_LISTS_KEPT = 64
# The setting of a `shard` that has dealt out lanes: its index and count. A merged state has all lanes, and lacks it.
RANK = "rank"


class SavedStage(NamedTuple):
    name: str
    settings: dict[str, Any]

    def as_lists(self) -> list[Any]:
        return [self.name, *self.settings.items()]

    @staticmethod
    def from_lists(saved: Sequence[Any]) -> SavedStage:
        return SavedStage(saved[0], dict(saved[1:]))


@dataclass(frozen=True)
class Growable:
    """A setting that a restore lets grow. None has no limit."""

    value: int | None

    def __str__(self) -> str:
        return str(self.value)

    def covers(self, saved: Any) -> bool:
        return self.value is None or (isinstance(saved, int) and self.value >= saved)


class Roster(list[tuple[str, int]]):
    """A setting that lists a `NamedCombiner`'s members, each with its number of saved stages. It is never cut short."""

    @staticmethod
    def of(stage: NamedCombiner) -> Roster:
        counts = [sum(not isinstance(one, Transparent) for one in walk(member)) for member in stage.members]
        return Roster(zip(stage.names, counts, strict=True))

    def __str__(self) -> str:
        return str([name for name, _ in self])


class FileSizes:
    """The sizes of a plan's listed files: as they were known at the start, or as each was when first opened."""

    def __init__(self, *plans: Node, measure: Callable[[list[str]], list[int | None]] = known_sizes) -> None:
        lists = dict.fromkeys(stage for plan in plans for stage in walk(plan) if isinstance(stage, FileList))
        paths = list(dict.fromkeys(path for stage in lists for path in stage.paths))
        self.by_path = dict(zip(paths, measure(paths), strict=True))
        self.changes = 0
        self._settled: set[str] = set()
        self._fixed: list[tuple[Sequence[str], Rows]] = []

    def fixed(self, paths: Sequence[str]) -> Rows:
        """The sizes of `paths`, which from now on stay as they are. Those not yet known are looked up."""
        for known, sizes in self._fixed:
            if known is paths or known == paths:
                return sizes
        unknown = [path for path in dict.fromkeys(paths) if self.by_path.get(path) is None]
        for path, size in zip(unknown, file_sizes(unknown), strict=True):
            measured = file_size(path) if size is None else size
            # A lane on another thread may have been quicker.
            if self.by_path.get(path) is None:
                self.by_path[path] = measured
                self.changes += 1
        self._settled.update(paths)
        sizes = np.array([self.by_path[path] for path in paths], np.int64)
        self._fixed = [(paths, sizes), *self._fixed[: _LISTS_KEPT - 1]]
        return sizes

    def note(self, path: str, version: FileVersion) -> None:
        if path in self.by_path and path not in self._settled:
            self._settled.add(path)
            if self.by_path[path] != version.size:
                self.by_path[path] = version.size
                self.changes += 1

    def checksum(self) -> int | None:
        sizes = list(self.by_path.values())
        return None if None in sizes else checksum(repr(sizes))


def saved_stages(plan: Node) -> list[tuple[Node, dict[str, Any]]]:
    """Each stage that has a bearing on the stream, with the settings that not even an elastic resume may change."""
    elastic = elastic_stages(plan)
    relevant = all_settings(plan)
    for stage, settings in relevant[len(relevant) - sum(not isinstance(one, Transparent) for one in elastic) :]:
        assert isinstance(stage, Operator)
        for key in stage.resizable or ():
            del settings[key]
        if stage is (shard := rank_among_lanes(plan)):
            settings[RANK] = [shard.index, shard.num_shards]
    return relevant


def all_settings(plan: Node) -> list[tuple[Node, dict[str, Any]]]:
    return [(stage, dict(stage.settings())) for stage in stages(plan) if not isinstance(stage, Transparent)]


def fingerprint(relevant: list[tuple[Node, dict[str, Any]]], sizes: Mapping[str, int | None]) -> list[SavedStage]:
    """It reads no file: one whose size is not in `sizes` is known by its name alone."""
    return [
        SavedStage(stage.name, listing_settings(stage.paths, list(map(sizes.get, stage.paths))))
        if isinstance(stage, FileList)
        else SavedStage(stage.name, plain_settings(settings))
        for stage, settings in relevant
    ]


def child_digest(plan: Node) -> int:
    """Stands for a dataset that a function made. A digest cannot tell what has grown, so that is left out."""
    parts = [
        (stage.name, list(map(base_name, stage.paths)) if isinstance(stage, FileList) else _fixed(settings))
        for stage, settings in all_settings(plan)
    ]
    return checksum(repr(parts))


def _fixed(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items() if not isinstance(value, Growable)]


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept, others, room = {}, [], _LONGEST_STAGE
    for key, value in settings.items():
        if isinstance(value, Roster):
            kept[key] = value
            continue
        plain = _plain(value)
        room -= len(f"{key}{plain}")
        if room >= 0:
            kept[str(key)] = plain
        else:
            others.append(f"{key}={plain}")
    return kept | {_OTHERS: f"#{digest(repr(others))}"} if others else kept


def _plain(value: Any) -> Any:
    """What every JSON parser keeps exactly stays as it is, and the rest becomes text."""
    value = value.value if isinstance(value, Growable) else None if isinstance(value, Unseeded) else value
    if len(text := str(value)) > _LONGEST_VALUE:
        return f"{text[:_LONGEST_VALUE]}... #{digest(text)}"
    items = value if type(value) is list else [value]
    exact = all(
        item is None or type(item) in (bool, str) or (type(item) is int and abs(item) < 2**53) for item in items
    )
    return value if exact else text


def listing_settings(paths: Sequence[str], sizes: Sequence[int | None]) -> dict[str, Any]:
    """Base names only, so that the data may move. The first few are there for people."""
    names = list(map(base_name, paths))
    shown = max(1, bisect_right(list(accumulate(len(name) + 8 for name in names[:16])), _LONGEST_NAMES))
    settings = {
        "files": len(names),
        "bytes": sum(filter(None, sizes)),
        "first": [[name, size] for name, size in zip(names[:shown], sizes, strict=False)],
        "digest": digest(repr((names, list(sizes)))),
    }
    if None in sizes:
        settings["unsized"] = b64encode(zlib.compress(bytes(size is None for size in sizes))).decode()
    return settings


def sized_in(listing: Mapping[str, Any], paths: Sequence[str]) -> list[str]:
    """Those of `paths` whose size is part of `listing`."""
    unsized = zlib.decompress(b64decode(listing["unsized"])) if "unsized" in listing else b""
    return [path for number, path in enumerate(paths) if number >= len(unsized) or not unsized[number]]


def checksum(text: str) -> int:
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))


def digest(text: str) -> str:
    return f"{checksum(text):08x}"
