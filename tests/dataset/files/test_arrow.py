import decimal
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import block_size
from remote_servers import WebServer, serving

import feedline as fl
from feedline.formats.arrow import format as arrow_format
from feedline.formats.arrow import positions

assert_same = fl.testing.assert_same
# An Arrow type, and a value for each number.
COLUMNS = {
    "nothing": (pa.null(), lambda n: None),
    "label": (pa.dictionary(pa.int8(), pa.string()), lambda n: "xyz"[n % 3]),
    "flag": (pa.bool_(), lambda n: n % 3 == 0),
    "text": (pa.string(), lambda n: "é" * (n % 4)),
    "blob": (pa.large_binary(), lambda n: bytes(n)),
    "day": (pa.date32(), int),
    "money": (pa.decimal128(5, 1), decimal.Decimal),
    "code": (pa.binary(2), lambda n: bytes([n, 0])),
    "ids": (pa.list_(pa.int16()), lambda n: [n, None if n % 7 == 0 else 1][: n % 3]),
    "pair": (pa.list_(pa.float32(), 2), lambda n: [n, 0.5]),
    "turns": (
        pa.large_list(pa.struct({"s": pa.string(), "b": pa.bool_()})),
        lambda n: [{"s": str(n), "b": True}] * (n % 3),
    ),
    "map": (pa.map_(pa.string(), pa.int8()), lambda n: [("k", n)][: n % 2]),
    "point": (pa.struct({"x": pa.int8(), "l": pa.list_(pa.string())}), lambda n: {"x": n, "l": ["a"] * (n % 2)}),
}
NUMBERS = pa.table({"n": range(30), "s": [str(n) for n in range(30)]})


def write(path, table, rows=10, kind="stream", **options):
    new = pa.ipc.new_stream if kind == "stream" else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def numbers(ds):
    return [int(row["n"]) for row in ds]


@settings(max_examples=40)
@given(
    gaps=st.lists(st.sampled_from([False] * 4 + [True]), min_size=1, max_size=40),
    names=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, unique=True),
    rows=st.integers(1, 20),
    kind=st.sampled_from(["stream", "file"]),
    options=st.sampled_from([{}, {}, {"use_legacy_format": pa.cpp_version_info.major >= 27}, {"compression": "zstd"}]),
    limits=st.sampled_from([(0, 0), (1 << 20, 1 << 11)]),
)
def test_rows_are_those_of_the_table_in_any_order(tmp_path_factory, gaps, names, rows, kind, options, limits):
    columns = {
        name: pa.array([None if gap else value(n) for n, gap in enumerate(gaps)], type)
        for name, (type, value) in COLUMNS.items()
    }
    path = write(tmp_path_factory.getbasetemp() / "typed.arrow", pa.table(columns), rows, kind, **options)
    ds, model = fl.ArrowDataset([path, path], names), fl.Dataset.from_tensor_slices(pa.table(columns).select(names))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow_format, "_MOST_ROWS", 6)
        patch.setattr(arrow_format, "_LARGEST_WHOLE", limits[0])
        patch.setattr(positions, "_LOCAL_HOLE", limits[1])
        for use in lambda ds: ds, lambda ds: ds.shuffle(seed=1), lambda ds: ds.repeat(2).shard(3, 1):
            assert_same(list(use(ds)), list(use(model + model)))


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_resume_keys_and_specs(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(arrow_format, "_MOST_ROWS", 4)
    path = write(tmp_path / "a", NUMBERS, kind=kind)
    ds = pickle.loads(pickle.dumps(fl.ArrowDataset(path, ["s"], with_keys=True)))
    assert list(ds)[12] == ds[12] == (f"{path}:13", {"s": "12"})
    assert ds.element_spec[1] == {"s": fl.TensorSpec((), str)}
    fl.testing.assert_resumable(ds)
    fl.testing.assert_resumable(fl.ArrowDataset([path] * 2, num_parallel_reads=2).shuffle(seed=0).batch(7))
    with pytest.raises(fl.InvalidArgumentError, match="has no column 'x'"):
        list(fl.ArrowDataset(path, ["x"]))
    write(path, NUMBERS[:0], kind=kind)
    assert len(ds) == 0 and list(ds) == []


def test_views_tensors_and_dictionaries_that_change(tmp_path):
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2))
    for column in pa.array(["a" * 20, None, "b"], pa.string_view()), images:
        table = pa.table({"c": column})
        assert_same(fl.ArrowDataset(write(tmp_path / "a", table, 2))[2], fl.Dataset.from_tensor_slices(table)[2])
    parts = [["a"], ["a", "b"], ["c", "b"], ["c", "b"]]
    table = pa.table({"c": pa.chunked_array([pa.array(part).dictionary_encode() for part in parts])})
    ds = fl.ArrowDataset(write(tmp_path / "b", table, emit_dictionary_deltas=True))
    assert list(ds) == [ds[row] for row in range(7)] == table.to_pylist()


