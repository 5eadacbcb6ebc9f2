"""The file of a disk cache.

    magic, version (u32) | block ... | summary (JSON) | summary's size (u64) and CRC32C (u32)

The summary lists each block's size and CRC32C. A block is a pickle of tuples, lists, NumPy arrays and users' own
objects, and does not name our classes of block. Numbers are little-endian.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
import struct
import weakref
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

from feedline.formats import kernels
from feedline.formats.columns.blocks import (
    BLOCK_BYTES,
    ArrayBlock,
    Block,
    ListBlock,
    RaggedBlock,
    StringBlock,
    StructBlock,
    object_array,
)
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import Branch
from feedline.formats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from feedline.formats.pickling import dumps, loads
from feedline.formats.storage.files import atomic_write, is_remote, make_folder, open_file
from feedline.formats.storage.writing import close_own, spool_for

VERSION = 1
_MAGIC = b"Feedline cache\n\0"
_HEADER = struct.Struct("<16sI")
_TRAILER = struct.Struct("<QI")


class BlockFileWriter:
    """Writes to a file without a name, so that a killed process leaves nothing, and copies it into place when whole."""

    def __init__(self, path: str) -> None:
        self._path = path
        folder = None if is_remote(path) else os.path.dirname(path) or "."
        if folder is not None:
            make_folder(folder)
        self._spool = spool_for(path, folder)
        self.close = weakref.finalize(self, _discard, self._spool, os.getpid())
        self._spool.write(_HEADER.pack(_MAGIC, VERSION))
        self._frames: list[tuple[int, int]] = []

    def write(self, block: Block) -> None:
        try:
            data = dumps(_plain(block), views_by_path=False)
        except Exception as error:
            raise InvalidArgumentError(
                f"An element cannot be pickled into the cache {self._path} ({error}). Cache in memory, or earlier."
            ) from error
        self._frames.append((len(data), kernels.crc32c(data)))
        self._spool.write(data)

    def publish(self, summary: dict[str, Any]) -> None:
        text = json.dumps(summary | {"frames": self._frames}).encode()
        self._spool.write(text + _TRAILER.pack(len(text), kernels.crc32c(text)))
        self._spool.seek(0)
        with atomic_write(self._path) as file:
            shutil.copyfileobj(self._spool, file, BLOCK_BYTES)


def _discard(spool: BinaryIO, process: int) -> None:
    # Closing tries again to write what a full disk refused.
    with suppress(OSError):
        close_own(spool, process)


class BlockFileReader:
    """Keeps the file open from the summary on, since another process may put a new one in its place."""

    def __init__(self, path: str, file: BinaryIO, summary: dict[str, Any]) -> None:
        self._path, self._file, self.summary = path, file, summary
        self.close = weakref.finalize(self, close_own, file, os.getpid())

    @staticmethod
    def open(path: str) -> BlockFileReader | None:
        """None if there is no whole cache. A file of another kind is an error, so that it is not overwritten."""
        try:
            file = open_file(path)
        except FileNotFoundError:
            return None
        with ExitStack() as unless_kept:
            if (summary := _read_summary(path, unless_kept.enter_context(file))) is None:
                return None
            unless_kept.pop_all()
        return BlockFileReader(path, file, summary)

    def blocks(self, first: int) -> Generator[Block, None, None]:
        frames = self.summary["frames"]
        try:
            self._file.seek(_HEADER.size + sum(size for size, _ in frames[:first]))
            for number, (size, checksum) in enumerate(frames[first:], first):
                data = self._file.read(size)
                if len(data) != size or kernels.crc32c(data) != checksum:
                    raise DataLossError(
                        f"The cache {self._path} is damaged in block {number}. Delete it to rebuild it."
                    )
                yield _block(loads(data))
        finally:
            self.close()


def _read_summary(path: str, file: BinaryIO) -> dict[str, Any] | None:
    header = file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise InvalidArgumentError(f"{path} exists and is not a Feedline cache. Give the cache another filename.")
    if len(header) == _HEADER.size and (version := _HEADER.unpack(header)[1]) > VERSION:
        raise FailedPreconditionError(
            f"The cache {path} has the newer format {version}. Upgrade Feedline or delete it."
        )
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    if end >= _HEADER.size:
        file.seek(end)
        size, checksum = _TRAILER.unpack(file.read(_TRAILER.size))
        if 0 < size <= end:
            file.seek(end - size)
            if kernels.crc32c(text := file.read(size)) == checksum:
                summary: dict[str, Any] = json.loads(text)
                return summary
    if header:
        logging.getLogger("feedline").warning("The cache %s is cut short or damaged, and will be rebuilt", path)
    return None


def _plain(block: Block) -> tuple[Any, ...]:
    if isinstance(block, StructBlock):
        return ("tree", block.branch.kind, block.branch.keys, [_plain(child) for child in block.children])
    if isinstance(block, ArrayBlock):
        return ("array", block.array)
    if isinstance(block, StringBlock):
        return ("strings", block.elements())
    if isinstance(block, RaggedBlock) and not isinstance(block.ragged.values, Ragged):
        return ("ragged", block.ragged.values, block.ragged.offsets)
    return ("list", block.elements())


def _block(plain: tuple[Any, ...]) -> Block:
    tag, *parts = plain
    if tag == "tree":
        return StructBlock(Branch(parts[0], parts[1]), [_block(child) for child in parts[2]])
    if tag == "array":
        return ArrayBlock(parts[0])
    if tag == "strings":
        return StringBlock(object_array(parts[0]))
    return RaggedBlock(Ragged(*parts)) if tag == "ragged" else ListBlock(parts[0])
