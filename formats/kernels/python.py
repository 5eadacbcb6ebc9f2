"""A plain Python version of each C kernel: its reference in tests, and its stand-in where no compiler was found.

The signatures and docstrings are the contract of both. Arrays are C-contiguous; an index or size that does not fit
raises ValueError.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.kernels.codes import (
    ANY_COUNT,
    Buffer,
    Bytes,
    ColumnSpec,
    Int64s,
    Kind,
    Matrix,
    RawColumn,
    Stop,
    mask_crc,
)
from feedline.formats.kernels.example_reader import MismatchError, column_values, read_example
from feedline.formats.kernels.images import render_image as render_image
from feedline.formats.kernels.images import render_image_portable as render_image_portable
from feedline.formats.kernels.number_reader import plain_number
from feedline.formats.kernels.protobuf import MalformedError, varint
from feedline.formats.kernels.tar_reader import usual_members


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data: Buffer, /) -> int:
    """The Castagnoli CRC, unmasked."""
    crc = 0xFFFFFFFF
    for byte in bytes(data):
        crc = crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 0xFF]
    return crc ^ 0xFFFFFFFF


# In C, `crc32c` as a processor without the instruction computes it, so that tests reach that code everywhere.
crc32c_portable = crc32c


def _stored_checksum(data: bytes) -> bytes:
    return struct.pack("<I", mask_crc(crc32c(data)))


def _int64_bytes(numbers: Iterable[int]) -> bytearray:
    return bytearray(np.fromiter(numbers, np.int64).tobytes())


def split_tfrecords(data: Buffer, max_bytes: int, /) -> tuple[bytearray, int]:
    """The int64 offset where the frame of each good record at the front of `data` ends, and a `Stop`."""
    ends, start, stop = [], 0, Stop.INCOMPLETE
    while len(header := bytes(data[start : start + 12])) == 12:
        length = int.from_bytes(header[:8], "little")
        end = start + length + 16
        if _stored_checksum(header[:8]) != header[8:]:
            stop = Stop.BAD_LENGTH
        elif length > max_bytes:
            stop = Stop.TOO_LONG
        elif end <= len(data):
            payload = bytes(data[start + 12 : end - 4])
            if _stored_checksum(payload) == data[end - 4 : end]:
                ends.append(start := end)
                continue
            stop = Stop.BAD_PAYLOAD
        break
    return _int64_bytes(ends), stop


def frame_tfrecord(payload: Buffer, /) -> bytes:
    """`payload` with its length and both checksums."""
    payload = bytes(payload)
    length = struct.pack("<Q", len(payload))
    return length + _stored_checksum(length) + payload + _stored_checksum(payload)


def split_prefixed(data: Buffer, max_bytes: int, /) -> tuple[list[bytes], int]:
    """The records at the front of `data`, each after a 32-bit length, and the bytes that they take up.

    It stops at one that is incomplete or longer than `max_bytes`.
    """
    records, start = [], 0
    while start + 4 <= len(data):
        length = int.from_bytes(data[start : start + 4], "little")
        if length > min(max_bytes, len(data) - start - 4):
            break
        records.append(bytes(data[start + 4 : start + 4 + length]))
        start += 4 + length
    return records, start


def split_lines(data: Buffer, max_bytes: int, final: bool, decode: bool, /) -> tuple[list[Any], bytearray, list[int]]:
    """The lines that end in LF or CRLF, the int64 offset after each, and the rows of those that were rejected.

    With `final`, the last line needs no end. With `decode`, lines are `str`. A line that is longer than `max_bytes`,
    or cannot be decoded as UTF-8, is rejected and stays `bytes`.
    """
    *ended, last = bytes(data).split(b"\n")
    lines: list[Any] = [line.removesuffix(b"\r") for line in ended]
    ends = list(accumulate(len(line) + 1 for line in ended))
    if final and last:
        lines.append(last)
        ends.append(len(data))
    rejected = []
    for row, line in enumerate(lines):
        if len(line) > max_bytes:
            rejected.append(row)
        elif decode:
            try:
                lines[row] = line.decode()
            except UnicodeDecodeError:
                rejected.append(row)
    return lines, _int64_bytes(ends), rejected


def find_sound_lines(data: Buffer, max_bytes: int, is_text: bool, /) -> tuple[bytearray, bytearray]:
    """The int64 ends and sizes of the lines that `split_lines` gives before the first that it rejects."""
    lines, ends, rejected = split_lines(data, max_bytes, False, is_text)
    sound = lines[: min(rejected, default=len(lines))]
    return ends[: 8 * len(sound)], _int64_bytes([len(line.encode() if is_text else line) for line in sound])


def split_json_lines(
    data: Buffer, max_bytes: int, final: bool, max_depth: int, /
) -> tuple[list[Any], bytearray, list[int]]:
    """As `split_lines` with `decode`, but the usual lines of JSON stay `bytes`, though they were found to be UTF-8.

    Those start with "{", and their brackets outside strings nest at most `max_depth` deep.
    """
    lines, ends, rejected = split_lines(data, max_bytes, final, True)
    for row, line in enumerate(lines):
        if isinstance(line, str) and line.startswith("{"):
            brackets = re.sub(r'"(?:[^"\\]|\\.)*+"?|[^][{}]', "", line, flags=re.DOTALL)
            if max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets)) <= max_depth:
                lines[row] = line.encode()
    return lines, ends, rejected


def split_tar_samples(
    data: Buffer, open_key: bytes, max_bytes: int, max_fields: int, /
) -> tuple[list[dict[str, Any]], bytearray]:
    """The WebDataset samples at the front of `data`, and the int64 offset after each. The last may go on.

    It stops at the first member that is incomplete or in any way unusual, or that would break a limit. If the first
    member has `open_key`, it belongs to the caller's sample, and nothing is read.
    """
    samples: list[dict[str, Any]] = []
    ends: list[int] = []
    last_key, size = open_key, 0
    for name, content, end in usual_members(memoryview(data)):
        folder, slash, base = name.rpartition(b"/")
        stem, dot, suffix = base.partition(b".")
        key, field = folder + slash + stem, suffix.lower().decode("latin-1")
        goes_on = key == last_key
        if not (stem and dot and field.isascii()) or name.startswith(b"__") or (goes_on and not samples):
            break
        sample: dict[str, Any] = samples[-1] if goes_on else {"__key__": key.decode("utf-8", "surrogateescape")}
        last_key, size = key, size * goes_on + len(content)
        if size > max_bytes or len(sample) > max_fields or field in sample:
            break
        sample[field] = content
        samples[len(samples) - goes_on :], ends[len(ends) - goes_on :] = [sample], [end]
    return samples, _int64_bytes(ends)


def read_tar_samples(
    descriptor: int, offset: int, size: int, max_bytes: int, max_fields: int, /
) -> tuple[list[dict[str, Any]], bytearray]:
    """`split_tar_samples` of `size` bytes of a file. In C, a large member is read straight into its `bytes`.

    The file must have so many. If a read fails or falls short, there may be no samples.
    """
    if not (0 <= offset < 1 << 62 and 0 <= size <= 1 << 30):
        raise ValueError("the offset or the size is out of range")
    return split_tar_samples(os.pread(descriptor, size, offset), b"", max_bytes, max_fields)


def parse_number_rows(data: Buffer, delimiter: bytes, kinds: bytes, rows: int, /) -> tuple[bytearray, bytearray] | None:
    """The values of `rows` lines, column after column in eight bytes each, and a byte for each: 1 if it is empty.

    `kinds` has "i" for an int64 field, "f" for a float64 one, and anything else for one that is not wanted. The result
    is None if `data` holds a quote, another count of lines or fields, or a number that is in any way unusual.
    """
    text = bytes(data).replace(b"\r\n", b"\n")
    lines = [line.split(delimiter) for line in text.removesuffix(b"\n").split(b"\n")] if text else []
    wanted = [position for position, kind in enumerate(kinds) if kind in b"if"]
    regular = len(lines) == rows and all(len(line) == len(kinds) for line in lines) and not re.search(rb'["\r]', text)
    if not (wanted and regular and delimiter in b",;|\t :"):
        return None
    cells = [(line[position], kinds[position]) for position in wanted for line in lines]
    values = [plain_number(cell, kind) if cell else bytes(8) for cell, kind in cells]
    if None in values:
        return None
    return bytearray().join(filter(None, values)), bytearray(not cell for cell, _ in cells)


def parse_examples(
    records: list[Any], specs: tuple[ColumnSpec, ...], ints: Matrix, floats: Matrix, /
) -> tuple[int, list[RawColumn]]:
    """Parses up to the first bad record, and returns how many came before it.

    Features of one number go to the rows of `ints` (int64) and `floats` (float32), in the order of `specs`; both have
    a column for each record, and at least one. The other features are returned, in the order of `specs`.
    """
    if len({spec.name for spec in specs}) < len(specs):
        raise ValueError("two specs have one name")
    for kind, matrix in (Kind.INT64, ints), (Kind.FLOAT, floats):
        scalars = sum(spec.kind == kind and spec.size == 1 for spec in specs)
        if matrix.ndim != 2 or len(matrix) < scalars or matrix.shape[1] < max(len(records), 1):
            raise ValueError("a scalar matrix is too small")
    rows = []
    for record in records:
        if not isinstance(record, bytes):
            break
        try:
            features = read_example(record)
            rows.append([column_values(features, spec) for spec in specs])
        except (MalformedError, MismatchError):
            break
    scalar_rows = {Kind.INT64: iter(ints), Kind.FLOAT: iter(floats)}
    columns: list[RawColumn] = []
    for index, spec in enumerate(specs):
        values = _packed_values(spec.kind, [value for row in rows for value in row[index]])
        if spec.size == 1 and spec.kind in scalar_rows:
            target = next(scalar_rows[spec.kind])
            target[: len(rows)] = np.frombuffer(values, target.dtype)
        else:
            offsets = accumulate((len(row[index]) for row in rows), initial=0)
            columns.append((values, _int64_bytes(offsets) if spec.size == ANY_COUNT else None))
    return len(rows), columns


def _packed_values(kind: Kind, values: list[Any]) -> Any:
    if kind == Kind.FLOAT:
        return bytearray(np.frombuffer(b"".join(values), "<f4").astype(np.float32).tobytes())
    return _int64_bytes(values) if kind == Kind.INT64 else values


def parse_example_spans(
    data: Bytes, starts: Int64s, sizes: Int64s, specs: tuple[ColumnSpec, ...], ints: Matrix, floats: Matrix, /
) -> tuple[int, list[RawColumn]]:
    """`parse_examples` of the records that `cut_spans` would give."""
    return parse_examples(cut_spans(data, starts, sizes), specs, ints, floats)


def encode_varints(values: Int64s, /) -> bytes:
    """`values` as a packed protobuf run."""
    return b"".join(map(varint, values.tolist()))


def _spans(length: int, starts: Int64s, sizes: Int64s) -> list[slice]:
    spans = [slice(start, start + size) for start, size in zip(starts.tolist(), sizes.tolist(), strict=True)]
    if not all(0 <= span.start <= span.stop <= length for span in spans):
        raise ValueError("the spans do not fit their buffers")
    return spans


def cut_spans(data: Bytes, starts: Int64s, sizes: Int64s, /) -> list[bytes]:
    """Each `data[starts[i] : starts[i] + sizes[i]]`."""
    return [bytes(data[span]) for span in _spans(len(data), starts, sizes)]


def decode_spans(data: Bytes, starts: Int64s, sizes: Int64s, /) -> list[str]:
    """As `cut_spans`, decoded from UTF-8."""
    return [span.decode() for span in cut_spans(data, starts, sizes)]


def copy_spans(data: Bytes, starts: Int64s, sizes: Int64s, out: NDArray[np.uint8], places: Int64s, /) -> None:
    """Copies span i of `data` to `out[places[i]:]`."""
    for source, target in zip(_spans(len(data), starts, sizes), _spans(len(out), places, sizes), strict=True):
        out[target] = data[source]


def read_spans(descriptor: int, offsets: Int64s, sizes: Int64s, out: NDArray[np.uint8], /) -> int:
    """Reads spans of a file end to end into `out`, until the file ends. Returns the bytes read."""
    filled = 0
    for offset, size in list(zip(offsets.tolist(), sizes.tolist(), strict=True)):
        if not (0 <= size <= len(out) - filled and 0 <= offset < (1 << 63) - size):
            raise ValueError("the spans do not fit their buffers")
        while size:
            if not (piece := os.pread(descriptor, size, offset)):
                return filled
            out[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled, offset, size = filled + len(piece), offset + len(piece), size - len(piece)
    return filled


def _item_rows(array: NDArray[Any], item_bytes: int) -> NDArray[np.uint8]:
    if item_bytes < 1:
        raise ValueError("the rows do not fit their buffers")
    flat = array.reshape(-1).view(np.uint8)
    return flat[: len(flat) - len(flat) % item_bytes].reshape(-1, item_bytes)


def _copy_items(target: NDArray[np.uint8], to: int, source: NDArray[np.uint8], start: int, count: int) -> None:
    if min(to, start, count) < 0 or to + count > len(target) or start + count > len(source):
        raise ValueError("the rows do not fit their buffers")
    target[to : to + count] = source[start : start + count]


def gather_rows(values: NDArray[Any], item_bytes: int, starts: Int64s, offsets: Int64s, out: NDArray[Any], /) -> None:
    """Fills each `out[offsets[i]:offsets[i + 1]]` from `values[starts[i]:]`, counting in items of `item_bytes`."""
    source, target = _item_rows(values, item_bytes), _item_rows(out, item_bytes)
    if len(offsets) != len(starts) + 1:
        raise ValueError("the rows do not fit their buffers")
    for start, (to, stop) in zip(starts.tolist(), pairwise(offsets.tolist()), strict=True):
        _copy_items(target, to, source, start, stop - to)


def pad_rows(values: NDArray[Any], item_bytes: int, offsets: Int64s, out: NDArray[Any], /) -> None:
    """Copies each `values[offsets[i]:offsets[i + 1]]` to the front of row i of `out`, and leaves the rest alone."""
    source, target = _item_rows(values, item_bytes), _item_rows(out, item_bytes)
    if not len(offsets):
        raise ValueError("the rows do not fit their buffers")
    width = len(target) // max(len(offsets) - 1, 1)
    for row, (start, stop) in enumerate(pairwise(offsets.tolist())):
        _copy_items(target[row * width : (row + 1) * width], 0, source, start, stop - start)


def _paired_rows(pairs: list[tuple[NDArray[Any], NDArray[Any]]], numbers: Int64s) -> list[tuple[Any, Any]]:
    paired = []
    for cells, rows in pairs if len(numbers) else []:
        size, rest = divmod(rows.nbytes, len(numbers))
        if rest or (size and not 0 <= numbers.min() <= numbers.max() < cells.nbytes // size):
            raise ValueError("the rows do not fit their buffers")
        paired += [(_item_rows(cells, size), _item_rows(rows, size))] if size else []
    return paired


def put_rows(pairs: list[tuple[NDArray[Any], NDArray[Any]]], numbers: Int64s, /) -> None:
    """`cells[numbers] = rows` for each pair `(cells, rows)`. Rows are moved as bytes, so none may hold objects."""
    for cells, rows in _paired_rows(pairs, numbers):
        cells[numbers] = rows


def take_rows(pairs: list[tuple[NDArray[Any], NDArray[Any]]], numbers: Int64s, /) -> None:
    """`rows[:] = cells[numbers]` for each pair, as in `put_rows`."""
    for cells, rows in _paired_rows(pairs, numbers):
        rows[:] = cells[numbers]


def join_integers(rows: list[Any], /) -> bytearray | None:
    """The items of `rows` end to end, as int64. None unless each row is a `list` of `int` that fit."""
    if not all(type(row) is list for row in rows):
        return None
    items = [item for row in rows for item in row]
    fit = all(type(item) is int and -(1 << 63) <= item < 1 << 63 for item in items)
    return bytearray(np.array(items, np.int64).tobytes()) if fit else None


def mirror_image(image: NDArray[Any], out: NDArray[Any], /) -> None:
    """Fills `out` with `image[:, ::-1]`. `image` is height x width x channels of numbers, with contiguous rows."""
    if image.ndim != 3 or image.nbytes != out.nbytes or not image[:1].flags.c_contiguous:
        raise ValueError("the image's rows do not fit its target")
    out.reshape(-1).view(image.dtype).reshape(image.shape)[...] = image[:, ::-1]


def copy_cursor(cursor: Any, checksum: int, /) -> tuple[Any, int]:
    """A copy of nested lists and tuples of JSON scalars, as lists, and `checksum` continued over all that it holds."""

    def absorb(tag: str, word: int) -> None:
        nonlocal checksum
        checksum = crc32c(struct.pack("<IIq", checksum, ord(tag), word))

    def copy(value: Any) -> Any:
        if isinstance(value, list | tuple):
            absorb("l", len(value))
            return list(map(copy, value))
        if type(value) is int and -(1 << 63) <= value < 1 << 63:
            absorb("i", value)
        elif value is None or type(value) in (bool, int, float, str):
            absorb("s", crc32c(ascii(value).encode()))
        else:
            raise ValueError("a cursor holds something other than lists and JSON scalars")
        return value

    return copy(cursor), checksum


# The hash behind every seeded order is ours, so that no NumPy version can change an order.
MASK = (1 << 64) - 1


def mix(z: int) -> int:
    """SplitMix64's finalizer: a bijection of 64-bit integers in which each input bit reaches every output bit."""
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def draw(key: int, t: int) -> int:
    """The 64-bit number at step `t` of the stream that `key` names."""
    return mix(key + (t + 1) * 0x9E3779B97F4A7C15)


def permute(key: int, values: Int64s, /) -> None:
    """Shuffles `values` in place: Fisher-Yates from the end, swapping i with `draw(key, i) % (i + 1)`."""
    order = values.tolist()
    for i in range(len(order) - 1, 0, -1):
        j = draw(key, i) % (i + 1)
        order[i], order[j] = order[j], order[i]
    values[:] = order


def exchange(key: int, step: int, sweep: Int64s, slots: Int64s, cells: Int64s, /) -> None:
    """Runs a shuffle buffer from `step`: each cell fills the vacant slot, and is replaced by the slot drawn next.

    Every fourth draw is the next slot of `sweep`. The last slot is the vacant one at step 0.
    """
    size = len(slots)
    if step < 0 or not size or len(sweep) != size:
        raise ValueError("the step or the sweep does not fit the slots")

    def slot(t: int) -> int:
        chosen = int(sweep[t // 4 % size]) if t % 4 == 3 else draw(key, t) % size
        if not 0 <= chosen < size:
            raise ValueError("the step or the sweep does not fit the slots")
        return chosen

    for j in range(len(cells)):
        t = step + j
        slots[slot(t - 1) if t else size - 1] = cells[j]
        cells[j] = slots[slot(t)]