def test_a_folder_of_save_to_disk(tmp_path):
    (folder := tmp_path / "train").mkdir()
    for name, part in {"data-1.arrow": NUMBERS[2:5], "data-0.arrow": NUMBERS[:2], "cache-3f.arrow": NUMBERS}.items():
        write(folder / name, part)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": f"data-{n}.arrow"} for n in (0, 1)]}))
    (folder / "dataset_info.json").write_text("{}")
    assert numbers(fl.ArrowDataset(folder)) == [0, 1, 2, 3, 4]
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    with pytest.raises(fl.InvalidArgumentError, match=r"splits \['train'\]"):
        fl.ArrowDataset(tmp_path)
    (folder / "data-1.arrow").unlink()
    with pytest.raises(FileNotFoundError, match=r"data-1.arrow"):
        fl.ArrowDataset(folder)


def test_damage_is_named_or_skipped(tmp_path):
    path = write(tmp_path / "a", NUMBERS)
    data = path.read_bytes()
    path.write_bytes(data.replace(b"141516", b"14\xff516"))
    rows = []
    with pytest.raises(fl.DataLossError, match=r"a, in records 11 to 20: it is cut short, damaged"):
        rows.extend(fl.ArrowDataset(path))
    assert len(rows) == 10
    with pytest.raises(fl.DataLossError, match="a, record 16"):
        list(fl.ArrowDataset(path).shuffle(seed=0))
    assert numbers(fl.ArrowDataset(path, on_corrupt="skip")) == [*range(10), *range(20, 30)]
    path.write_bytes(data[:-20])
    assert numbers(fl.ArrowDataset(path, on_corrupt="skip")) == list(range(20))
    with pytest.raises(fl.DataLossError, match="cut short"):
        len(fl.ArrowDataset(path))
    path.write_bytes(data)
    with pytest.raises(fl.DataLossError, match=r"record 1: .*max_record_bytes=4"):
        list(fl.ArrowDataset(path, max_record_bytes=4))


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_any_changed_byte_gives_rows_or_an_error_of_ours(tmp_path, kind):
    table = pa.table({name: pa.array(map(value, range(9)), type) for name, (type, value) in COLUMNS.items()})
    data = write(path := tmp_path / "a", table.select(["flag", "text", "ids", "point"]), 5, kind).read_bytes()
    outcomes, draw = set(), random.Random(0)
    for place in draw.sample(range(len(data)), 60):
        path.write_bytes(data[:place] + bytes([draw.choice([1, 127, 255])]) + data[place + 1 :])
        for ds in fl.ArrowDataset(path), fl.ArrowDataset(path).shuffle(seed=0):
            try:
                outcomes.add(len(list(ds)) > 0)
            except fl.Error:
                outcomes.add("refused")
    assert outcomes >= {True, "refused"}


def test_sound_files_of_other_kinds_say_what_they_are(tmp_path):
    pq.write_table(NUMBERS, tmp_path / "a")
    (tmp_path / "b").write_bytes(b"FEA1" + bytes(40))
    (tmp_path / "c").write_bytes(write(tmp_path / "c", NUMBERS).read_bytes() * 2)
    (tmp_path / "d").write_bytes(b"version https://git-lfs.example/spec/v1\noid sha256:0")
    messages = {"a": "with ParquetDataset", "b": "version 1 of Feather", "c": "several Arrow streams", "d": "Git LFS"}
    for name, message in messages.items():
        with pytest.raises(fl.DataLossError, match=message):
            list(fl.ArrowDataset(tmp_path / name))


def test_a_file_that_changes_during_an_epoch(tmp_path):
    rows = iter(fl.ArrowDataset(write(tmp_path / "a", NUMBERS)).shuffle(seed=0))
    next(rows)
    write(tmp_path / "a", NUMBERS[1:])
    with pytest.raises(fl.DataLossError, match="has changed"):
        list(rows)


def test_scattered_reads_of_compressed_batches_are_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(positions, "_KEPT_BYTES", 0)
    ds = fl.ArrowDataset(write(tmp_path / "a", NUMBERS, compression="lz4"))
    assert numbers(ds.shard(2, 0)) == list(range(0, 30, 2)) and not caplog.records
    with block_size(1):
        assert sorted(numbers(ds.shuffle(seed=0))) == list(range(30))
    assert ["buffer_size" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("kind", ["stream", "file"])
def test_a_remote_row_costs_its_own_bytes(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    table = pa.table({"n": range(3000), "s": [f"{n:1000}" for n in range(3000)]})
    with serving(WebServer()) as web:
        web.files["a"] = write(tmp_path / "a", table, 1000, kind).read_bytes()
        ds = fl.ArrowDataset(f"{web.url}/a")
        assert list(ds) == table.to_pylist()
        web.requests.clear()
        assert ds[2500] == {"n": 2500, "s": f"{2500:1000}"}
        spans = [map(int, request[2].removeprefix("bytes=").split("-")) for request in web.requests if request[2]]
        assert sum(last - first for first, last in spans) < len(web.files["a"]) / 10
