"""Where a cache's blocks are kept: in the dataset itself, or in a file."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from feedline.formats.columns.blocks import BLOCK_BYTES, Block, concatenate
from feedline.formats.columns.unbatching import as_columns, as_kept
from feedline.formats.storage.cache_file import BlockFileReader, BlockFileWriter
from feedline.formats.storage.files import FileVersion, are_current
from feedline.iterators.runtime.pacing import MAX_ROWS
from feedline.iterators.runtime.stream import Cursor

ANCHOR_SPACING = 1024

Blocks = Generator[Block, None, None]


class CachedPass(NamedTuple):
    """A whole pass. `anchors[i]` is the input's cursor after `i * ANCHOR_SPACING` elements."""

    lengths: list[int]
    anchors: list[Cursor]
    files: list[FileVersion]
    # Yields the blocks from the one with this number on.
    read: Callable[[int], Blocks]

    @property
    def length(self) -> int:
        return sum(self.lengths)

    def blocks_from(self, position: int) -> Blocks:
        starts = list(accumulate(self.lengths, initial=0))
        number = bisect_right(starts, position) - 1
        skipped = position - starts[number]
        for block in self.read(number):
            yield block.slice(skipped, len(block)) if skipped else block
            skipped = 0


class Filling:
    """Collects a pass in blocks of a good size. Nothing of it can be seen until `finish`."""

    def __init__(self) -> None:
        self._anchors: list[Cursor] = [None]
        self._lengths: list[int] = []
        self._pending: list[Block] = []
        self._rows = self._bytes = 0

    def add(self, block: Block, anchors: list[Cursor]) -> None:
        self._anchors += anchors
        if self._pending and block.layout() != self._pending[0].layout() and self._rows >= MAX_ROWS // 8:
            self._flush()
        self._pending.append(block)
        self._rows += len(block)
        self._bytes += block.nbytes()
        if self._bytes >= BLOCK_BYTES or self._rows >= MAX_ROWS:
            self._flush()

    def finish(self, files: list[FileVersion]) -> None:
        self._flush()
        self._publish(files)

    def close(self) -> None:
        self._pending = []

    def _flush(self) -> None:
        if self._pending:
            self._keep(as_kept(as_columns(concatenate(self._pending))))
            self._lengths.append(self._rows)
        self._pending, self._rows, self._bytes = [], 0, 0

    def _keep(self, block: Block) -> None:
        raise NotImplementedError

    def _publish(self, files: list[FileVersion]) -> None:
        raise NotImplementedError


class CacheStore(Protocol):
    def load(self) -> CachedPass | None: ...

    def fill(self) -> Filling: ...


class MemoryStore(NamedTuple):
    memory: dict[Any, CachedPass]
    key: str

    def load(self) -> CachedPass | None:
        return self.memory.get(self.key)

    def fill(self) -> Filling:
        return _MemoryFilling(self)


class _MemoryFilling(Filling):
    def __init__(self, store: MemoryStore) -> None:
        super().__init__()
        self._store = store
        self._blocks: list[Block] = []

    def _keep(self, block: Block) -> None:
        self._blocks.append(block)

    def _publish(self, files: list[FileVersion]) -> None:
        blocks = self._blocks
        contents = CachedPass(self._lengths, self._anchors, files, lambda first: (block for block in blocks[first:]))
        self._store.memory[self._store.key] = contents


class FileStore(NamedTuple):
    """The file is used only if it was made by the same pipeline, from files that have not changed since."""

    path: str
    # What stands for the pipeline: the key to write, and then those that older versions wrote.
    keys: Callable[[], Iterator[str]]

    def identities(self) -> Iterator[str]:
        return (sha256(key.encode("utf-8", "surrogatepass")).hexdigest() for key in self.keys())

    def load(self) -> CachedPass | None:
        reader = BlockFileReader.open(self.path)
        if reader is None:
            return None
        summary = reader.summary
        files = [FileVersion(*entry) for entry in summary["files"]]
        if summary["pipeline"] not in self.identities() or not are_current(files):
            reader.close()
            return None
        return CachedPass(summary["lengths"], summary["anchors"], files, reader.blocks)

    def fill(self) -> Filling:
        return _FileFilling(self)


class _FileFilling(Filling):
    def __init__(self, store: FileStore) -> None:
        super().__init__()
        self._identity, self._writer = next(store.identities()), BlockFileWriter(store.path)

    def close(self) -> None:
        super().close()
        self._writer.close()

    def _keep(self, block: Block) -> None:
        self._writer.write(block)

    def _publish(self, files: list[FileVersion]) -> None:
        self._writer.publish(
            {"pipeline": self._identity, "files": files, "lengths": self._lengths, "anchors": self._anchors}
        )
