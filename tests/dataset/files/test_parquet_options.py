"""Filters, partitions, lengths, INT96 dates, remote files, and sound files that cannot be read."""

import base64
import datetime
import gzip
import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from remote_servers import WebServer, serving

import feedline as fl
from feedline.formats.parquet import decoding, fetching

assert_same = fl.testing.assert_same
TABLE = pa.table(
    {
        "n": range(30),
        "word": [None if n % 7 == 0 else "abc"[n % 3] for n in range(30)],
        "at": [{"x": n / 2} for n in range(30)],
        "day": [datetime.date(2020, 1, n + 1) for n in range(30)],
    }
)


@pytest.fixture
def path(tmp_path):
    pq.write_table(TABLE, tmp_path / "data.parquet", row_group_size=10, write_page_checksum=True, compression="none")
    return tmp_path / "data.parquet"


def numbers(ds):
    return [int(row["n"]) for row in ds]


@pytest.mark.parametrize(
    "filters",
    [
        [("n", ">", 12)],
        [("word", "in", {"a", "c"}), ("n", "<", np.int8(25))],
        [[("n", "=", 3)], [("word", "!=", "b"), ("day", ">=", datetime.date(2020, 1, 20))]],
        [("n", "not in", np.arange(5, 25))],
        [("n", ">", 99)],
        pc.field("word").is_null() | (pc.field("at", "x") > 13),
    ],
)
def test_filters_keep_the_rows_that_pyarrow_keeps(path, filters, monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_ROWS", 4)
    expected = pq.read_table(path, filters=filters)
    assert_same(list(fl.ParquetDataset(path, filters=filters)), list(fl.Dataset.from_tensor_slices(expected)))
    ds = fl.ParquetDataset(path, ["n"], filters=filters, with_keys=True)
    assert list(pickle.loads(pickle.dumps(ds))) == [(f"{path}:{n + 1}", {"n": n}) for n in expected["n"].to_pylist()]
    fl.testing.assert_resumable(ds)
    lanes = fl.Dataset.from_lanes(lambda lane: lane.share(ds.shuffle_files(0)).map(lambda _, row: row), 4)
    assert sorted(numbers(lanes)) == expected["n"].to_pylist()


def test_row_groups_that_cannot_match_are_not_read(path):
    data = bytearray(path.read_bytes())
    data[data.index(np.int64([14, 15]).tobytes())] ^= 1
    path.write_bytes(data)
    ds = fl.ParquetDataset(path, filters=[[("n", "<", 2)], [("n", ">", 27)]])
    assert numbers(ds) == sorted(numbers(ds.shuffle_files(0))) == [0, 1, 28, 29]
    with pytest.raises(fl.DataLossError, match="row group 1"):
        list(fl.ParquetDataset(path, filters=[("n", ">", 18)]))


@pytest.mark.skipif(pa.cpp_version_info.major < 21, reason="older versions cannot write them")
def test_string_views_are_filtered(path):
    pq.write_table(pa.table({"n": [1, 2], "s": pa.array(["a", "b"], pa.string_view())}), path)
    assert list(fl.ParquetDataset(path, filters=[("n", "=", 2)])) == [{"n": 2, "s": "b"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"filters": "n > 3"}, "list of conditions"),
        ({"filters": [("n", "~", 3)]}, "not a valid operator"),
        ({"filters": pc.field(0) > 1}, "must name its columns"),
        ({"filters": [("m", ">", 3)]}, r"does not fit .*data.parquet: No match for .*\(m\).*n: int64"),
        ({"filters": [("word", ">", 3)], "on_corrupt": "skip"}, "does not fit .*word: string"),
        ({"partitioning": "directory"}, '"hive"'),
        ({"int96_unit": "D"}, "int96_unit must be"),
    ],
)
def test_wrong_arguments(path, arguments, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(fl.ParquetDataset(path, **arguments))


@pytest.mark.parametrize("make", [lambda values: [("n", "in", values)], lambda values: pc.field("n").isin(values)])
def test_a_checkpoint_refuses_other_filters(path, make):
    values = np.arange(2000)
    state = iter(fl.ParquetDataset(path, filters=make(values))).state_dict()
    iter(fl.ParquetDataset(path, filters=make(values.copy()))).load_state_dict(state)
    with pytest.raises(fl.CheckpointError, match="filters"):
        iter(fl.ParquetDataset(path, filters=make(np.where(values == 15, 0, values)))).load_state_dict(state)


def test_hive_folders_are_columns(tmp_path):
    table = pa.table({"n": range(5), "year": [2023, 2024, 2024, 2024, None], "city": ["a/b", "7", "é", "7", "a/b"]})
    pq.write_to_dataset(table, tmp_path, ["year", "city"])
    ds = fl.ParquetDataset(tmp_path, partitioning="hive")
    assert sorted(ds, key=lambda row: row["n"]) == table.to_pylist()
    assert [spec.dtype for spec in ds.element_spec.values()] == [np.int64, np.int32, str]
    assert len(ds) == 5
    fl.testing.assert_resumable(ds)
    assert list(fl.ParquetDataset(tmp_path, ["year"], partitioning="hive").take(3)) == [
        {"year": 2023},
        *[{"year": 2024}] * 2,
    ]
    assert all(list(row) == ["n"] for row in fl.ParquetDataset(tmp_path))

    next((tmp_path / "year=2024" / "city=%C3%A9").iterdir()).write_bytes(b"never opened")
    some = fl.ParquetDataset(tmp_path, ["n"], partitioning="hive", filters=[("city", "=", "7"), ("n", ">", 1)])
    assert list(some) == list(some.shuffle_files(0)) == [{"n": 3}]
    assert numbers(fl.ParquetDataset(tmp_path, partitioning="hive", filters=pc.field("year").is_null())) == [4]


@pytest.mark.parametrize("options", [{"columns": ["year"]}, {"filters": [("year", "=", 2024)]}])
def test_asking_for_a_folders_column_names_partitioning(tmp_path, options):
    pq.write_to_dataset(pa.table({"n": [1], "year": [2024]}), tmp_path, ["year"])
    with pytest.raises(fl.InvalidArgumentError, match=r"""Pass partitioning="hive" to get \['year'\]"""):
        list(fl.ParquetDataset(tmp_path, **options))


def test_the_length_comes_from_the_footers(path, tmp_path):
    ds = fl.ParquetDataset([path, path])
    assert [len(ds), len(ds.shuffle_files().shuffle(5).batch(8)), len(ds.skip(31).take(99)), len(ds + ds)] == [
        60,
        8,
        29,
        120,
    ]
    assert len(fl.ParquetDataset(fl.Dataset.list_files(path))) == 30
    assert len(fl.Dataset.zip(ds.assert_cardinality(60), ds.skip(1))) == 59
    assert ds.repeat().cardinality() == fl.INFINITE
    generated = fl.ParquetDataset(fl.Dataset.from_generator(lambda: [path]))
    filtered, skipping = fl.ParquetDataset(path, filters=[("n", ">", 0)]), fl.ParquetDataset(path, on_corrupt="skip")
    assert {one.cardinality() for one in (generated, filtered, skipping, ds.filter(bool))} == {fl.UNKNOWN}
    pq.write_table(TABLE[:7], path)
    assert len(ds) == 14

    (tmp_path / "bad").write_bytes(b"PAR1")
    ds, rows = fl.ParquetDataset([path, tmp_path / "bad"]), []
    assert len(ds.batch(2).take(3)) == 3
    for use in len, rows.extend:
        with pytest.raises(fl.DataLossError, match="bad: it is cut short"):
            use(ds)
    assert len(rows) == 7


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [None, x], lambda x: {"until": [x]}])
@pytest.mark.parametrize("year", [9999, 1])
def test_an_int96_date_never_wraps_around(path, wrap, year):
    dates = [datetime.datetime(2262, 1, 1), None, datetime.datetime(year, 12, 31)]
    table = pa.table({"n": range(3), "when": list(map(wrap, dates))})
    pq.write_table(table, path, 2, use_deprecated_int96_timestamps=True, store_schema=False)
    rows = []
    with pytest.raises(fl.InvalidArgumentError, match=f"record 3: column 'when' .*{year}-12-31.*Pass int96_unit='us'"):
        rows.extend(fl.ParquetDataset(path, on_corrupt="skip"))
    assert numbers(rows) == [0, 1] and "2262-01-01T00:00:00.000000000" in repr(rows[0])
    assert numbers(fl.ParquetDataset(path, ["n"])) == [0, 1, 2]
    assert_same(list(fl.ParquetDataset(path, int96_unit="us")), list(fl.Dataset.from_tensor_slices(table)))


