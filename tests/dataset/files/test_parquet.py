import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline._files import write_parquet as _write_parquet
from feedline.formats.parquet import decoding

assert_same = fl.testing.assert_same


def objects(*items):
    return np.fromiter(items, object, len(items))


# An Arrow type, and pairs of a stored value and the element that it gives.
COLUMNS = {
    "int8": (pa.int8(), [(1, np.int8(1))]),
    "uint64": (pa.uint64(), [(2**64 - 1, np.uint64(2**64 - 1))]),
    "float": (pa.float32(), [(0.5, np.float32(0.5)), (np.nan, np.float32("nan"))]),
    "bool": (pa.bool_(), [(True, np.True_), (False, np.False_)]),
    "text": (pa.string(), [("é\0", "é\0"), ("", "")]),
    "bytes": (pa.large_binary(), [(b"a\0", b"a\0")]),
    "label": (pa.dictionary(pa.int32(), pa.string()), [("x", "x"), ("y", "y")]),
    "time": (pa.timestamp("ns", "UTC"), [(5, np.datetime64(5, "ns"))]),
    "date": (pa.date32(), [(datetime.date(2020, 1, 2), np.datetime64("2020-01-02"))]),
    "money": (pa.decimal128(5, 2), [(decimal.Decimal("1.25"), decimal.Decimal("1.25"))]),
    "ids": (
        pa.list_(pa.int32()),
        [([1, 2], np.int32([1, 2])), ([], np.int32([])), ([None, 3], objects(None, np.int32(3)))],
    ),
    "words": (pa.list_(pa.string()), [(["a"], objects("a")), ([], objects()), ([None], objects(None))]),
    "nested": (pa.list_(pa.list_(pa.int8())), [([[1], None, []], [np.int8([1]), None, np.int8([])]), ([], [])]),
    "point": (
        pa.struct({"x": pa.int16(), "s": pa.string()}),
        [({"x": 1, "s": None}, {"x": np.int16(1), "s": None}), ({"x": None, "s": "a"}, {"x": None, "s": "a"})],
    ),
    "turns": (pa.list_(pa.struct({"n": pa.int8()})), [([{"n": 1}, None], [{"n": np.int8(1)}, None])]),
    "map": (pa.map_(pa.string(), pa.int8()), [([("k", 1)], [("k", np.int8(1))]), ([], [])]),
}
ROWS = st.lists(
    st.fixed_dictionaries({name: st.sampled_from([*pairs, (None, None)]) for name, (_, pairs) in COLUMNS.items()}),
    min_size=1,
    max_size=12,
)


def table_of(rows):
    return pa.table({name: pa.array([row[name][0] for row in rows], kind) for name, (kind, _) in COLUMNS.items()})


def elements_of(rows):
    return [{name: pair[1] for name, pair in row.items()} for row in rows]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.parquet"


@pytest.mark.filterwarnings("ignore:.* has missing values")
@settings(max_examples=40)
@given(rows=ROWS, group=st.integers(1, 12), block=st.integers(1, 5))
def test_an_element_depends_on_its_value_alone(tmp_path_factory, rows, group, block):
    path, expected = tmp_path_factory.getbasetemp() / "typed.parquet", elements_of(rows)
    pq.write_table(table_of(rows), path, row_group_size=group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_MOST_ROWS", block)
        ds = fl.ParquetDataset(path)
        assert_same(list(ds), expected)
        model = fl.Dataset.from_sequence(expected)
        assert_same(list(ds.shuffle(3, seed=0)), list(model.shuffle(3, seed=0)))
        flat = ["int8", "float", "bool", "label", "time"]
        model = model.map(lambda row: {name: row[name] for name in flat})
        assert_same(list(fl.ParquetDataset(path, flat).batch(2)), list(model.batch(2)))


@settings(max_examples=25)
@given(rows=ROWS, start=st.integers(0, 3))
def test_arrow_tables_give_the_same_elements(rows, start):
    table = pa.concat_tables([table_of(rows), table_of(rows)])
    assert_same(list(fl.Dataset.from_tensor_slices(table[start:])), (elements_of(rows) * 2)[start:])
    batch = table_of(rows).to_batches()[0].slice(min(start, len(rows)))
    assert_same(list(fl.Dataset.from_tensor_slices(batch)), elements_of(rows)[start:])


def test_resume_inside_row_groups_and_across_files(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_ROWS", 3)
    for first in 0, 12:
        numbers = range(first, first + 12)
        table = pa.table({"n": numbers, "ids": [[n] * (n % 3) for n in numbers]})
        pq.write_table(table, tmp_path / f"{first:02}.parquet", row_group_size=7)
    ds = fl.ParquetDataset(tmp_path, with_keys=True)
    assert [(key.rpartition(":")[2], row["n"]) for key, row in ds] == [(str(n % 12 + 1), n) for n in range(24)]
    fl.testing.assert_resumable(ds)
    fl.testing.assert_resumable(fl.ParquetDataset(tmp_path, num_parallel_reads=2).shuffle(5, seed=0).padded_batch(4))


def test_the_spec_comes_from_the_schema(path):
    pq.write_table(table_of([dict.fromkeys(COLUMNS, (None, None))]), path)
    assert fl.ParquetDataset(path, ["point", "ids", "label"]).element_spec == {
        "point": {"x": fl.TensorSpec((), np.int16), "s": fl.TensorSpec((), str)},
        "ids": fl.TensorSpec((None,), np.int32),
        "label": fl.TensorSpec((), str),
    }
    with pytest.raises(fl.InvalidArgumentError, match=r"data.parquet has no column 'id'.*'ids'"):
        list(fl.ParquetDataset(path, ["id"]))


def test_fixed_size_lists_and_tensors_are_arrays(path):
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    pq.write_table(pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(images), "v": vectors}), path)
    assert_same(list(fl.ParquetDataset(path).batch(2)), [{"image": images, "v": np.float32([[1, 2], [3, 4]])}])


