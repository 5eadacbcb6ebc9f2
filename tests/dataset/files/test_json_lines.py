import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.formats.json_lines import MAX_DEPTH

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