def write_encrypted(path, plaintext_footer):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def __init__(self, _):
            super().__init__()

        def wrap_key(self, key, _):
            return base64.b64encode(key)

    setup = encryption.EncryptionConfiguration("f", column_keys={"k": ["word"]}, plaintext_footer=plaintext_footer)
    properties = encryption.CryptoFactory(Keys).file_encryption_properties(encryption.KmsConnectionConfig(), setup)
    pq.write_table(TABLE, path, encryption_properties=properties)


def write_lzo(path):
    pq.write_table(TABLE, path, compression="gzip", store_schema=False)
    # In the footer, a column's codec follows its name.
    path.write_bytes(path.read_bytes().replace(b"\x18\x01n\x15\x04", b"\x18\x01n\x15\x06"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: write_encrypted(path, False), "is encrypted"),
        (lambda path: write_encrypted(path, True), "is encrypted"),
        (write_lzo, "does not support .*LZO"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())), "compressed with gzip"),
        (lambda path: pa.ipc.new_file(path, TABLE.schema).close(), "read it with ArrowDataset"),
    ],
)
@pytest.mark.parametrize("arguments", [{}, {"columns": ["word", "n"]}, {"filters": [("word", "=", "a")]}])
def test_a_sound_file_is_not_called_damaged(path, write, message, arguments):
    write(path)
    with pytest.raises(fl.DataLossError, match=message) as caught:
        list(fl.ParquetDataset(path, **arguments))
    assert "damaged" not in str(caught.value).replace(str(path), "")