def test_a_damaged_row_group_is_named_or_skipped(path):
    table = pa.table({"n": range(30)})
    pq.write_table(table, path, row_group_size=10, use_dictionary=False, compression="none", write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[data.index(np.int64([14, 15]).tobytes())] ^= 1
    path.write_bytes(data)
    rows = []
    with pytest.raises(fl.DataLossError, match=r"data.parquet, in records 11 to 20"):
        rows.extend(fl.ParquetDataset(path))
    assert len(rows) == 10
    skipping = fl.ParquetDataset(path, on_corrupt="skip")
    assert [row["n"] for row in skipping] == [*range(10), *range(20, 30)]
    fl.testing.assert_resumable(skipping)
    for size in 0, 3, len(data) - 1:
        path.write_bytes(data[:size])
        with pytest.raises(fl.DataLossError, match=r"data.parquet: .*cut short"):
            list(fl.ParquetDataset(path))
        assert list(fl.ParquetDataset(path, on_corrupt="skip")) == []


def test_a_row_over_the_limit(path):
    pq.write_table(pa.table({"s": ["a", "b" * 500, "c"]}), path)
    with pytest.raises(fl.DataLossError, match=r"record 2: .*max_record_bytes=100"):
        list(fl.ParquetDataset(path, max_record_bytes=100))
    assert list(fl.ParquetDataset(path, max_record_bytes=100, on_corrupt="skip")) == [{"s": "a"}, {"s": "c"}]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [plain(item) for item in value]
    return value.astype("M8[us]").item() if isinstance(value, np.datetime64) else value


def test_the_parquet_samples_against_duckdb(samples):
    duckdb = pytest.importorskip("duckdb")
    paths = sorted((samples / "parquet").iterdir())
    assert paths
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for path in paths:
            result = database.execute("select * from read_parquet(?)", [str(path)])
            names = [column[0] for column in result.description]
            expected = [dict(zip(names, row, strict=True)) for row in result.fetchall()]
            assert plain(list(fl.ParquetDataset(path))) == expected, path


def test_written_elements_read_back(path, monkeypatch):
    monkeypatch.setattr(_write_parquet, "GROUP_ROWS", 2)
    rows = [
        {
            "n": np.int16(n),
            "late": np.float32(n) if n > 4 else None,
            "when": np.datetime64(f"2020-01-0{n + 1}") if n % 2 else None,
            "ids": np.arange(n, dtype=np.uint8),
            "image": np.full((2, 3, 1), n, np.float16),
            "about": {"text": "é" * n, "raw": b"\0" * n, "words": objects(*"ab"[:n])},
        }
        for n in range(9)
    ]
    fl.Dataset.from_sequence(rows).write_parquet(path)
    assert_same(list(fl.ParquetDataset(path)), rows)
    assert pq.read_table(path)["ids"].to_pylist() == [list(range(n)) for n in range(9)]


def test_python_values_are_written_too(path, monkeypatch):
    monkeypatch.setattr(_write_parquet, "GROUP_ROWS", 2)
    rows = [{"x": 0.5, "l": []}, {"x": 1, "l": [[1], []]}, {"x": 2, "l": None}, {"l": [[2, None]]}]
    fl.Dataset.from_sequence(rows).write_parquet(path)
    assert pq.read_table(path).to_pylist() == [{"x": None} | row for row in rows]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "empty"),
        ([(1, 2)], "needs dicts"),
        ([{"a": 1}, {"a": 2}, {"a": 1.5}], "column 'a' of elements 2"),
        ([{"a": 1}, {"a": "x"}], "column 'a'"),
        ([{"a": 1}, {"a": 1}, {"a": 1, "b": 1}], "column 'b'"),
        ([{"a": {"x": 1}}] * 2 + [{"a": {"x": 1, "y": 2}}], "column 'a'"),
        ([{"a": object()}], "column 'a'"),
    ],
)
def test_a_failed_write_leaves_the_old_file(path, monkeypatch, rows, message):
    monkeypatch.setattr(_write_parquet, "GROUP_ROWS", 2)
    path.write_bytes(b"old")
    with pytest.raises(fl.InvalidArgumentError, match=message):
        fl.Dataset.from_sequence(rows).write_parquet(path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_data_frames_and_series():
    pd = pytest.importorskip("pandas")
    columns = {
        "x": np.float32([1, np.nan]),
        "n": pd.array([None, 2], "Int16"),
        "s": pd.array(["a", None], "string"),
        "kind": pd.Categorical(["u", "v"]),
        0: [[1], "any"],
    }
    frame = pd.DataFrame(columns, index=[7, 3])
    ds = fl.Dataset.from_tensor_slices((frame, frame["n"]))
    first = {"x": np.float32(1), "n": None, "s": "a", "kind": "u", 0: [1]}
    second = {"x": np.float32("nan"), "n": np.int16(2), "s": None, "kind": "v", 0: "any"}
    assert_same(list(ds), [(first, None), (second, np.int16(2))])
    fl.testing.assert_resumable(ds.shuffle(seed=0))
    with pytest.raises(fl.InvalidArgumentError, match="several columns are named 'x'"):
        fl.Dataset.from_tensor_slices(frame[["x", "x"]])


def test_only_what_is_needed_is_imported(run_python):
    run_python("""
        import sys
        import feedline as fl

        open("a.jsonl", "w").write("{}")
        list(fl.Dataset.from_tensor_slices({"a": [1]})), list(fl.JsonLinesDataset("a.jsonl"))
        assert "pyarrow" not in sys.modules
        open("a.csv", "w").write("a,b\\n1,x\\n,y\\n")
        list(fl.CsvDataset("a.csv", na_value="NA"))
        assert "pandas" not in sys.modules
    """)


@pytest.mark.parametrize("permutation", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
@pytest.mark.parametrize("gap", [False, True])
def test_a_tensor_has_its_axes_in_the_order_of_its_permutation(tmp_path, permutation, gap):
    stored = np.arange(48).reshape(2, 2, 3, 4).astype(object if gap else np.int64)
    stored[1, 0, 0, 0] = None if gap else 0
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation)
    storage = pa.array(stored.reshape(2, -1).tolist(), kind.storage_type)
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, storage)})
    pq.write_table(table, tmp_path / "data")
    expected = [tensor.transpose(permutation) for tensor in stored]
    for ds in fl.ParquetDataset(tmp_path / "data"), fl.Dataset.from_tensor_slices(table):
        assert [row["x"].tolist() for row in ds] == [tensor.tolist() for tensor in expected]
    assert fl.ParquetDataset(tmp_path / "data").element_spec["x"].shape == expected[0].shape


MASKED = np.ma.array([1, 2], mask=[False, True])


@pytest.mark.parametrize("value", [MASKED, [MASKED], {"inner": MASKED}, np.ma.masked, list(MASKED)])
def test_a_mask_is_not_dropped_by_the_writer(tmp_path, value):
    with pytest.raises(fl.InvalidArgumentError, match=r"'x'.*masked.*filled"):
        fl.Dataset.range(2).map(lambda _: {"x": value}).write_parquet(tmp_path / "data")
    fl.Dataset.range(1).map(lambda _: {"x": MASKED[:1]}).write_parquet(tmp_path / "data")
    assert_same(list(fl.ParquetDataset(tmp_path / "data")), [{"x": np.array([1])}])
