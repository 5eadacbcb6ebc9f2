import gzip
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.formats.json_lines.rows import MAX_DEPTH

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\[{\n\u2028é', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(max_examples=40)
@given(
    rows=st.lists(st.dictionaries(st.sampled_from("xyz"), VALUES), max_size=5),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n \t\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    store=st.sampled_from([bytes, gzip.compress]),
)
def test_objects_read_back_however_they_were_saved(tmp_path_factory, rows, end, encoding, store):
    path = tmp_path_factory.getbasetemp() / "rows.jsonl"
    path.write_bytes(store(end.join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding)))
    ds = fl.JsonLinesDataset(path)
    fl.testing.assert_same(list(ds), rows)
    fl.testing.assert_resumable(ds)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1', "not JSON.*column 8"),
        (b'{"a": 1} {"a": 2}', "one whole object on each line"),
        (b'[{"a": 1}]', "not an object"),
        (b'{"a": "caf\xe9"}', "encoding="),
        (b'{"a":' + b"[" * 100_000, f"{MAX_DEPTH} levels"),
        (b'{"a":' + b"9" * 5000 + b"}", "digits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_or_skipped(tmp_path, line, message):
    path = tmp_path / "data.jsonl"
    path.write_bytes(b'{"n": 1}\n\n' + line + b'\n{"n": 2}\n')
    rows = []
    with pytest.raises(fl.DataLossError, match=f"data.jsonl, line 3: .*{message}"):
        rows.extend(fl.JsonLinesDataset(path))
    assert rows == [{"n": 1}]
    skipping = fl.JsonLinesDataset(path, on_corrupt="skip", with_keys=True)
    assert list(skipping) == [(f"{path}:1", {"n": 1}), (f"{path}:3", {"n": 2})]
    fl.testing.assert_resumable(skipping)


def test_only_real_nesting_counts_as_depth(tmp_path):
    deepest = json.loads('{"a":' * (MAX_DEPTH - 1) + "[]" + "}" * (MAX_DEPTH - 1))
    rows = [{"text": '\\"' + "[{" * 500, "wide": [[]] * 500}, deepest]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert list(fl.JsonLinesDataset(tmp_path).cache().repeat(2)) == rows * 2


@pytest.mark.parametrize("end", ["\n", "\r\n\r\n", "\r \r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_gives_the_same_records_and_keys(tmp_path, end, encoding):
    for name in "ab":
        text = end + end.join(json.dumps({name: n}) for n in range(6))
        (tmp_path / f"{name}.jsonl").write_bytes(text.encode(encoding))
    streamed = list(fl.JsonLinesDataset(tmp_path / "*.jsonl", with_keys=True))
    ds = fl.JsonLinesDataset(tmp_path / "*.jsonl", with_keys=True, index=True, index_dir=tmp_path / "indexes")
    assert [ds[position] for position in range(len(ds))] == streamed
    assert sorted(ds.shuffle(seed=0), key=lambda pair: pair[0]) == streamed
    fl.testing.assert_resumable(ds.shuffle(seed=0))


def test_bad_json_is_named_through_an_index(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"n": 1}\n\n{"n"\n')
    ds = fl.JsonLinesDataset(tmp_path / "data.jsonl", index=True, index_dir=tmp_path / "indexes")
    assert ds[0] == {"n": 1}
    with pytest.raises(fl.DataLossError, match=r"data.jsonl, record 2: it is not JSON"):
        ds[1]


ODD_VALUES = [
    *("NaN", "-Infinity", "1e999", "-0", "-0.0", "1.0", "1E2", "5e-324", "0.1" + "0" * 800 + "1", '"2024-01-31"'),
    *(str(sign * (2**bits + step)) for sign in (1, -1) for bits in (63, 64, 65) for step in (-1, 0, 1)),
    *("9" * digits for digits in range(18, 23)),
    *('"\\ud800"', '"\\udc00\\ud83d\\ude00"', '"\\u0000\x7f"', '{"k":1,"j":2,"k":3.0}', "[1, 1.0, true, null]"),
]


@pytest.mark.parametrize("columns", [None, ["b", "a"], ["a", 'q"\n']])
def test_values_are_exactly_those_of_json_loads(tmp_path, columns):
    forms = '{"a":%s}', ' {"a":0,"\\u0061":%s,"b":{}} ', '{"other":%s,"q\\"\\n":1}'
    lines = [form % value for value in ODD_VALUES for form in forms]
    (path := tmp_path / "data.jsonl").write_text("\n".join(lines))
    expected = [{name: row.get(name) for name in columns or row} for row in map(json.loads, lines)]
    ds = fl.JsonLinesDataset(path, columns=columns, index=True, index_dir=tmp_path / "indexes")
    assert repr(list(ds)) == repr([ds[row] for row in range(len(lines))]) == repr(expected)


@pytest.mark.parametrize("value", [b'"\xff"', b'"\t"', b"01", b"[1,]", b"1} {", b"[" * 200 + b"]" * 200])
def test_a_fault_outside_the_columns_is_still_a_fault(tmp_path, value):
    (path := tmp_path / "data.jsonl").write_bytes(b'{"n":1}\n{"n":2,"other":%s}\n{"n":3}' % value)
    with pytest.raises(fl.DataLossError, match="line 2"):
        list(fl.JsonLinesDataset(path, columns=["n"]))
    skipping = fl.JsonLinesDataset(path, columns=["n"], on_corrupt="skip")
    assert list(skipping) == [{"n": 1}, {"n": 3}]
    fl.testing.assert_resumable(skipping)


def test_columns_are_checked_and_belong_to_a_checkpoint(tmp_path):
    (path := tmp_path / "data.jsonl").write_text('{"n":1}')
    with pytest.raises(fl.InvalidArgumentError, match="columns"):
        fl.JsonLinesDataset(path, columns=["n", "n"])
    with pytest.raises(fl.CheckpointError, match="columns"):
        iter(fl.JsonLinesDataset(path, columns=["n"])).load_state_dict(iter(fl.JsonLinesDataset(path)).state_dict())


@pytest.mark.parametrize("source", [fl.JsonLinesDataset, fl.CsvDataset])
def test_parsing_on_threads_changes_no_row_place_or_error(tmp_path, source):
    form = '{"n":%d,"s":"%s"}' if source is fl.JsonLinesDataset else "%d,%s"
    lines = ["n,s"] * (source is fl.CsvDataset) + [form % (n, "x" * 2000) for n in range(3000)]
    lines[1200], lines[2000] = "bad", "y" * 9000
    (path := tmp_path / "data.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1)[:-200])

    def events(ds):
        with iter(ds) as rows:
            found = [(row["n"], row["n"] % 97 or rows.state_dict()["cursor"][1]) for row in rows]
            return found, sum(stage["dropped"] for stage in rows.stats())

    before = set(threading.enumerate())
    ds = source(path, on_corrupt="skip", max_record_bytes=5000)
    assert events(ds.prefetch()) == events(ds)
    assert events(ds)[1] == 3
    rows = []
    with pytest.raises(fl.DataLossError, match="line 1201"):
        rows.extend(source(path).prefetch())
    assert len(rows) == 1200 - (source is fl.CsvDataset)
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_an_optional_field_leaves_a_vectorized_function_its_batches(tmp_path):
    rows = [{"n": n if n % 3 else n + 0.5} | ({"url": "u"} if n % 2 else {}) for n in range(2000)]
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    calls = []

    def double(batch):
        calls.append(1)
        if {1001, 1500.5} & set(batch["n"].tolist()) and fails:
            raise KeyError
        return batch["n"] * 2

    fails, ds, found = False, fl.JsonLinesDataset(path).map(double, vectorized=True), []
    assert repr([value.item() for value in ds]) == repr([row["n"] * 2 for row in rows])
    assert len(calls) < 200
    fails = True
    with pytest.raises(KeyError):
        found.extend(ds)
    assert found == [row["n"] * 2 for row in rows[:1001]]
    assert list(ds.ignore_errors()) == [row["n"] * 2 for row in rows if row["n"] not in (1001, 1500.5)]
