"""WebDataset: a tar archive in which neighbouring files that share a base name make one sample."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import (
    BLOCK_BYTES,
    Array,
    Block,
    ListBlock,
    Rows,
    StringBlock,
    StructBlock,
    object_array,
)
from feedline.formats.columns.trees import Branch
from feedline.formats.records.format import OnDamage, Place, RecordsIterator, warn_once
from feedline.formats.records.framing import Table
from feedline.formats.records.index_files import IndexFile
from feedline.formats.records.stream_format import Dropped, Findings, Found, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import FIRST_READ_BYTES, ByteWindow, StreamDamage
from feedline.formats.tar import HEADER_BYTES, TarMember, cut_short, is_header, tar_members

# Of a file's first samples and of its latest, about this many each are remembered, to notice a key that comes back.
_KEYS_REMEMBERED = 1 << 12
_MAX_FIELDS = 1 << 16
# The stages that follow never look inside a sample's bytes, so its blocks need not fit the processor's cache.
_RUN_BYTES = 3 * BLOCK_BYTES
_LARGE_SAMPLE_BYTES = 1 << 14


Sample = dict[str, Any]


class _OpenSample:
    """The sample that the next member may belong to."""

    __slots__ = ("end", "fields", "key", "problem", "size")

    def __init__(self, fields: Sample, end: int = 0) -> None:
        self.fields, self.key, self.end = fields, fields["__key__"], end
        self.size = sum(map(len, fields.values())) - len(self.key)
        self.problem: str | None = None


# Good samples and the offset after each.
_Run = tuple[list[Sample], Sequence[int]]


@dataclass(frozen=True)
class TarFormat(StreamFormat):
    unit: ClassVar[str] = "sample"

    compression_type: str | None = None

    @property
    def record_type(self) -> None:
        return None

    def settings(self) -> dict[str, Any]:
        return {"format": "tar"}

    def _detect_compression(self, path: str, head: bytes) -> str:
        # A plain archive starts with a file's name, which can be anything.
        return "" if is_header(head[:HEADER_BYTES]) else super()._detect_compression(path, head)

    def _block(self, records: Array) -> Block:
        return _sample_block(records.tolist())

    def read(self, path: str, place: Place | None, on_damage: OnDamage) -> RecordsIterator:
        keys = _KeyWatch(path)
        with closing(super().read(path, place, on_damage)) as blocks:
            for records in blocks:
                keys.see(records.block)
                yield records

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        resume_at(window, offset)
        samples: list[Sample] = []
        ends: list[int] = []
        run_bytes = FIRST_READ_BYTES
        try:
            for run in self._runs(window):
                if not isinstance(run, Dropped):
                    samples += run[0]
                    ends += run[1]
                if ends and (isinstance(run, Dropped) or ends[-1] - offset >= run_bytes):
                    yield _found(samples, ends)
                    samples, ends, offset, run_bytes = [], [], ends[-1], min(4 * run_bytes, _RUN_BYTES)
                if isinstance(run, Dropped):
                    yield run
        except StreamDamage:
            yield _found(samples, ends)
            raise
        yield _found(samples, ends)

    def _runs(self, window: ByteWindow) -> Iterator[_Run | Dropped]:
        """A sample goes out only once what follows it has been seen, since a cut may have taken some of its files."""
        sample = None
        for member in tar_members(window):
            key, field = _key_and_field(member.name) if member else ("", "")
            if member and not key:
                continue
            if sample and key != sample.key:
                if not sample.problem:
                    yield [sample.fields], [sample.end]
                sample = None
            if not member:
                continue
            sample = sample or _OpenSample({"__key__": key})
            sample.end = member.end
            if sample.problem:
                continue
            self._add(sample, field, member, window)
            if sample.problem:
                # At once, since passing over the rest of a bomb could take very long.
                yield Dropped(sample.problem)
            else:
                sample = yield from self._usual_runs(window, sample)

    def _usual_runs(self, window: ByteWindow, sample: _OpenSample) -> Generator[_Run, None, _OpenSample | None]:
        """Has the kernel go on after `sample` for as long as it can. Returns the sample that is then open."""
        start = sample.end
        samples, ends = self._usual_samples(window.data[start - window.offset :], sample.key)
        if not samples:
            return sample
        yield [sample.fields], [start]
        while len(samples) > 1:
            yield samples[:-1], (ends[:-1] + start).tolist()
            # The last may go on, so it is read again with what follows.
            start += int(ends[-2])
            window.advance(start - window.offset)
            samples, ends = self._next_samples(window, large=ends[-1] >= len(ends) * _LARGE_SAMPLE_BYTES)
        if not samples:
            return None
        window.advance(start + int(ends[0]) - window.offset)
        return _OpenSample(samples[0], window.offset)

    def _next_samples(self, window: ByteWindow, large: bool) -> tuple[list[Sample], Any]:
        if large and (cached := window.cached(min(4 * window.offset, _RUN_BYTES + BLOCK_BYTES))):
            # This spares large members their copy through the window.
            descriptor, size = cached
            samples, ends = kernels.read_tar_samples(
                descriptor, window.offset, size, self.max_record_bytes, _MAX_FIELDS
            )
            return samples, np.frombuffer(ends, np.int64)
        if 2 * len(window.data) < (size := min(4 * window.offset, BLOCK_BYTES)):
            window.peek(size)
        return self._usual_samples(window.data)

    def _usual_samples(self, data: memoryview, open_key: str = "") -> tuple[list[Sample], Any]:
        key = open_key.encode("utf-8", "surrogateescape")
        samples, ends = kernels.split_tar_samples(data, key, self.max_record_bytes, _MAX_FIELDS)
        return samples, np.frombuffer(ends, np.int64)

    def only_sample(self, data: memoryview) -> Sample | None:
        """The sample whose last member ends `data`, if there is no other."""
        samples, ends = self._usual_samples(data)
        if len(samples) == 1 and ends[0] == len(data):
            return samples[0]
        archive = memoryview(bytes(data) + bytes(2 * HEADER_BYTES))
        try:
            (run,) = self._runs(ByteWindow.over(archive))
        except (StreamDamage, ValueError):
            return None
        return None if isinstance(run, Dropped) or list(run[1]) != [len(data)] else run[0][0]

    def _add(self, sample: _OpenSample, field: str, member: TarMember, window: ByteWindow) -> None:
        sample.size += member.size
        if sample.size > self.max_record_bytes:
            sample.problem = f"with {member.name!r} {self._too_long(sample.size)}"
        elif field in sample.fields:
            sample.problem = f"{member.name!r} repeats its field {field!r}; give each sample a base name of its own"
        elif member.sparse:
            sample.problem = f"{member.name!r} is stored as a sparse file; write the archive without --sparse"
        elif len(sample.fields) > _MAX_FIELDS:
            sample.problem = f"{sample.key!r} has more than {_MAX_FIELDS:,} files; a name's key ends at its first dot"
        else:
            data = sample.fields[field] = bytes(window.need(member.size))
            if len(data) < member.size:
                raise cut_short(window.offset + len(data))


def _key_and_field(name: str) -> tuple[str, str]:
    """The key is empty for a file that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    if not (stem and dot) or (name.startswith("__") and name.partition("/")[0].endswith("__")):
        return "", ""
    return folder + slash + stem, field.lower()


