"""WebDataset: a tar archive in which neighbouring files that share a base name make one sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from feedline.formats.columns.blocks import BLOCK_BYTES, Array, Block, ListBlock, object_array
from feedline.formats.records.stream_format import Dropped, Findings, Found, StreamFormat, resume_at
from feedline.formats.storage.byte_streams import FIRST_READ_BYTES, ByteWindow, StreamDamage
from feedline.formats.storage.compression import detect_compression
from feedline.formats.tar import HEADER_BYTES, TarMember, cut_short, is_header, tar_members

_MAX_FIELDS = 1 << 16


class _TarSample:
    __slots__ = ("end", "fields", "key", "problem", "size")

    def __init__(self, key: str) -> None:
        self.key = key
        self.fields: dict[str, str | bytes] = {"__key__": key}
        self.size = self.end = 0
        self.problem: str | None = None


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
        return "" if is_header(head[:HEADER_BYTES]) else detect_compression(head)

    def _block(self, records: Array) -> Block:
        return ListBlock(records.tolist())

    def _scan(self, window: ByteWindow, offset: int) -> Findings:
        resume_at(window, offset)
        held: list[_TarSample] = []
        run_bytes = FIRST_READ_BYTES
        try:
            for sample in self._samples(window):
                if not sample.problem:
                    held.append(sample)
                if sample.problem or sample.end - offset >= run_bytes:
                    yield _found(held)
                    held, offset, run_bytes = [], sample.end, min(4 * run_bytes, BLOCK_BYTES)
                if sample.problem:
                    yield Dropped(sample.problem)
        except StreamDamage:
            yield _found(held)
            raise
        yield _found(held)

    def _samples(self, window: ByteWindow) -> Iterator[_TarSample]:
        """A sample goes out only once what follows it has been seen, since a cut may have taken some of its files."""
        sample = None
        for member in tar_members(window):
            key, field = _key_and_field(member.name) if member else ("", "")
            if member and not key:
                continue
            if sample and key != sample.key:
                if not sample.problem:
                    yield sample
                sample = None
            if member:
                sample = sample or _TarSample(key)
                sample.end = member.end
                if not sample.problem:
                    self._add(sample, field, member, window)
                    if sample.problem:
                        # At once, since passing over the rest of a bomb could take very long.
                        yield sample

    def _add(self, sample: _TarSample, field: str, member: TarMember, window: ByteWindow) -> None:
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


def _found(samples: list[_TarSample]) -> Found:
    ends = np.array([sample.end for sample in samples], np.int64)
    return Found(object_array([sample.fields for sample in samples]), ends)
