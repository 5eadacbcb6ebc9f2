"""PNG: its chunks and checksums, and the samples that Pillow's modes cannot hold."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.arguments import require

_SIGNATURE_BYTES = 8
_CHUNK_START, _HEADER = struct.Struct(">I4s"), struct.Struct(">IIBBxxB")
_GREY, _PALETTE = 0, 3
# By colour type.
_CHANNELS = {_GREY: 1, 2: 3, 4: 2, 6: 4}


class Png:
    """Damage in the chunks that hold pixels raises ValueError or struct.error. Metadata is passed over unread."""

    def __init__(self, data: bytes) -> None:
        self._chunks: dict[bytes, list[memoryview]] = {}
        view, position, name = memoryview(data), _SIGNATURE_BYTES, b""
        kept = [view[:position]]
        while name != b"IEND":
            if position + _CHUNK_START.size > len(data):
                raise ValueError("it ends before its last chunk")
            size, name = _CHUNK_START.unpack_from(data, position)
            chunk = view[position : (position := position + size + 12)]
            self._chunks.setdefault(name, []).append(chunk[8 : 8 + size])
            if not name[:1].islower() or name == b"tRNS":
                if name != b"IEND" and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                    raise ValueError(f"its chunk {name.decode('latin-1')!a} fails its checksum")
                kept.append(chunk)
        self.without_metadata = data if sum(map(len, kept)) == len(data) else b"".join(kept)
        self.width, self.height, self.depth, self._colour_type, self._interlaced = _HEADER.unpack(self.chunk(b"IHDR"))
        if self._colour_type == _PALETTE and b"PLTE" not in self._chunks:
            raise ValueError("it lacks its palette")

    def chunk(self, name: bytes) -> bytes:
        """The contents of all the chunks of that name."""
        return b"".join(self._chunks.get(name, ()))

    def suits_pillow(self, deep: bool) -> bool:
        """Whether Pillow's own mode has the right channels and transparency, and with `deep` all the bits."""
        if self.depth == 16:
            return not deep and _CHANNELS[self._colour_type] >= 3 and b"tRNS" not in self._chunks
        return bool(self.depth == 8 or self._colour_type != _GREY)

    def samples(self) -> NDArray[Any]:
        """Height x width x channels of the stored numbers, and alpha if one colour is transparent.

        It is for 16 bits, and for grey of fewer than 8.
        """
        channels = _CHANNELS[self._colour_type]
        if self.depth < 8:
            samples = self._unpacked("P", f"P;{self.depth}")
        elif channels < 3:
            # Each byte passes for a channel.
            mode = "LA" if channels == 1 else "RGBA"
            samples = self._unpacked(mode, mode).view(">u2").astype(np.uint16)
        else:
            # Pillow keeps the upper byte, which is the other one when it is told that the order is the reverse.
            mode = "RGB" if channels == 3 else "RGBA"
            samples = self._unpacked(mode, f"{mode};16B").astype(np.uint16) << 8 | self._unpacked(mode, f"{mode};16L")
        if channels % 2 and len(clear := self.chunk(b"tRNS")) == 2 * channels:
            opaque = (samples != np.frombuffer(clear, ">u2")).any(axis=2)
            return np.dstack([samples, opaque.astype(samples.dtype) * ((1 << self.depth) - 1)])
        return samples

    def _unpacked(self, mode: str, raw_mode: str) -> NDArray[Any]:
        size, stream = (self.width, self.height), self.chunk(b"IDAT")
        image = require("PIL.Image", "image").frombytes(mode, size, stream, "zip", raw_mode, self._interlaced)
        return np.asarray(image).reshape(self.height, self.width, -1)
