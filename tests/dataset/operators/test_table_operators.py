"""`fill_missing`, the warning and errors that name it, a vectorized `filter`, and `sliding_window`."""

import decimal
import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pipelines import block_size

import feedline as fl

D, assert_same = fl.Dataset, fl.testing.assert_same


def objects(*items):
    return np.fromiter(items, object, len(items))


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        pq.write_table(pa.table(columns), tmp_path / "data.parquet")
        return fl.ParquetDataset(tmp_path / "data.parquet")

    return write


def json_lines(tmp_path, rows):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return fl.JsonLinesDataset(tmp_path / "a.jsonl")


POINT = pa.struct({"x": pa.float32(), "n": pa.int8(), "tags": pa.list_(pa.string())})
NAN = np.float32("nan")
# A type, a sound value, one with a gap, what `values` says of the column, and what the gap becomes.
FILLED = [
    (pa.float32(), 1, None, ..., NAN),
    (pa.float32(), 1, None, 0, np.float32(0)),
    (pa.uint8(), 1, None, 255, np.uint8(255)),
    (pa.bool_(), True, None, False, np.False_),
    (pa.int8(), 1, None, None, None),
    (pa.string(), "a", None, ..., ""),
    (pa.binary(), b"a", None, b"?\0", b"?\0"),
    (pa.dictionary(pa.int8(), pa.string()), "a", None, "other", "other"),
    (pa.timestamp("ms"), 1, None, ..., np.datetime64("NaT", "ms")),
    (pa.date32(), 1, None, "2020-01-02", np.datetime64("2020-01-02")),
    (pa.decimal128(3, 1), decimal.Decimal(1), None, decimal.Decimal(0), decimal.Decimal(0)),
    (pa.list_(pa.int16()), [1], None, ..., np.int16([])),
    (pa.list_(pa.int16()), [1], None, [7, 8], np.int16([7, 8])),
    (pa.list_(pa.int16()), [1], [None, 2], -1, np.int16([-1, 2])),
    (pa.list_(pa.float32()), [1], [None], ..., np.float32([NAN])),
    (pa.list_(pa.string()), ["a"], ["b", None], ..., objects("b", "")),
    (pa.list_(pa.string()), ["a"], None, ["?"], objects("?")),
    (pa.list_(pa.float32(), 2), [1, 2], [3, None], ..., np.float32([3, NAN])),
    (pa.list_(pa.list_(pa.int8())), [[1]], [None, [2]], ..., [np.int8([]), np.int8([2])]),
    (pa.list_(pa.list_(pa.int8())), [[1]], None, ..., []),
    (POINT, {"x": 1, "n": 1, "tags": []}, None, {"n": 0}, {"x": NAN, "n": np.int8(0), "tags": objects()}),
    (pa.list_(pa.struct({"s": pa.string()})), [{"s": "a"}], [{"s": None}, None], ..., [{"s": ""}, {"s": ""}]),
]


@pytest.mark.parametrize(("kind", "sound", "gap", "value", "expected"), FILLED, ids=str)
def test_a_gap_gets_its_columns_type_however_it_arrives(parquet, kind, sound, gap, value, expected):
    column = pa.array([gap, sound, gap], kind)
    typed, values = parquet(c=column), None if value is ... else {"c": value}
    rows = [{"c": expected}, list(typed)[1], {"c": expected}]
    for source in typed, typed.map(lambda row: row), D.from_tensor_slices(pa.table({"c": column})):
        assert_same(list(source.fill_missing(values)), rows)
        with block_size(1):
            assert_same(list(source.fill_missing(values)), rows)
    assert typed.fill_missing(values).element_spec == typed.element_spec


def test_a_missing_array_of_a_fixed_size_keeps_its_shape(tmp_path):
    column = pa.array([[1, 2], None], pa.list_(pa.float32(), 2))
    ds = D.from_generator(lambda: [{"v": np.float32([1, 2])}, {"v": None}]).fill_missing({"v": [0, 0]})
    assert_same(list(ds.batch(2)), [{"v": np.float32([[1, 2], [0, 0]])}])
    if pa.cpp_version_info.major < 27:
        pytest.skip("older versions of pyarrow cannot read such a column")
    pq.write_table(pa.table({"v": column}), tmp_path / "a")
    batch = next(iter(fl.ParquetDataset(tmp_path / "a").fill_missing().batch(2)))
    assert_same(batch, {"v": np.float32([[1, 2], [NAN, NAN]])})