def test_the_plain_columns_of_an_encrypted_file_are_read(path):
    write_encrypted(path, plaintext_footer=True)
    assert numbers(fl.ParquetDataset(path, ["n"], filters=[("n", "<", 3)])) == [0, 1, 2]


def test_a_footer_past_arrows_default_limits_is_read(path, monkeypatch):
    monkeypatch.setattr(decoding, "_THRIFT_STRING", 10)
    monkeypatch.setattr(decoding, "_THRIFT_LIST", 2)
    assert numbers(fl.ParquetDataset(path)) == list(range(30))


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(WebServer()) as server:
        yield server


def serve_wide_table(web, path, rows, group):
    table = pa.table({f"c{n}": np.arange(rows) * n for n in range(20)})
    pq.write_table(table, path, group, use_dictionary=False, compression="none", data_page_size=1 << 14)
    web.files["a"] = path.read_bytes()
    return f"{web.url}/a", table


def read_whole(ds):
    with iter(ds.batch(1 << 30)) as batches:
        return pa.table(next(batches))


def bytes_asked(web):
    ranges = [request[2].removeprefix("bytes=").split("-") for request in web.requests]
    return sum(int(last) - int(first) + 1 for first, last in ranges)


@pytest.mark.parametrize("group", [60_000, 1000])
def test_a_remote_file_is_read_in_few_requests_that_overlap(web, path, group):
    url, table = serve_wide_table(web, path, 60_000, group)
    # The first two requests for columns are answered only once both have been made.
    both, large = threading.Barrier(2, timeout=20), iter(range(2))

    def hold(offset):
        if 0 < offset < 8 << 20 and next(large, None) is not None:
            both.wait()

    web.fault = hold
    assert read_whole(fl.ParquetDataset(url)) == table
    assert len(web.requests) <= 8 and bytes_asked(web) < 1.05 * len(web.files["a"])


def test_a_large_remote_row_group_is_fetched_in_stripes_and_only_its_wanted_columns(web, path, monkeypatch):
    for name in "_LARGEST_REQUEST", "_STRIPE_BYTES", "_FIRST_AHEAD":
        monkeypatch.setattr(fetching, name, 1 << 19)
    monkeypatch.setattr(fetching, "allowance_ahead", lambda file: 0)
    monkeypatch.setattr(fetching, "_SMALLEST_SLICE", 1 << 16)
    monkeypatch.setattr(decoding, "_READ_BYTES", 1 << 14)
    url, table = serve_wide_table(web, path, 100_000, 100_000)
    ds, wanted_bytes = fl.ParquetDataset(url, ["c9", "c2", "c3", "c19"]), len(web.files["a"]) / 5
    assert read_whole(ds) == table.select(["c9", "c2", "c3", "c19"])
    assert bytes_asked(web) < 1.1 * wanted_bytes
    web.requests.clear()
    assert ds.take(1).get_single_element()["c2"] == 0
    assert bytes_asked(web) < wanted_bytes / 2


def test_a_failing_server_is_not_taken_for_damage(web, path):
    url, _ = serve_wide_table(web, path, 60_000, 60_000)
    web.fault = lambda offset: 403 if 1 << 20 < offset < 8 << 20 else None
    with pytest.raises(fl.RemoteFileError):
        read_whole(fl.ParquetDataset(url, on_corrupt="skip"))
