import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.formats.errors import InvalidArgumentError
from feedline.formats.example.encoding import encode_example
from feedline.formats.example.features import VarLenFeature
from feedline.formats.example.parsing import parse_single_example

VALUES = {
    np.int64: st.integers(-(1 << 63), (1 << 63) - 1),
    np.float32: st.floats(width=32, allow_nan=False),
    bytes: st.binary(),
    str: st.text("a\0é😀"),
}
FEATURES = st.one_of(st.tuples(st.just(dtype), st.lists(values)) for dtype, values in VALUES.items())


@pytest.mark.parametrize(
    ("value", "record"),
    [
        ([1, 2], "0a0d0a0b0a016112061a040a020102"),
        (-1, "0a150a130a0161120e1a0c0a0affffffffffffffffff01"),
        (1.0, "0a0f0a0d0a0161120812060a040000803f"),
        ("hi", "0a0d0a0b0a016112060a040a026869"),
        (b"", "0a0b0a090a016112040a020a00"),
        (np.array([], np.int32), "0a090a070a016112021a00"),
        (None, "0a070a050a01611200"),
    ],
)
def test_known_records(value, record):
    assert encode_example({"a": value}).hex() == record


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text("ab\0é", max_size=20), FEATURES, min_size=1))
def test_round_trip(features):
    record = encode_example({name: values for name, (_, values) in features.items()})
    parsed = parse_single_example(record, {name: VarLenFeature(dtype) for name, (dtype, _) in features.items()})
    assert {name: (features[name][0], values.tolist()) for name, values in parsed.items()} == features


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (True, 1),
        (np.uint8(200), 200),
        (np.arange(4, dtype=">i2").reshape(2, 2).T, [0, 2, 1, 3]),
        ([np.uint64(1), -1], [1, -1]),
        ([1, 0.5], [1.0, 0.5]),
        ([np.array(0.5), np.array(1.5)], [0.5, 1.5]),
        ([np.ones(2), np.ones(2)], [1.0] * 4),
        (np.array(["a", "b"]), [b"a", b"b"]),
        ([[b"a\0"], [b"b"]], [b"a\0", b"b"]),
    ],
)
def test_conversions(value, plain):
    assert encode_example({"a": value}) == encode_example({"a": plain})


@pytest.mark.parametrize("value", [1 << 63, 1 << 70, [1 << 63, -1], 1e300, [1, "a"], [[1], [1, 2]], 1j, {}, [None]])
def test_what_cannot_be_stored_is_refused(value):
    with pytest.raises(InvalidArgumentError, match="feature 'a'"):
        encode_example({"a": value})


def test_a_mask_is_not_dropped():
    numbers, words = np.ma.array([1, 2], mask=[False, True]), np.ma.array(["a", "b"], mask=[False, True])
    for value in numbers, words, np.ma.masked, [np.ones(2), numbers], ([numbers],):
        with pytest.raises(InvalidArgumentError, match=r"'a'.*masked.*filled"):
            encode_example({"a": value})
    assert encode_example({"a": numbers[:1]}) == encode_example({"a": 1})
