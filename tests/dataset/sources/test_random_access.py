import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remote_servers import WebServer, serving
from shards import plain, values, write_shards

import feedline as fl
from feedline.formats.records import random_access
from feedline.formats.records.stream_format import StreamFormat
from feedline.formats.storage import store as stores
from feedline.testing import assert_resumable

D = fl.Dataset


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "feedline" / "indexes"


@pytest.fixture
def scans(monkeypatch):
    """The files that were scanned to build an index."""
    paths, scan = [], StreamFormat.record_ends
    monkeypatch.setattr(StreamFormat, "record_ends", lambda kind, path: paths.append(path) or scan(kind, path))
    return paths


def by_index(ds):
    return [ds[i] for i in range(len(ds))]


@settings(max_examples=40)
@given(
    counts=st.lists(st.integers(0, 6), min_size=1, max_size=6), reads=st.sampled_from([None, 2, 3]), keys=st.booleans()
)
def test_positions_are_those_of_reading_in_order(tmp_path_factory, counts, reads, keys):
    paths = write_shards(tmp_path_factory.mktemp("data"), counts)
    ds = fl.TFRecordDataset(paths, index=True, with_keys=keys, num_parallel_reads=reads)
    expected = list(fl.TFRecordDataset(paths, with_keys=keys, num_parallel_reads=reads))
    assert by_index(ds) == list(ds) == expected
    assert list(ds.shuffle(seed=1)) == [expected[i] for i in D.range(len(expected)).shuffle(seed=1)]
    assert_resumable(ds.shuffle(seed=1).shard(2, 1))


@pytest.mark.parametrize("headers", [0, 1, 9])
def test_text_as_people_save_it(tmp_path, headers):
    texts = [
        b"\xef\xbb\xbfa\r\nb\n\nc\rd",
        b"",
        b"e\r\rf\r",
        "g\n\u2028h\n".encode("utf-16"),
        b"last\nwithout end",
        b"\n",
    ]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text)
    options = {"skip_header_lines": headers, "with_keys": True}
    ds, expected = (
        fl.TextLineDataset(tmp_path / "*.txt", index=True, **options),
        list(fl.TextLineDataset(tmp_path / "*.txt", **options)),
    )
    assert by_index(ds) == expected
    assert sorted(ds.repeat(9).shuffle(seed=0)) == sorted(expected * 9)


def test_fixed_length_records_need_no_index_and_a_partial_one_is_an_error(tmp_path, cache_home):
    (tmp_path / "a.bin").write_bytes(b"H" + b"a\0b\0c\0" + b"FF")
    ds = fl.FixedLengthRecordDataset(tmp_path / "a.bin", 2, 1, 2)
    assert (by_index(ds), ds[-1], cache_home.exists()) == ([b"a\0", b"b\0", b"c\0"], b"c\0", False)
    (tmp_path / "a.bin").write_bytes(b"H" + b"a\0b\0c" + b"FF")
    it = iter(ds.skip(1))
    assert next(it) == b"b\0"
    with pytest.raises(fl.DataLossError, match=r"a\.bin, record 3"):
        next(it)


def test_an_index_is_built_once_and_again_when_stale_or_damaged(tmp_path, scans):
    def build():
        return values(fl.TFRecordDataset(tmp_path / "data", index=True, index_dir=tmp_path / "indexes"))

    write_shards(tmp_path / "data", [3, 4])
    ds = build()
    assert (scans, len(ds), len(build()), len(scans)) == (scans, 7, 7, 2)
    write_shards(tmp_path / "data", [5, 4])
    assert by_index(ds) == by_index(pickle.loads(pickle.dumps(ds))) == list(range(9))
    assert len(scans) == 4
    for damage in (
        lambda data: data[:-1],
        lambda data: data[:-9] + b"\1" + data[-8:],
        lambda data: b"",
        lambda data: data[:16] + b"\7" + data[17:],
    ):
        for index in (tmp_path / "indexes").iterdir():
            index.write_bytes(damage(index.read_bytes()))
        assert list(build().skip(1)) == list(range(1, 9))


def test_offsets_beyond_the_memory_budget_are_read_from_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(random_access, "_OFFSETS_HELD", 10)
    assert sorted(values(fl.TFRecordDataset(write_shards(tmp_path, [8, 30]), index=True).shuffle())) == list(range(38))


def test_an_index_that_cannot_be_written_is_still_used(tmp_path, caplog):
    paths = write_shards(tmp_path, [3])
    assert values(fl.TFRecordDataset(paths, index=True, index_dir=f"{paths[0]}/below-a-file"))[2] == 2
    assert "index_dir" in caplog.text


