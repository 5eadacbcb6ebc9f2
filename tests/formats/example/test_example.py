import json
import pickle
from random import Random

import kernel_cases
import numpy as np
import pytest
from record_reading import read

from feedline.formats import kernels
from feedline.formats.columns.blocks import ListBlock, StringBlock, object_array
from feedline.formats.columns.origins import pack_origins
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.example.encoding import encode_example
from feedline.formats.example.features import KINDS, FixedLenFeature, VarLenFeature
from feedline.formats.example.parsing import ExampleParser, parse_example, parse_single_example
from feedline.formats.kernels import python as python_kernels
from feedline.formats.kernels.codes import ANY_COUNT
from feedline.formats.kernels.protobuf import delimited
from feedline.formats.tfrecord import TFRecordFormat

KEY, UNKNOWN, GROUP = b"\x0a\x01a", b"\x48\x07", b"\x4b\x08\x01\x4c"
ONE, TWO, FLOAT = b"\x1a\x03\x0a\x01\x01", b"\x1a\x03\x0a\x01\x02", b"\x12\x06\x0a\x04\x00\x00\x80\x3f"


@pytest.fixture(autouse=True, params=[kernels.parse_examples, python_kernels.parse_examples], ids=["in_use", "python"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(kernels, "parse_examples", request.param)


def entries(*bodies):
    return delimited(1, b"".join(delimited(1, body) for body in bodies))


def value(feature):
    return delimited(2, feature)


def holding(feature):
    return entries(KEY + value(feature))


def values_of(record, dtype=np.int64, name="a"):
    return parse_single_example(record, {name: VarLenFeature(dtype)})[name].tolist()


@pytest.mark.parametrize(
    ("record", "dtype", "expected"),
    [
        ("0a0d0a0b0a016112061a040a020102", np.int64, [1, 2]),
        ("0a0d0a0b0a016112061a0408010802", np.int64, [1, 2]),
        ("0a0f0a0d0a016112081a060a01010a0102", np.int64, [1, 2]),
        ("0a150a130a0161120e1a0c0a0affffffffffffffffff01", np.int64, [-1]),
        ("0a0f0a0d0a0161120812060a040000803f", np.float32, [1.0]),
        ("0a0d0a0b0a016112060a040a026869", bytes, [b"hi"]),
        ("0a0b0a090a016112040a020a00", bytes, [b""]),
        ("0a090a070a016112021a00", np.int64, []),
        ("0a070a050a01611200", np.int64, []),
        ("0a0c0a0a12051a030a01010a0161", np.int64, [1]),
        ("0a180a0a0a016112051a030a01010a0a0a016112051a030a0102", np.int64, [2]),
    ],
)
def test_known_records(record, dtype, expected):
    assert values_of(bytes.fromhex(record), dtype) == expected


def test_a_sequence_example_gives_its_context():
    record = bytes.fromhex("0a0c0a0a0a016312051a030a010712100a0e0a017312090a051a030a01010a00")
    assert (values_of(record, name="c"), values_of(record, name="s")) == ([7], [])


UNUSUAL = {
    "zero bytes": (b"", []),
    "packed then unpacked": (holding(delimited(3, b"\x0a\x01\x01\x08\x02")), [1, 2]),
    "unpacked then packed": (holding(delimited(3, b"\x08\x01\x0a\x01\x02")), [1, 2]),
    "key twice, the last with no kind": (entries(KEY + value(ONE), KEY + value(b"")), []),
    "two Examples joined": (holding(ONE) + holding(TWO) + entries(b"\x0a\x01b" + value(ONE)), [2]),
    "one kind twice": (holding(ONE + TWO), [1, 2]),
    "two kinds": (holding(ONE + FLOAT + TWO), [2]),
    "entry without a value": (entries(KEY), []),
    "value twice": (entries(KEY + value(ONE) + value(TWO)), [1, 2]),
    "unknown field at the top": (UNKNOWN + holding(ONE), [1]),
    "unknown group at the top": (GROUP + holding(ONE), [1]),
    "unknown field in Features": (delimited(1, UNKNOWN + delimited(1, KEY + value(ONE))), [1]),
    "unknown field in an entry": (entries(KEY + value(ONE), KEY + value(TWO) + UNKNOWN), [1]),
    "unknown field in a Feature": (holding(UNKNOWN + ONE + UNKNOWN), [1]),
    "unknown field in a list": (holding(delimited(3, UNKNOWN + b"\x08\x01")), [1]),
}


@pytest.mark.parametrize(("record", "expected"), UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_encodings_read_as_protobuf_reads_them(record, expected):
    assert values_of(record) == expected
    if len(expected) < 2:
        assert parse_single_example(record, {"a": FixedLenFeature((), np.int64, -5)}) == {"a": [*expected, -5][0]}


def test_an_entry_without_a_key_has_the_empty_name():
    assert values_of(entries(value(ONE)), name="") == [1]


@pytest.mark.parametrize("name", ["a", "other"])
@pytest.mark.parametrize(
    "record",
    [
        entries(b"\x0a\x01\xff" + value(ONE)),
        holding(delimited(2, delimited(1, bytes(5)))),
        holding(delimited(3, delimited(1, b"\x80"))),
        holding(delimited(3, delimited(1, b"\x80" * 10 + b"\x01"))),
        b"\x4b" * 10_000,
        b"\x00\x00",
    ],
    ids=["key", "floats", "cut varint", "long varint", "deep groups", "field 0"],
)
def test_malformed_records_are_refused_whatever_is_asked_for(record, name):
    with pytest.raises(DataLossError, match=r"not a tf\.train\.Example"):
        values_of(record, name=name)


def test_cut_at_every_offset():
    record = encode_example({"a": list(range(0, 5000, 50)), "b": "text", "c": 1.5})
    for size in range(1, len(record)):
        with pytest.raises(DataLossError):
            values_of(record[:size])


def test_absent_and_empty_features():
    absent, no_kind, empty = b"", holding(b""), holding(b"\x1a\x00")
    optional = {"a": FixedLenFeature((2,), np.int64, [7, 8])}
    assert parse_example([absent, no_kind], optional)["a"].tolist() == [[7, 8], [7, 8]]
    assert parse_example([absent, no_kind, empty], {"a": VarLenFeature(np.int64)})["a"].to_list() == [[], [], []]
    assert parse_single_example(empty, {"a": FixedLenFeature((0,), np.int64)})["a"].shape == (0,)
    for record, features, problem in [
        (absent, {"a": FixedLenFeature((), np.int64)}, "missing.*default_value"),
        (no_kind, {"a": FixedLenFeature((), np.int64)}, "no value.*default_value"),
        (empty, optional, "has 0 values, but its shape needs 2"),
        (empty, {"a": VarLenFeature(np.float32)}, "give it dtype=np.int64"),
        (encode_example({"a": b"\xff"}), {"a": FixedLenFeature((), str)}, "give it dtype=bytes"),
    ]:
        with pytest.raises(InvalidArgumentError, match=rf"records\[0\]: feature 'a' .*{problem}"):
            parse_example([record], features)


FEATURES = {
    "words": VarLenFeature(str),
    "score": FixedLenFeature((), np.float32),
    "grid": FixedLenFeature((2, 2), np.int64),
    "one": FixedLenFeature([1], np.int64),
    "blob": FixedLenFeature((), bytes),
    "label": FixedLenFeature((), np.int64),
    "pair": FixedLenFeature((2,), str, "?"),
    "weight": FixedLenFeature((), np.float32, 1),
}


def row(number):
    return {"words": ["é"] * number, "score": 0.5, "grid": [[1, 2], [3, number]], "one": 9, "blob": b"a\0", "label": -1}


def test_one_record_gives_scalars_and_arrays():
    parsed = parse_single_example(bytearray(encode_example(row(2))), FEATURES)
    assert list(parsed) == list(FEATURES)
    assert [type(parsed[name]) for name in ("score", "blob", "label")] == [np.float32, bytes, np.int64]
    plain = {name: np.asarray(item, object).tolist() for name, item in parsed.items()}
    assert plain == row(2) | {"one": [9], "pair": ["?", "?"], "weight": 1.0}
    assert list(parse_single_example(encode_example(row(2)), dict(reversed(FEATURES.items())))) == list(FEATURES)[::-1]


@pytest.mark.parametrize("count", [0, 1, 3, 64])
def test_blocks_batches_and_single_records_agree(count):
    records = [encode_example(row(number)) for number in range(count)]
    singles = [parse_single_example(record, FEATURES) for record in records]
    block, error = pickle.loads(pickle.dumps(ExampleParser(FEATURES))).decode(ListBlock(records))
    assert (repr(block.elements()), error) == (repr(singles), None)
    batch = parse_example(object_array(records), FEATURES)
    assert repr([{name: column[number] for name, column in batch.items()} for number in range(count)]) == repr(singles)
    assert batch["grid"].shape == (count, 2, 2)
    assert all(batch[name].flags.writeable and batch[name].flags.c_contiguous for name in ("grid", "label", "one"))


@pytest.mark.parametrize("bad", [encode_example(row(1) | {"label": 1.5}), b"\xff", "text", ("key", b"")])
@pytest.mark.parametrize("good", [0, 2])
def test_good_rows_come_before_the_error_which_names_its_record(bad, good):
    records = [encode_example(row(3))] * good + [bad, encode_example(row(1))]
    origins = pack_origins("train.tfrecord", "record", np.arange(11, 11 + len(records)))
    block, error = ExampleParser(FEATURES).decode(StringBlock(object_array(records), origins))
    assert [element["words"].tolist() for element in block.elements()] == [["é"] * 3] * good
    assert str(error).startswith(f"train.tfrecord, record {11 + good}: ")


def test_every_refusal_is_explained():
    dtypes, refused = {kind: dtype for dtype, kind in KINDS.items()}, 0
    for rng in map(Random, range(400)):
        if specs := kernel_cases.column_specs(rng):
            features = {
                name: VarLenFeature(dtypes[kind]) if size == ANY_COUNT else FixedLenFeature([size], dtypes[kind])
                for name, kind, size, _ in specs
            }
            block, error = ExampleParser(features).decode(ListBlock([kernel_cases.example_record(rng, specs)]))
            assert isinstance(error, type(None) if len(block) else InvalidArgumentError | DataLossError)
            refused += error is not None
    assert 50 < refused < 300


def test_settings_tell_specs_apart():
    specs = [FixedLenFeature((), int), FixedLenFeature((), int, 0), FixedLenFeature((), int, 1), VarLenFeature(int)]
    specs += [FixedLenFeature([1], int), VarLenFeature(bytes), VarLenFeature(str)]
    assert len({json.dumps(ExampleParser({"a": spec}).settings()) for spec in specs}) == len(set(specs)) == len(specs)


@pytest.mark.parametrize(
    "call",
    [
        lambda: FixedLenFeature((None,), np.int64),
        lambda: FixedLenFeature((), np.float64),
        lambda: FixedLenFeature((), np.int64, 1.5),
        lambda: FixedLenFeature((), np.int64, "1"),
        lambda: FixedLenFeature((), bytes, 0),
        lambda: FixedLenFeature((3,), np.int64, [1, 2]),
        lambda: VarLenFeature(np.int32),
        lambda: ExampleParser({}),
        lambda: parse_single_example(b"", {"a": np.int64}),
        lambda: parse_example(b"", FEATURES),
        lambda: parse_example(np.array([b"a"]), FEATURES),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(InvalidArgumentError):
        call()


def test_samples(samples):
    def column(file, name, feature):
        return parse_example(read(TFRecordFormat(), samples / "tfrecord" / file).records, {name: feature})[name]

    assert set(column("tfx_penguin_example.tfrecord.gz", "species", FixedLenFeature((), np.int64))) == {0, 1, 2}
    assert (column("tfx_taxi_sequence.tfrecord.gz", "i", VarLenFeature(np.int64)).row_lengths() == 0).sum() == 450
    assert len(column("spotify_taxi_example_first200.tfrecord", "company", FixedLenFeature((), str, ""))) == 200
    assert all(column("tfds_dmlab_example.tfrecord", "image", FixedLenFeature((), bytes)))
