"""The kernels' contract. Arrays are C-contiguous; an index or size that does not fit raises ValueError."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.formats.kernels.codes import Buffer, Bytes, ColumnSpec, Int64s, Matrix, RawColumn

def crc32c(data: Buffer, /) -> int:
    """The Castagnoli CRC, unmasked."""

def crc32c_portable(data: Buffer, /) -> int:
    """`crc32c` as a processor without the instruction computes it, so that tests reach that code everywhere."""

def split_tfrecords(data: Buffer, max_bytes: int, /) -> tuple[bytearray, int]:
    """The int64 offset where the frame of each good record at the front of `data` ends, and a `Stop`."""

def frame_tfrecord(payload: Buffer, /) -> bytes:
    """`payload` with its length and both checksums."""

def split_prefixed(data: Buffer, max_bytes: int, /) -> tuple[list[bytes], int]:
    """The records at the front of `data`, each after a 32-bit length, and the bytes that they take up.

    It stops at one that is incomplete or longer than `max_bytes`.
    """

def split_lines(data: Buffer, max_bytes: int, final: bool, decode: bool, /) -> tuple[list[Any], bytearray, list[int]]:
    """The lines that end in LF or CRLF, the int64 offset after each, and the rows of those that were rejected.

    With `final`, the last line needs no end. With `decode`, lines are `str`. A line that is longer than `max_bytes`,
    or cannot be decoded as UTF-8, is rejected and stays `bytes`.
    """

def parse_examples(
    records: list[Any], specs: tuple[ColumnSpec, ...], ints: Matrix, floats: Matrix, /
) -> tuple[int, list[RawColumn]]:
    """Parses up to the first bad record, and returns how many came before it.

    Features of one number go to the rows of `ints` (int64) and `floats` (float32), in the order of `specs`; both have
    a column for each record, and at least one. The other features are returned, in the order of `specs`.
    """

def parse_example_spans(
    data: Bytes, starts: Int64s, sizes: Int64s, specs: tuple[ColumnSpec, ...], ints: Matrix, floats: Matrix, /
) -> tuple[int, list[RawColumn]]:
    """`parse_examples` of the records that `cut_spans` would give."""

def cut_spans(data: Bytes, starts: Int64s, sizes: Int64s, /) -> list[bytes]:
    """Each `data[starts[i] : starts[i] + sizes[i]]`."""

def copy_spans(data: Bytes, starts: Int64s, sizes: Int64s, out: NDArray[np.uint8], places: Int64s, /) -> None:
    """Copies span i of `data` to `out[places[i]:]`."""

def read_spans(descriptor: int, offsets: Int64s, sizes: Int64s, out: NDArray[np.uint8], /) -> int:
    """Reads spans of a file end to end into `out`, until the file ends. Returns the bytes read."""

def encode_varints(values: NDArray[np.int64], /) -> bytes:
    """`values` as a packed protobuf run."""

def gather_rows(
    values: NDArray[Any], item_bytes: int, starts: NDArray[np.int64], offsets: NDArray[np.int64], out: NDArray[Any], /
) -> None:
    """Fills each `out[offsets[i]:offsets[i + 1]]` from `values[starts[i]:]`, counting in items of `item_bytes`."""

def pad_rows(values: NDArray[Any], item_bytes: int, offsets: NDArray[np.int64], out: NDArray[Any], /) -> None:
    """Copies each `values[offsets[i]:offsets[i + 1]]` to the front of row i of `out`, and leaves the rest alone."""

def mirror_image(image: NDArray[Any], out: NDArray[Any], /) -> None:
    """Fills `out` with `image[:, ::-1]`. `image` is height x width x channels of numbers, with contiguous rows."""

def resize_image(
    image: NDArray[np.uint8], box: tuple[int, int, int, int], unit: int, out: NDArray[np.uint8], /
) -> None:
    """Fills `out` with the (top, left, height, width) `box` of `image`, by antialiased bilinear interpolation.

    Both arrays are height x width x channels, with 1 to 4 channels. `box` counts in 1/`unit` of a pixel, up to 1/8.
    """

def copy_cursor(cursor: Any, checksum: int, /) -> tuple[Any, int]:
    """A copy of nested lists and tuples of JSON scalars, as lists, and `checksum` continued over all that it holds."""

def permute(key: int, values: NDArray[np.int64], /) -> None:
    """Shuffles `values` in place: Fisher-Yates from the end, swapping i with `draw(key, i) % (i + 1)`."""

def exchange(
    key: int, step: int, sweep: NDArray[np.int64], slots: NDArray[np.int64], cells: NDArray[np.int64], /
) -> None:
    """Runs a shuffle buffer from `step`: each cell fills the vacant slot, and is replaced by the slot drawn next.

    Every fourth draw is the next slot of `sweep`. The last slot is the vacant one at step 0.
    """