@pytest.mark.parametrize("name", ["part-0000.tfrecord.idx", "part-0000.idx"])
def test_a_dali_index_is_used_unless_it_is_stale(tmp_path, scans, name):
    (path,) = write_shards(tmp_path, [6])
    size = os.path.getsize(path) // 6
    (tmp_path / name).write_text("".join(f"{row * size} {size}\n" for row in range(6)))
    assert (by_index(values(fl.TFRecordDataset(path, index=True))), scans) == (list(range(6)), [])
    (tmp_path / name).write_text("".join(f"{row * 2 * size} {2 * size}\n" for row in range(3)))
    assert len(fl.TFRecordDataset(path, index=True, index_dir=tmp_path / "other")) == 6


def test_damage_found_by_position_names_the_record(tmp_path):
    (path,) = write_shards(tmp_path, [50])
    ds = values(fl.TFRecordDataset(path, index=True))
    assert len(ds) == 50
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(status.st_size // 50 * 30 + 14)
        file.write(b"\xff")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    it = iter(ds.skip(1))
    assert list(islice(it, 29)) == list(range(1, 30))
    with pytest.raises(fl.DataLossError, match=r"part-0000\.tfrecord, record 31 is"):
        next(it)


def test_what_has_no_random_access_says_so(tmp_path):
    paths = write_shards(tmp_path, [3], "GZIP")
    streams = [fl.TFRecordDataset(paths), D.range(5).filter(bool), D.range(5).shuffle(2, 0), D.range(5).ignore_errors()]
    streams.append(fl.TFRecordDataset(paths, index=True, on_corrupt="skip"))
    advice = ["index=True", "before filter", "before shuffle", "before ignore_errors", "on_corrupt", "repeat", "take"]
    for ds, fix in zip([*streams, D.range(5).repeat(), D.counter()], advice, strict=True):
        with pytest.raises(fl.InvalidArgumentError, match=f"{fix}.*buffer_size"):
            ds.shuffle()
    for ds in streams:
        with pytest.raises(TypeError, match="no random access"):
            ds[0]
    with pytest.raises(fl.InvalidArgumentError, match="no seed"):
        D.range(5).shuffle()[0]
    with pytest.raises(fl.InvalidArgumentError, match="compressed with GZIP"):
        len(fl.TFRecordDataset(paths, index=True))


def test_listed_files_may_be_shuffled_or_sharded_first(tmp_path):
    write_shards(tmp_path / "data", [1, 2, 3, 4])
    for names in (D.list_files(tmp_path / "data", seed=1), D.list_files(tmp_path / "data", shuffle=False).shard(2, 1)):
        ds = values(fl.TFRecordDataset(names, index=True)).with_epoch(2)
        assert by_index(ds) == list(ds)


def test_ten_billion_positions_need_no_memory_and_no_replay():
    ds = D.range(10**10).shuffle(seed=0)
    assert len(set(next(iter(ds.batch(1000))).tolist())) == 1000
    with pytest.warns(UserWarning, match="split"):
        tail = ds.skip(10**10 - 5)
    assert plain(tail) == [ds[i] for i in range(-5, 0)]
    assert_resumable(tail)


def test_a_restore_and_a_skip_read_only_what_follows(tmp_path, monkeypatch):
    fetched, fetch = [], random_access.RecordFetcher.fetch
    monkeypatch.setattr(
        random_access.RecordFetcher, "fetch", lambda self, files, rows: fetched.extend(rows) or fetch(self, files, rows)
    )
    ds = values(fl.TFRecordDataset(write_shards(tmp_path, [500, 300]), index=True)).shuffle(seed=0).shard(8, 3)
    first, second = iter(ds), iter(ds)
    list(islice(first, 90))
    fetched.clear()
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == len(fetched) == 10


SHUFFLE_MANY = """
import resource, sys, numpy as np, feedline as fl
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
ds = fl.TextLineDataset(sys.argv[1], index=True, index_dir=sys.argv[2]).shuffle(seed=0).batch(4096)
assert (np.sort(np.concatenate([batch.astype(int) for batch in ds])) == np.arange(40_000)).all()
"""


def test_ranks_index_and_shuffle_two_thousand_files_at_once_with_few_open(tmp_path):
    (tmp_path / "data").mkdir()
    for number, lines in enumerate(np.arange(40_000).reshape(2000, -1).tolist()):
        (tmp_path / "data" / f"{number}.txt").write_text("".join(f"{line}\n" for line in lines))
    command = [sys.executable, "-c", SHUFFLE_MANY, tmp_path / "data", tmp_path / "indexes"]
    assert [rank.wait() for rank in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    assert len(os.listdir(tmp_path / "indexes")) == 2000


def test_a_rewritten_file_is_indexed_again_between_epochs_and_refused_within_one(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("aaa\nbbb\n")
    it = iter(fl.TextLineDataset(path, index=True).shuffle(seed=0))
    next(it)
    path.write_text("1234567890\n12345\n")
    with pytest.raises(fl.DataLossError, match="has changed"):
        next(it)
    it.next_epoch()
    assert sorted(it) == ["12345", "1234567890"]
    it.load_state_dict(it.state_dict())


def test_a_large_split_by_position_has_the_members_of_a_streamed_one():
    parts = [ds.split([0.001, 0.999])[0] for ds in (D.range(100_000), D.range(100_000).take_while(lambda _: True))]
    assert sorted(parts[0].shuffle()) == list(parts[1])


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(stores, "_FIRST_PAUSE_SECONDS", 0.0001)
    with serving(WebServer()) as server:
        yield server


@pytest.mark.parametrize("plain_server", [False, True])
def test_two_versions_of_a_remote_file_are_never_mixed(web, monkeypatch, plain_server):
    monkeypatch.setattr(random_access, "_FILES_KEPT_OPEN", 0)
    web.ranges = web.lengths = not plain_server
    web.files["lines"] = b"old\n" * 50
    it = iter(fl.TextLineDataset(f"{web.url}/lines", index=True).shuffle(seed=0))
    assert next(it) == "old"
    web.files["lines"] = b"new\n" * 50
    with pytest.raises(fl.DataLossError, match="has changed"):
        list(it)
    it.next_epoch()
    assert list(it) == ["new"] * 50


def test_reads_by_position_in_one_remote_file_overlap(web):
    lines = [f"{number:04999}" for number in range(400)]  # A small file would come whole, in one request.
    web.files["lines"] = "".join(f"{line}\n" for line in lines).encode()
    ds = fl.TextLineDataset(f"{web.url}/lines", index=True)
    assert len(ds) == 400
    waiting, most = set(), []

    def slowly(offset):
        waiting.add(offset)
        most.append(len(waiting))
        threading.Event().wait(0.02)
        waiting.discard(offset)

    web.fault = slowly
    assert list(ds.shard(2, 0).shuffle(seed=0)) == list(D.from_sequence(lines[::2]).shuffle(seed=0))
    assert max(most) >= 4


def test_indexing_looks_at_few_of_many_files_and_notices_changes(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number:02}.txt" for number in range(40)]
    for number, path in enumerate(paths):
        path.write_text(f"{number}\n")
    ds, few = fl.TextLineDataset(paths, index=True), fl.TextLineDataset(paths[:3], index=True)
    monkeypatch.setattr("feedline.iterators.indexing._PAUSE_FOR_EACH_LOOK", 1e9)
    files, looks, stat = os.listdir("/dev/fd"), [], os.stat
    assert (ds[0], ds[1], few[1], few[2]) == ("0", "1", "1", "2")
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *arguments, **options: looks.append(1) or stat(*arguments, **options))
        assert [ds[i] for i in range(40)] == list(map(str, range(40)))
    assert len(looks) <= 40 and len(os.listdir("/dev/fd")) <= len(files)
    paths[0].write_text("a\nb\n")
    assert (few[2], ds[0], ds[1], ds[2]) == ("1", "a", "b", "1")
    paths[5].write_text("c\nd\n")
    assert ds[41] == "39"
    paths[5].write_text("5\n")
    assert len(ds) == 41 and ds[10] == "9"
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ds.__getitem__, range(41))) == list(ds)