def test_a_generator_whose_type_shows_too_late_warns():
    rows = D.from_generator(lambda: [np.float32(1), None, np.float32(3), None])
    first, restored = iter(rows.fill_missing(0)), iter(rows.fill_missing(0))
    next(first)
    restored.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="Give it with that type"):
        assert list(restored) == [0, 3, 0]
    fl.testing.assert_resumable(rows.fill_missing(np.float32(0)))


def test_json_takes_its_types_from_its_first_rows(tmp_path):
    rows = [{"x": None, "s": None, "l": None}, {"x": 1, "s": "a", "l": [1], "url": "u"}, {"x": 0.5, "s": "b", "l": []}]
    ds = json_lines(tmp_path, rows * 2).fill_missing({"url": "none"})
    assert_same(next(iter(ds)), {"x": float("nan"), "s": "", "l": [], "url": "none"})
    assert [row["url"] for row in ds.skip(1).take(2)] == ["u", "none"]
    fl.testing.assert_resumable(ds)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (None, r"element\['p'\]\['n'\] has a missing value, and integers .*fill_missing\({'p': {'n': 0}}\)"),
        ({"p": {"n": 0.5}}, r"cannot put 0.5 in element\['p'\]\['n'\], which holds int8"),
        ({"p": {"n": 300}}, "cannot put 300"),
        ({"p": {"n": 0, "x": "a"}}, "cannot put 'a'"),
        ({"q": 0}, r"a value for 'q', but the keys of element are \['p'\]"),
        ({"p": {"n": {"m": 1}}}, "no fields"),
        (len, "dict by name"),
    ],
)
def test_what_cannot_be_filled_is_an_error(parquet, values, message):
    ds = parquet(p=pa.array([{"x": 1, "n": 1, "tags": []}, None], POINT))
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(ds.fill_missing(values))


def test_an_unfilled_gap_names_its_row_and_can_be_dropped(parquet):
    ds = parquet(n=[1, None, 3])
    with pytest.raises(fl.InvalidArgumentError, match=r"fill_missing\(\) on element 1 .*data.parquet, record 2"):
        list(ds.fill_missing())
    assert list(ds.fill_missing().ignore_errors()) == [{"n": 1}, {"n": 3}]
    with pytest.raises(fl.InvalidArgumentError, match="cannot put"):
        list(ds.fill_missing({"n": "x"}).ignore_errors())
    with pytest.raises(fl.CheckpointError, match="values"):
        iter(ds.fill_missing({"n": 0})).load_state_dict(iter(ds.fill_missing({"n": 1})).state_dict())


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("call", ["batch", "padded_batch", "ragged_batch"])
def test_gaps_in_numbers_warn_once(parquet, tmp_path, size, call):
    (tmp_path / "a.csv").write_text("s,x\na,1.5\nb,2\nc,\nd,\n")
    column = [1.5, 2.0, None, 3.0, None]
    tables = parquet(x=column), fl.CsvDataset(tmp_path / "a.csv"), D.from_tensor_slices(pa.table({"x": column}))
    for table in *tables, json_lines(tmp_path, [{"x": x} for x in column]):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert object in [batch["x"].dtype for batch in getattr(table, call)(size)]
        assert ["['x'] has missing" in str(one.message) and "fill_missing" in str(one.message) for one in caught] == [
            True
        ]
        assert {batch["x"].dtype for batch in getattr(table.fill_missing(), call)(size)} == {np.dtype(float)}
    assert [batch["s"].tolist() for batch in getattr(parquet(s=["a", None]), call)(size)][-1][-1] is None


