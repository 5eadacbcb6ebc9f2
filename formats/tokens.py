"""Files of token ids: flat, `.npy`, or Megatron's. A place is `[records before]`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from tokenize import TokenError
from typing import Any, BinaryIO, cast

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Array, ArrayBlock, Block, RaggedBlock, Rows, concatenate
from feedline.formats.columns.ragged import Ragged
from feedline.formats.errors import FETCH_AGAIN, BadRowError, DataLossError, InvalidArgumentError, RemoteFileError
from feedline.formats.megatron import MegatronIndex
from feedline.formats.records.format import OnDamage, Place, RecordFormat, Records, RecordsIterator
from feedline.formats.records.random_access import Catalog, RecordFetcher
from feedline.formats.storage.compression import suffix_compression
from feedline.formats.storage.files import base_name, file_size, file_version, folder_of, is_file, join_path, open_file

_MOST_ROWS = 8192


@dataclass(frozen=True)
class TokenFormat(RecordFormat):
    """Windows of `length` tokens, or Megatron's sequences if that is None."""

    length: int | None = None
    dtype: Any = None
    stride: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            self._check_integer("length", 1)
            object.__setattr__(self, "stride", self.length if self.stride is None else self.stride)
            self._check_integer("stride", 1)
        elif self.stride is not None:
            raise InvalidArgumentError("stride is the step between windows, so it needs a length")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _integer_dtype(self.dtype))

    def settings(self) -> dict[str, Any]:
        dtype = None if self.dtype is None else str(self.dtype)
        return {"format": "tokens", "length": self.length, "stride": self.stride, "dtype": dtype}

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        try:
            with closing(RecordFetcher(Catalog(TokenFraming(self), None), [path])) as fetcher:
                table, (first,) = cast(TokenTable, fetcher.tables[0]), place or [0]
                step = min(max(1, BLOCK_BYTES // max(table.mean_bytes, 1)), _MOST_ROWS)
                for start in range(first, table.count, step):
                    rows = np.arange(start, min(start + step, table.count))
                    yield Records(fetcher.fetch(np.zeros_like(rows), rows), partial(_place_after, start))
        except DataLossError as error:
            on_damage(error)


def _place_after(start: int, row: int) -> Place:
    return [start + int(row) + 1]


def _integer_dtype(given: Any) -> np.dtype[Any]:
    with suppress(TypeError, ValueError):
        dtype: np.dtype[Any] = np.dtype(given)
        if dtype.kind in "iu":
            return dtype
    raise InvalidArgumentError(f"dtype must be an integer type, such as np.uint16, not {given!r}")


class TokenTable:
    """Where one file's records lie. Making one checks the file."""

    def __init__(self, tokens: TokenFormat, path: str) -> None:
        self.version, self._format, self._path = file_version(path), tokens, path
        self._start, self._size = 0, file_size(path)
        self._index: MegatronIndex | None = None
        if suffix_compression(path) or base_name(path).endswith(".idx"):
            raise InvalidArgumentError(f"TokenDataset reads uncompressed .bin and .npy files, and was given {path}")
        self.dtype = self._find_dtype()
        if tokens.dtype is not None and tokens.dtype != self.dtype:
            raise InvalidArgumentError(
                f"{path} holds {self.dtype} tokens, and dtype is {tokens.dtype}. Leave dtype out."
            )
        if tokens.length is not None:
            longest = tokens.length * self.dtype.itemsize
            self._step = cast(int, tokens.stride) * self.dtype.itemsize
            self.count, self.mean_bytes = max(0, (self._size - self._start - longest) // self._step + 1), longest
        elif self._index is not None:
            self.count, longest = self._index.count, self._index.longest
            self.mean_bytes = self._size // max(self.count, 1)
        else:
            raise InvalidArgumentError(f"{path} has no Megatron .idx beside it to mark its sequences. Pass a length.")
        if longest > tokens.max_record_bytes:
            raise DataLossError(f"{path}: {tokens._too_long(longest, 'a record has')}")

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        if self._index is not None and self._format.length is None:
            return self._index.spans(rows, hold)
        return self._start + rows * min(self._step, self._size), np.full(len(rows), self.mean_bytes)

    def _find_dtype(self) -> np.dtype[Any]:
        with open_file(self._path) as file:
            # By content, since flat files are often named .npy too.
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                return self._read_npy_header(file)
        if (index_path := self._index_path()) is not None:
            self._index = MegatronIndex(index_path, self._size)
            return self._index.dtype
        dtype: np.dtype[Any] | None = self._format.dtype
        if dtype is None:
            raise InvalidArgumentError(
                f"{self._path} has no .npy header, and no Megatron .idx beside it, to tell the size of its tokens. "
                "Pass dtype, such as np.uint16."
            )
        if self._size % dtype.itemsize:
            raise BadRowError(
                f"{self._path} has {self._size:,} bytes, which is not a whole number of {dtype} tokens. "
                f"Correct dtype, or {FETCH_AGAIN}"
            )
        return dtype

    def _index_path(self) -> str | None:
        if not (name := base_name(self._path)).endswith(".bin"):
            return None
        path = join_path(folder_of(self._path), name.removesuffix(".bin") + ".idx")
        try:
            return path if is_file(path) else None
        except RemoteFileError:
            # A signed URL opens one object, and a server may refuse to say whether another exists.
            if self._format.dtype is None or self._format.length is None:
                raise
            return None

    def _read_npy_header(self, file: BinaryIO) -> np.dtype[Any]:
        npy = np.lib.format
        try:
            file.seek(0)
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        except (ValueError, SyntaxError, TokenError) as error:
            raise DataLossError(f"{self._path} has a damaged .npy header ({error}); {FETCH_AGAIN}") from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise InvalidArgumentError(
                f"{self._path} holds {dtype} in the shape {shape}, and TokenDataset needs integers on one axis. "
                'For other arrays, use from_tensor_slices(np.load(path, mmap_mode="r")).'
            )
        self._start = file.tell()
        if self._size != (needed := self._start + shape[0] * dtype.itemsize):
            raise DataLossError(
                f"{self._path} has {self._size:,} bytes, and its {shape[0]:,} tokens need {needed:,}; {FETCH_AGAIN}"
            )
        return dtype


@dataclass(frozen=True)
class TokenFraming:
    format: TokenFormat
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    records_before = 0

    def table(self, path: str, folder: str | None) -> TokenTable:
        table = TokenTable(self.format, path)
        self.dtypes[path] = table.dtype
        return table

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        if len(data) != ends[-1]:
            return None
        blocks: list[Block] = []
        offsets, first = np.append(0, ends), 0
        for dtype, run in groupby(map(self.dtypes.__getitem__, paths)):
            last = first + len(list(run))
            edges, first = offsets[first : last + 1], last
            tokens = data[edges[0] : edges[-1]].view(dtype).astype(dtype.newbyteorder("="), copy=False)
            if self.format.length is None:
                blocks.append(RaggedBlock(Ragged._of(tokens, (edges - edges[0]) // dtype.itemsize)))
            else:
                blocks.append(ArrayBlock(tokens.reshape(-1, self.format.length)))
        return concatenate(blocks).located(origins)