def test_a_remote_index_folder_that_refuses_is_done_without(tmp_path, web, caplog):
    web.fault = lambda offset: 403
    ds = fl.TFRecordDataset(write_shards(tmp_path, [3]), index=True, index_dir=f"{web.url}/indexes")
    assert by_index(values(ds)) == [0, 1, 2]
    assert "index_dir" in caplog.text


def test_a_remote_index_that_goes_out_of_reach_is_built_again(tmp_path, web):
    ds = fl.TFRecordDataset(write_shards(tmp_path, [3]), index=True, index_dir=f"{web.url}/indexes")
    assert len(ds) == 3
    web.fault = lambda offset: 503
    assert by_index(values(ds)) == [0, 1, 2]


def test_a_file_saved_again_in_another_encoding_and_indexed_by_another_rank(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("a\nb\n")
    ds = fl.TextLineDataset(path, index=True)
    assert by_index(ds) == ["a", "b"]
    path.write_text("c\nd\n", "utf-16")
    assert len(fl.TextLineDataset(path, index=True)) == 2
    assert list(ds.skip(1)) == ["d"]


def test_a_file_removed_within_an_epoch_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(random_access, "_FILES_KEPT_OPEN", 0)
    (path,) = write_shards(tmp_path, [50])
    it = iter(fl.TFRecordDataset(path, index=True).shuffle(seed=0))
    next(it)
    os.remove(path)
    with pytest.raises(fl.InvalidArgumentError, match=r"part-0000\.tfrecord' does not exist"):
        list(it)
