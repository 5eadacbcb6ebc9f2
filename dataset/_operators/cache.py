"""`cache`: the first whole pass over the input is kept, and later passes read what was kept.

The input's cursor is kept too, once every `ANCHOR_SPACING` elements. A checkpoint holds the latest of these, so it
restores whether the cache is there or not. Where a cursor would hold users' values, the beginning stands in for it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from feedline._operators.cache_stores import ANCHOR_SPACING, CachedPass, CacheStore, FileStore, Filling, MemoryStore
from feedline._operators.order_checks import warn_if_cache_freezes
from feedline.formats.columns.unbatching import as_columns, as_kept
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.storage.files import FileVersion, is_folder, join_path, path_text
from feedline.iterators.checkpoints.version1 import version1_cache_lines
from feedline.iterators.plans.context import Context, drawing_path, lane_steps
from feedline.iterators.plans.fingerprint import all_settings, fingerprint
from feedline.iterators.plans.kinds import Replaying, SavesValues
from feedline.iterators.plans.nodes import Node, node, random_stages, stages, unseeded_tokens
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.stream import Cursor, Mark, Output, Stream, ended_early


@node
class Cache(Replaying):
    filename: str | None
    version: Any
    memory: dict[Any, CachedPass] = dataclasses.field(default_factory=dict)

    name = "cache"

    def settings(self) -> dict[str, Any]:
        return {} if self.version is None else {"version": self.version}

    def details(self) -> dict[str, Any]:
        return {} if self.filename is None else {"filename": self.filename}

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        # Each feed makes other data.
        if placeholders_of(self.input):
            return Cache(inputs[0], self.filename, self.version)
        return super().with_inputs(inputs)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        for other in context.meters if self.filename and self in context.meters else ():
            if isinstance(other, Cache) and other.filename == self.filename and other.memory is not self.memory:
                raise InvalidArgumentError(f"Two caches of this pipeline use {self.filename}. Give each its own file.")
        pinned = {seed: context.seeds[seed] for seed in unseeded_tokens(self.input) if seed.pinned}
        # An epoch that began with other weights is like no stored pass.
        store = None if context.revising.holds_back(self) else self._store(context, list(pinned.values()))
        if store is not None and (contents := store.load()) is not None:
            for version in contents.files:
                context.note_file(version.identity, version)
            return _Recalling(context, contents, cursor)
        # Every process and epoch must fill it alike, or a checkpoint would not hold once the cache was lost.
        frozen = context._replace(epoch=0, path=lane_steps(context.path), repeats=0, entropy=0, seeds=pinned, guards=())
        return _ReadingThrough(context, frozen.entering(self.input).revised(refill=None), self.input, cursor, store)

    def _store(self, context: Context, seeds: list[int]) -> CacheStore:
        dropping = [(sorted(kind.__name__ for kind in one.exceptions), one.action) for one in context.tolerances]
        # Lanes that read one cache may draw differently before it.
        lanes = lane_steps(drawing_path(context.path)) if random_stages(self.input) else ()
        variant = repr((dropping, seeds, *lanes))
        if self.filename is None:
            return MemoryStore(self.memory, variant)
        rest = ([stage.content_key() for stage in stages(self.input)], self.version, variant)
        return FileStore(self.filename, partial(self._keys, rest))

    def _keys(self, rest: tuple[Any, ...]) -> Iterator[str]:
        newer = filter(None, (stage.newer_content_key() for stage in stages(self.input)))
        yield repr((fingerprint(all_settings(self.input), {}), *rest, *newer))
        yield repr((version1_cache_lines(self.input), *rest))

    def __reduce__(self) -> tuple[Callable[..., Node], tuple[Any, ...]]:
        return (Cache, (self.input, self.filename, self.version))


class CacheCursor(NamedTuple):
    position: int = 0
    anchor: Cursor = None


def _marks(anchor_at: Mark) -> Mark:
    return lambda position: CacheCursor(position, anchor_at(position - position % ANCHOR_SPACING))


def _or_the_beginning(mark: Mark) -> Mark:
    def anchor_at(position: int) -> Cursor:
        try:
            return mark(position)
        except CheckpointError:
            return None

    return anchor_at


class _Recalling(Stream):
    def __init__(self, context: Context, contents: CachedPass, cursor: Cursor) -> None:
        super().__init__(context.scope, CacheCursor(*cursor or ()).position)
        if self.position > contents.length:
            raise ended_early(contents.length, self.position)
        self._blocks, anchors = self._own(contents.blocks_from(self.position)), contents.anchors
        self._mark = _marks(lambda position: anchors[position // ANCHOR_SPACING])

    def _produce(self, limit: int) -> Output | None:
        block = next(self._blocks, None)
        return None if block is None else (block, self._mark)


class _ReadingThrough(Stream):
    """Reads the input, and fills the cache if it does so from the first element to the last."""

    def __init__(
        self, context: Context, frozen: Context, source: Node, cursor: Cursor, store: CacheStore | None
    ) -> None:
        position, anchor = CacheCursor(*cursor or ())
        super().__init__(context.scope, position)
        # Each file as it was when first opened, so that one replaced since makes the cache stale.
        files = self._files = dict[str, FileVersion]()
        watched = frozen.watched_by(lambda _, version: files.setdefault(version.identity, version))
        self._upstream = upstream = self._own_input(watched.open(source, anchor))
        self._trail = Trail(position - position % ANCHOR_SPACING, anchor, ANCHOR_SPACING)
        upstream.replay(position - upstream.position)
        self._length = source.cardinality()
        self._anchored = not any(isinstance(stage, SavesValues) for stage in stages(source))
        self._filling: Filling | None = None if position or context.serial or not store else self._own(store.fill())

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        if chunk is None:
            self._finish()
            return None
        anchor_at = _or_the_beginning(chunk.mark) if self._anchored else lambda _: None
        self._trail.add(chunk.stop, anchor_at)
        block = chunk.block
        if self._filling is not None:
            block = as_kept(as_columns(block))
            passed = range(chunk.start - chunk.start % ANCHOR_SPACING + ANCHOR_SPACING, chunk.stop + 1, ANCHOR_SPACING)
            self._filling.add(block, [anchor_at(position) for position in passed])
            # Under `take` or `zip`, nobody may ask for the end.
            if chunk.stop == self._length:
                self._finish()
        return block, _marks(self._trail.since(chunk.start - chunk.start % ANCHOR_SPACING))

    def _finish(self) -> None:
        filling, self._filling = self._filling, None
        if filling is not None:
            filling.finish(sorted(self._files.copy().values()))


def make_cache(source: Node, filename: Any, version: Any) -> Node:
    if filename is not None and not isinstance(filename, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"filename must be a path, or None for memory, not {filename!r}")
    if not isinstance(version, str | int | float | None):
        raise InvalidArgumentError(f"version must be a string or a number, not {version!r}")
    path = path_text(filename or "")
    if path and is_folder(path):
        raise InvalidArgumentError(f"{path} is a folder. Name a file in it, such as {join_path(path, 'train.cache')}")
    warn_if_cache_freezes(source)
    return Cache(source, path or None, version)