def _found(samples: list[Sample], ends: list[int]) -> Found:
    return Found(object_array(samples), np.array(ends, np.int64))


def _sample_block(samples: list[Any]) -> Block:
    """A column for each field, if all the samples have the same ones."""
    fields, *others = set(map(tuple, samples))
    if others:
        return ListBlock(samples)
    columns = [np.fromiter(map(itemgetter(field), samples), object, len(samples)) for field in fields]
    return StructBlock(Branch(dict, fields), list(map(StringBlock, columns)))


class _KeyWatch:
    """Warns of a key that comes back with other fields: its files are not neighbours, and its sample is in pieces."""

    def __init__(self, path: str) -> None:
        self._path, self._warned = path, False
        self._first: dict[str, tuple[str, ...]] = {}
        self._latest: dict[str, tuple[str, ...]] = {}

    def see(self, block: Block) -> None:
        if self._warned:
            return
        if isinstance(block, StructBlock):
            new = dict.fromkeys(block.children[0].elements(), block.branch.keys)
        else:
            new = {sample["__key__"]: tuple(sample) for sample in block.elements()}
        if len(new) < len(block) or not all(map(new.keys().isdisjoint, (self._first.keys(), self._latest.keys()))):
            self._compare(block.elements())
        if len(self._latest) > _KEYS_REMEMBERED:
            self._first, self._latest = self._first or self._latest, {}
        self._latest |= new

    def _compare(self, samples: list[Sample]) -> None:
        for sample in samples:
            key, fields = sample["__key__"], tuple(sample)
            before = self._latest.get(key) or self._first.get(key)
            if before and set(before[1:]).isdisjoint(fields):
                self._warned = True
                warn_once(
                    f"In {self._path}, the files of the sample {key!r} are not next to each other, so it comes in "
                    f"pieces: one with {before[1:]} and one with {fields[1:]}. Pack the archive with tar --sort=name."
                )
                return
            self._latest[key] = fields


@dataclass(frozen=True)
class TarFraming:
    """Random access. Members that are part of no sample belong to the span of the sample that follows them."""

    format: TarFormat
    records_before = 0

    def table(self, path: str, folder: str | None) -> Table:
        return IndexFile(path, self.format.settings(), folder, self._find_offsets)

    def _find_offsets(self, path: str) -> Rows:
        keys = _KeyWatch(path)
        return np.concatenate(
            [[0], *self.format.record_ends(path, lambda samples: keys.see(self.format._block(samples)))]
        )

    def cut(self, data: Array, ends: Rows, paths: Sequence[str], origins: Rows, offsets: Rows) -> Block | None:
        samples = [self.format.only_sample(data.data[start:stop]) for start, stop in pairwise([0, *ends.tolist()])]
        return None if None in samples else _sample_block(samples).located(origins)
