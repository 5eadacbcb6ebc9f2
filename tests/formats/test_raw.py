import numpy as np
import pytest

from feedline.formats.columns.blocks import ArrayBlock, ListBlock, RaggedBlock, StringBlock, object_array
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.raw import RawDecoder, decode_raw


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (b"\1\0\2\0", "<u2", [1, 2]),
        (b"\1\0", ">u2", [256]),
        (b"", np.float32, []),
        ([b"\1\0", bytearray(b"\2\0")], np.uint8, [[1, 0], [2, 0]]),
        (object_array([b"", b""]), np.uint8, [[], []]),
    ],
)
def test_decode_raw(data, dtype, expected):
    array = decode_raw(data, dtype)
    assert array.tolist() == expected
    assert array.flags.writeable and array.dtype.isnative


@pytest.mark.parametrize(
    ("shape", "sizes", "kind", "shapes"),
    [
        (None, [4, 4], ArrayBlock, [(2,), (2,)]),
        (None, [4, 0, 2], RaggedBlock, [(2,), (0,), (1,)]),
        ((), [2, 2], ArrayBlock, [(), ()]),
        ((2, -1), [12], ArrayBlock, [(2, 3)]),
        ((None, 2), [4, 8], RaggedBlock, [(1, 2), (2, 2)]),
        ((2, -1), [4, 8], ListBlock, [(2, 1), (2, 2)]),
        ((2, 2), [], ArrayBlock, []),
    ],
)
def test_shapes(shape, sizes, kind, shapes):
    records = [bytes(range(size)) for size in sizes]
    block, error = RawDecoder(np.int16, shape).decode(ListBlock(records))
    assert (type(block), error) == (kind, None)
    assert [element.shape for element in block.elements()] == shapes
    assert [element.tobytes() for element in block.elements()] == records


@pytest.mark.parametrize(("bad", "problem"), [(b"abc", "whole number"), (b"ab", "shape"), ("abcd", "not str")])
@pytest.mark.parametrize("good", [0, 2])
def test_good_rows_come_before_the_error(bad, problem, good):
    records = object_array([b"abcd"] * good + [bad, None])
    origins = pack_origins("data.bin", "record", np.arange(1, good + 3))
    block, error = RawDecoder(np.int16, [2]).decode(StringBlock(records, origins))
    assert len(block) == good
    assert str(error).startswith(f"data.bin, record {good + 1}: ")
    assert problem in str(error)


@pytest.mark.parametrize(
    "call",
    [
        lambda: decode_raw(b"abc", np.int16),
        lambda: decode_raw("abc", np.uint8),
        lambda: decode_raw([b"a", b"ab"], np.uint8),
        lambda: RawDecoder(object),
        lambda: RawDecoder(None),
        lambda: RawDecoder(np.uint8, (-1, -1)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(InvalidArgumentError):
        call()