@pytest.mark.parametrize("column", [[[1, 2], None], [None, [1, 2]], [{"x": 1.0}, None], [None, {"x": 1.0}]], ids=str)
@pytest.mark.parametrize("call", ["batch", "padded_batch", "ragged_batch", "sliding_window"])
def test_errors_about_missing_lists_and_structs_name_the_fix(parquet, column, call):
    ds = parquet(c=column)
    with pytest.raises(fl.InvalidArgumentError, match=r"\['c'\].*fill_missing"):
        list(getattr(ds, call)(2))
    assert len(list(getattr(ds.fill_missing({"c": [0, 0]} if [1, 2] in column else None), call)(2))) == 1


def test_pack_names_the_fix_too(parquet):
    with pytest.raises(fl.InvalidArgumentError, match="fill_missing"):
        list(parquet(ids=[[1], None]).pack(2))


def test_a_vectorized_filter_gets_whole_batches_of_any_table(parquet, tmp_path):
    rows = [
        {"n": n, "ids": [1] * (n % 4), "gap": n if n % 3 else None, "p": {"x": [n]} if n % 5 else None}
        for n in range(600)
    ]
    optional = [row | ({"url": "u"} if row["n"] % 2 else {}) for row in rows]
    for source in parquet(**pa.Table.from_pylist(rows).to_pydict()), json_lines(tmp_path, optional):
        sizes = []

        def keep(batch, sizes=sizes):
            sizes.append(len(batch["n"]))
            kept = (batch["ids"].row_lengths() > 1) & np.not_equal(batch["gap"], None)
            batch["n"][:] = 0
            return kept

        with block_size(600):
            found = list(source.filter(keep, vectorized=True))
        assert_same(found, list(source.filter(lambda row: len(row["ids"]) > 1 and row["gap"] is not None)))
        assert sum(sizes) == 600 and len(sizes) < 30


def test_a_vectorized_filter_finds_the_row_that_fails():
    def keep(x, y):
        if 5 in x:
            raise ArithmeticError
        return y.sum(axis=1) > 2

    ds, rows = D.from_tensor_slices((np.arange(8), np.arange(8)[:, None])).filter(keep, vectorized=True), []
    with pytest.raises(ArithmeticError, match=r"filter\(.*keep\) on element 5"):
        rows.extend(x for x, _ in ds)
    assert rows == [3, 4]
    assert [x for x, _ in ds.ignore_errors()] == [3, 4, 6, 7]


@pytest.mark.parametrize(
    "predicate", [lambda x: True, lambda x: None, lambda x: x / 2, lambda x: [True] * (len(x) + 1)]
)
def test_a_vectorized_filter_must_give_a_bool_for_each_row(predicate):
    with pytest.raises(fl.InvalidArgumentError, match="one bool for each row"):
        list(D.range(9).filter(predicate, vectorized=True).ignore_errors())


@pytest.mark.parametrize(("size", "shift"), [(1, 1), (3, 1), (3, 2), (2, 5), (12, 1)])
def test_sliding_windows_are_batches_of_neighbours(parquet, size, shift):
    table = parquet(n=range(11), s=list("abcdefghijk"), v=[[n, n] for n in range(11)], p=[{"x": 0.5}] * 11)
    rows = list(table)
    python = [(n, {"x": n if n % 4 else n / 2}, [n]) for n in range(11)]
    for ds, elements in (table, rows), (D.from_sequence(rows), rows), (D.from_sequence(python), python):
        starts = range(0, 12 - size, shift)
        expected = [D.from_sequence(elements[at : at + size]).batch(size)[0] for at in starts]
        windows = ds.sliding_window(size, shift)
        assert_same(list(windows), expected)
        assert len(windows) == len(expected)
        if ds is not table:
            assert_same([windows[at] for at in range(len(expected))], expected)
    assert table.sliding_window(size).element_spec["v"] == fl.TensorSpec((size, None), np.int64)
    fl.testing.assert_resumable(table.sliding_window(size, shift).batch(2))


def test_windows_share_no_memory():
    data = np.arange(6)
    windows = D.from_tensor_slices(data).sliding_window(3)
    for ds in windows, windows.batch(2):
        first, second, *_ = ds
        first[...] = -1
        assert second.min() > 0 and second.flags.c_contiguous and data.min() == 0
