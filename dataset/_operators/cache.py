"""`cache`: the first whole pass over the input is kept, and later passes read what was kept.

The input's cursor is kept too, once every `ANCHOR_SPACING` elements. A checkpoint holds the latest of these, so it
restores whether the cache is there or not. Where a cursor would hold users' values, the beginning stands in for it.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from feedline._operators.cache_stores import ANCHOR_SPACING, CacheStore, Contents, FileStore, Filling, MemoryStore
from feedline._operators.order_checks import warn_if_cache_freezes
from feedline.formats.columns.unbatching import as_columns, as_kept
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.storage.files import is_folder, join_path, path_text
from feedline.iterators.plans.context import Context, unseeded_tokens
from feedline.iterators.plans.fingerprint import fingerprint
from feedline.iterators.plans.nodes import Node, Operator, node, stages
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.stream import Cursor, Mark, Output, Stream, ended_early


@node
class Cache(Operator):
    filename: str | None
    version: Any
    memory: dict[Any, Contents] = dataclasses.field(default_factory=dict)

    freezes = True

    @property
    def name(self) -> str:
        return "cache"

    def settings(self) -> dict[str, Any]:
        return {} if self.version is None else {"version": self.version}

    def details(self) -> dict[str, Any]:
        return {} if self.filename is None else {"filename": self.filename}

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        # Each feed makes other data.
        if placeholders_of(self.input):
            return Cache(inputs[0], self.filename, self.version)
        return super().with_inputs(inputs)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        for other in context.shared.meters if self.filename and self in context.shared.meters else ():
            if isinstance(other, Cache) and other.filename == self.filename and other.memory is not self.memory:
                raise InvalidArgumentError(f"Two caches of this pipeline use {self.filename}. Give each its own file.")
        pinned = {seed: context.seeds[seed] for seed in unseeded_tokens(self.input) if seed.pinned}
        store = self._store(context, list(pinned.values()))
        if (contents := store.load()) is not None:
            if context.opened_files is not None:
                context.opened_files.update(contents.files)
            return _Recalling(context, contents, cursor)
        # Every process and epoch must fill it alike, or a checkpoint would not hold once the cache was lost.
        frozen = context._replace(epoch=0, path=(), repeats=0, entropy=0, seeds=pinned, guards=(), opened_files=set())
        return _ReadingThrough(context, frozen.entering(self.input), self.input, cursor, store)

    def _store(self, context: Context, seeds: list[int]) -> CacheStore:
        dropping = [(sorted(kind.__name__ for kind in one.exceptions), one.action) for one in context.tolerances]
        variant = repr((dropping, seeds))
        if self.filename is None:
            return MemoryStore(self.memory, variant)
        contents = [stage.content_key() for stage in stages(self.input)]
        return FileStore(self.filename, repr((fingerprint(self.input, elastic=False), contents, self.version, variant)))

    def __reduce__(self) -> tuple[Callable[..., Node], tuple[Any, ...]]:
        return (Cache, (self.input, self.filename, self.version))


def _marks(anchor_at: Mark) -> Mark:
    return lambda position: (position, anchor_at(position - position % ANCHOR_SPACING))


def _or_the_beginning(mark: Mark) -> Mark:
    def anchor_at(position: int) -> Cursor:
        try:
            return mark(position)
        except CheckpointError:
            return None

    return anchor_at


class _Recalling(Stream):
    def __init__(self, context: Context, contents: Contents, cursor: Cursor) -> None:
        super().__init__(context.scope, 0 if cursor is None else cursor[0])
        if self.position > contents.length:
            raise ended_early(contents.length, self.position)
        self._blocks, anchors = self._own(contents.blocks_from(self.position)), contents.anchors
        self._mark = _marks(lambda position: anchors[position // ANCHOR_SPACING])

    def _produce(self, limit: int) -> Output | None:
        block = next(self._blocks, None)
        return None if block is None else (block, self._mark)


class _ReadingThrough(Stream):
    """Reads the input, and fills the cache if it does so from the first element to the last."""

    def __init__(self, context: Context, frozen: Context, source: Node, cursor: Cursor, store: CacheStore) -> None:
        position, anchor = (0, None) if cursor is None else cursor
        super().__init__(context.scope, position)
        self._upstream = upstream = self._own(frozen.open(source, anchor))
        self._trail = Trail(position - position % ANCHOR_SPACING, anchor, ANCHOR_SPACING)
        upstream.replay(position - upstream.position)
        self._length = source.cardinality()
        self._anchored = not any(stage.saves_values for stage in stages(source))
        self._frozen, self._outer_files = frozen, context.opened_files
        self._filling: Filling | None = None if position or context.shared.serial else self._own(store.fill())

    def _produce(self, limit: int) -> Output | None:
        chunk, files = self._upstream.read(limit), self._frozen.opened_files or set()
        if self._outer_files is not None:
            self._outer_files.update(files.copy())
        if chunk is None:
            self._finish(files)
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
                self._finish(files)
        return block, _marks(self._trail.since(chunk.start - chunk.start % ANCHOR_SPACING))

    def _finish(self, files: set[str]) -> None:
        filling, self._filling = self._filling, None
        if filling is not None:
            filling.finish(files)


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
