"""Shares of file sources, and `shuffle_files`."""

import gzip
import json
import os
import tempfile
from collections import Counter
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from remote_servers import WebServer, serving

import feedline as fl
from feedline._dataset import _dataset
from feedline._sources.file_shares import _route, read_factor, share_of_files

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def share(ds, index, count):
    return _dataset(share_of_files(ds._plan, index, count), ds._epoch)


def shares(ds, count):
    return [share(ds, index, count) for index in range(count)]


def outcome(*datasets):
    """What they give together, and how many pieces of damage they skip."""
    elements, dropped = Counter(), 0
    for ds in datasets:
        with ds._elements() as it:
            elements.update(map(repr, it))
            dropped += sum(stage["dropped"] for stage in it.stats())
    return elements, dropped


def write(path, kind, ids, group=7):
    """Writes records that hold `ids`, and returns the function that opens such files."""
    rows = [{"id": id, "text": "x" * (id % 23)} for id in ids]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows, pa.schema({"id": pa.int64(), "text": pa.string()})), path, group)
        return fl.ParquetDataset
    if kind == "tfrecord":
        with fl.TFRecordWriter(path) as writer:
            for id in ids:
                writer.write(b"%d" % id)
        return fl.TFRecordDataset
    if kind.startswith("fixed"):
        data = b"head." + b"".join(b"%06d" % id for id in ids) + b"the footer"
    elif kind == "csv":
        data = ("id,text\n" + "".join(f'{row["id"]},"a\n{row["text"]}"\n' for row in rows)).encode()
    else:
        data = "".join(json.dumps(row) + "\n" * (1 + row["id"] % 2) for row in rows).encode()
    Path(path).write_bytes(gzip.compress(data) if kind.endswith("gz") else data)
    if kind.startswith("fixed"):
        return lambda paths, **options: fl.FixedLengthRecordDataset(paths, 6, 5, 10, **options)
    return fl.CsvDataset if kind == "csv" else fl.JsonLinesDataset


def corpus(folder, kind, lengths, group=7, **options):
    paths = [Path(folder) / f"{number}.{kind}" for number in range(len(lengths))]
    for number, (path, length) in enumerate(zip(paths, lengths, strict=True)):
        source = write(path, kind, range(10_000 * number, 10_000 * number + length), group)
    return source(paths, **options)


def ids(ds):
    return [int(row["id"]) for row in ds._elements()]


KINDS = ["jsonl", "jsonl.gz", "parquet", "csv", "tfrecord", "fixed", "fixed.gz"]


@settings(max_examples=settings().max_examples // 3)
@given(
    kind=st.sampled_from(KINDS),
    lengths=st.lists(st.sampled_from([0, 1, 2, 9, 60]), min_size=1, max_size=11),
    count=st.integers(1, 9),
    seed=st.sampled_from([None, 0, 1]),
    options=st.fixed_dictionaries({"with_keys": st.booleans(), "num_parallel_reads": st.sampled_from([None, 3])}),
)
def test_shares_are_disjoint_and_cover(kind, lengths, count, seed, options):
    with tempfile.TemporaryDirectory() as folder:
        source = corpus(folder, kind, lengths, **options)
        ds = source if seed is None else source.shuffle_files(seed).with_epoch(seed)
        assert outcome(*shares(ds, count)) == outcome(ds) == outcome(source)


@given(
    pieces=st.lists(st.sampled_from(["\n", "\r", "\r\n", "a", "bc", " ", "\u0a0a", "\u0d0a", "long" * 4]), max_size=25),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030", None]),
    tail=st.sampled_from([b"", b"\xff", b"\n"]),
    headers=st.integers(0, 3),
    count=st.sampled_from([2, 3, 7, 40]),
)
def test_text_is_cut_at_any_byte(pieces, encoding, tail, headers, count):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.txt")).write_bytes("".join(pieces).encode(encoding or "utf-8-sig") + tail)
        ds = fl.TextLineDataset(
            path, encoding=encoding, skip_header_lines=headers, on_corrupt="skip", max_record_bytes=14
        )
        assert [line for part in shares(ds, count) for line in part] == list(ds)
        assert outcome(*shares(ds, count)) == outcome(ds)


def test_lines_longer_than_a_share_or_a_read(tmp_path):
    lines = [f"{n}" + "x" * size for n, size in enumerate([9000, 5, 300_000, 0, 70_000, 4096, 3])]
    (tmp_path / "a.txt").write_text("\r\n".join(lines))
    for headers in 0, 1, 3:
        ds = fl.TextLineDataset(tmp_path / "a.txt", skip_header_lines=headers)
        assert [line for part in shares(ds, 50) for line in part] == lines[headers:]


@pytest.mark.parametrize(("kind", "reads"), [*((kind, None) for kind in KINDS), ("jsonl", 2), ("parquet", 2)])
def test_resumable(tmp_path, kind, reads):
    source = corpus(tmp_path, kind, [18, 0, 3], group=4, num_parallel_reads=reads)
    fl.testing.assert_resumable(share(source.shuffle_files(seed=1), 1, 3).repeat(2))
    fl.testing.assert_resumable(source.shuffle_files(), max_elements=5)


def test_resumable_across_many_files(tmp_path):
    source = corpus(tmp_path, "parquet", [2] * 20, group=1, with_keys=True)
    fl.testing.assert_resumable(share(source.shuffle_files(seed=1), 0, 2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lengths", [[8000], [7000, 20, 900]])
def test_shares_are_about_equal(tmp_path, kind, lengths):
    source = corpus(tmp_path, kind, lengths, group=3000)
    counts = [outcome(part)[0].total() for part in shares(source.shuffle_files(seed=0), 5)]
    assert max(counts) < 1.25 * min(counts)


def test_shuffle_files_gives_whole_files_in_a_new_order_for_each_pass_and_epoch(tmp_path):
    ds = corpus(tmp_path, "jsonl", [2] * 12).shuffle_files(seed=0)
    both, later = ids(ds.repeat(2)), ids(ds.with_epoch(1))
    assert both[:24] == ids(ds)
    assert len({tuple(both[:24]), tuple(both[24:]), tuple(later), tuple(sorted(later))}) == 4
    assert both[1::2] == [id + 1 for id in both[::2]]
    with pytest.raises(fl.InvalidArgumentError, match="shuffle_files without a seed"):
        fl.JsonLinesDataset(tmp_path).shuffle_files().shard(2, 0)


def test_shuffle_files_mixes_the_row_groups_of_parquet_files(tmp_path):
    found = ids(corpus(tmp_path, "parquet", [40, 40], group=4).shuffle_files(seed=0))
    assert all(found[n : n + 4] == list(range(found[n], found[n] + 4)) for n in range(0, 80, 4))
    assert len(list(groupby(id // 10_000 for id in found))) > 4


def test_paths_may_be_a_dataset_or_fed(tmp_path):
    expected = outcome(corpus(tmp_path, "jsonl", [5, 20, 3]))
    listed = fl.Dataset.list_files(tmp_path, seed=1)
    assert outcome(*shares(fl.JsonLinesDataset(listed.filter(bool)).shuffle_files(seed=0), 4)) == expected
    names = fl.placeholder(str)
    it = share(fl.JsonLinesDataset(names).shuffle_files(seed=0), 0, 1).make_initializable_iterator()
    it.initialize({names: str(tmp_path)})
    assert Counter(map(repr, it)) == expected[0]
    with pytest.raises(fl.InvalidArgumentError, match="Put repeat after shuffle_files"):
        fl.JsonLinesDataset(listed.repeat()).shuffle_files()


def test_only_maps_and_filters_may_follow(tmp_path):
    source = corpus(tmp_path, "jsonl", [40])
    ds = source.map(lambda row: row["id"], 2).prefetch().filter(lambda id: id % 3)
    assert outcome(*shares(ds, 3)) == outcome(ds)
    endless = fl.JsonLinesDataset(fl.Dataset.list_files(tmp_path).repeat())
    for other in source.take(3), source.enumerate(), source.shuffle(4).map(len), fl.Dataset.range(3), endless:
        assert share_of_files(other._plan, 0, 2) is None


def test_random_map_draws_anew_in_each_share(tmp_path):
    ds = corpus(tmp_path, "jsonl", [40]).random_map(lambda _, rng: rng.random(), seed=0)
    assert len(outcome(*shares(ds, 4))[0]) == 40


def test_errors_in_an_entered_file_give_the_byte(tmp_path):
    good = b'{"id": 1}\n' * 50
    for number, bad in enumerate([b"{oops\n", b"\xff\n", b'{"id": 0}\n']):
        (path := tmp_path / f"{number}.jsonl").write_bytes(good + b"\n" + bad + good[:100])
        ds = fl.JsonLinesDataset(path).map(lambda row: 1 // row["id"])
        with pytest.raises((fl.DataLossError, ZeroDivisionError), match=r"jsonl, line at byte 501\b"):
            list(share(ds, 1, 2))
        with pytest.raises((fl.DataLossError, ZeroDivisionError), match=r"jsonl, line 52\b"):
            list(share(ds, 0, 1))


@pytest.mark.parametrize("kind", KINDS)
def test_damage_is_raised_or_counted_once(tmp_path, kind):
    source = write(path := tmp_path / f"a.{kind}", kind, range(300))
    path.write_bytes(path.read_bytes()[:-3])
    skipping = source(path, on_corrupt="skip")
    assert outcome(*shares(skipping, 4)) == outcome(*shares(skipping.shuffle_files(0), 4)) == outcome(skipping)
    assert outcome(skipping)[1] == 1
    with pytest.raises(fl.DataLossError, match=path.name):
        outcome(*shares(source(path), 4))


def test_a_damaged_row_group_that_is_shared(tmp_path):
    pq.write_table(pa.table({"id": range(900)}), path := tmp_path / "a.parquet", 300, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(1).column(0).data_page_offset - 9] ^= 1
    path.write_bytes(data)
    ds = fl.ParquetDataset(path, on_corrupt="skip")
    assert outcome(*shares(ds, 7)) == outcome(ds) == (outcome(ds)[0], 1)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_a_file_whose_size_has_changed_is_an_error(tmp_path, kind):
    ds = share(corpus(tmp_path, kind, [20, 20, 20], on_corrupt="skip").shuffle_files(seed=0), 1, 2).repeat()
    it = iter(ds)
    before = it.state_dict()
    for number in range(3):
        write(tmp_path / f"{number}.{kind}", kind, range(200))
    with pytest.raises(fl.DataLossError, match="when the files were divided"):
        next(it)
    assert it.state_dict() == before
    with pytest.raises(fl.CheckpointError):
        iter(ds).load_state_dict(before)


def test_a_restore_notices_other_sizes_of_files_that_no_list_names(tmp_path):
    corpus(tmp_path, "jsonl", [20, 20])
    ds = share(fl.JsonLinesDataset(fl.Dataset.from_sequence(sorted(map(str, tmp_path.iterdir())))), 0, 3)
    next(it := iter(ds))
    write(tmp_path / "1.jsonl", "jsonl", range(30))
    with pytest.raises(fl.CheckpointError, match="name or size has changed"):
        iter(ds).load_state_dict(it.state_dict())


def test_many_shares_measure_each_file_once(tmp_path, monkeypatch):
    ds = fl.Dataset.zip(*shares(corpus(tmp_path, "jsonl", [3] * 200).shuffle_files(seed=0), 16))
    measured, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: (measured.append(path), stat(path, **options))[1])
    next(iter(ds))
    assert 200 <= len(measured) < 2 * 200 + 50


def bytes_served(server):
    ranges = [(name, *map(int, wanted[6:].split("-"))) for _, name, wanted, _ in server.requests]
    server.requests.clear()
    return sum(min(last + 1, len(server.files[name])) - first for name, first, last in ranges)


@pytest.mark.parametrize("kind", ["txt", "parquet", "shuffled"])
def test_remote_shares_fetch_little_more_than_their_own_and_a_restore_seeks(tmp_path, kind):
    lines = [np.random.default_rng(n).bytes(1000).hex() for n in range(6000)]
    if kind == "txt":
        (tmp_path / "a").write_text("\n".join(lines))
    else:
        pq.write_table(pa.table({"line": lines}), tmp_path / "a", 100, write_statistics=False)
    with serving(WebServer()) as server:
        server.files["a"] = data = (tmp_path / "a").read_bytes()
        url = f"{server.url}/a"
        source = fl.TextLineDataset(url) if kind == "txt" else fl.ParquetDataset(url)
        ds = (source.shuffle_files(0) if kind == "shuffled" else source).map(
            lambda x: x if kind == "txt" else x["line"]
        )
        found, order = [], {line: number for number, line in enumerate(lines)}
        for part in shares(ds, 4):
            found += part
            assert bytes_served(server) < 1.1 * len(data) / 4
        assert (sorted(found, key=order.get) if kind == "shuffled" else found) == lines
        with (part := share(ds, 2, 4))._elements() as it:
            states = [it.state_dict() for _ in it]
        assert len(json.dumps(states[-9]["cursor"], separators=(",", ":"))) < 110
        bytes_served(server)
        (it := iter(part)).load_state_dict(states[-9])
        assert len(list(islice(it, 20))) == 8
        assert bytes_served(server) < len(data) / 25


@given(st.lists(st.integers(0, 3) | st.integers(0, 5000), min_size=1, max_size=60), st.integers(1, 12))
def test_each_byte_is_in_one_share_and_files_keep_their_order(sizes, count):
    source, covered = fl.TextLineDataset(__file__)._plan, [[] for _ in sizes]
    for index in range(count):
        route, length = _route(source, sizes, np.array(sizes), None, index, count), 0
        assert route.files.tolist() == sorted(route.files)
        for turn, file in enumerate(route.files):
            _, start, stop, *_ = route.parts.get(turn, (None, 0, sizes[file]))
            covered[file].append((start, stop))
            length += stop - start
        assert abs(length - sum(sizes) / count) <= sum(sizes) / count / 16 + 1
    for size, spans in zip(sizes, covered, strict=True):
        assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]
        assert len(spans) == len(set(spans)) > 0


def test_read_factor(tmp_path):
    def factor(kind, lengths, **options):
        (folder := tmp_path / f"{len(os.listdir(tmp_path))}").mkdir()
        source = corpus(folder, kind, lengths, **options)
        return [read_factor(ds.map(len)._plan, range(1, 16, 4), 16) for ds in (source, source.shuffle_files(0))]

    assert factor("jsonl", [500]) == pytest.approx([1, 1], abs=0.01)
    assert factor("jsonl.gz", [500]) == factor("jsonl", [500], with_keys=True) == [16, 16]
    assert max(factor("jsonl.gz", [5] * 165)) < 1.2
    assert max(factor("parquet", [2000], group=10)) < 1.1
    assert min(factor("parquet", [2000], group=2000)) > 7
    assert read_factor(fl.Dataset.range(3).filter(bool)._plan, [0], 16) == 16


@pytest.mark.parametrize("shuffled", ["shuffle_files", "list_files"])
def test_an_endless_repeat_goes_on_past_passes_in_which_the_share_is_empty(tmp_path, shuffled):
    files = corpus(tmp_path, "jsonl", [1, 2, 1]).shuffle_files(seed=0)
    if shuffled == "list_files":
        files = fl.JsonLinesDataset(fl.Dataset.list_files(tmp_path, seed=0))
    lengths = [[len(ids(part.repeat(passes))) for passes in range(5)] for part in shares(files, 6)]
    gapped = [index for index, row in enumerate(lengths) if row[-1] and len(set(row)) < len(row)]
    assert gapped
    for index in gapped:
        expected = ids(share(files, index, 6).repeat(20))
        assert ids(share(files, index, 6).repeat().take(len(expected))) == expected
    fl.testing.assert_resumable(share(files, gapped[0], 6).repeat().take(4))


@pytest.mark.filterwarnings("ignore:.*lanes")
def test_a_share_that_is_empty_in_every_pass(tmp_path):
    def first(make_lane, count=2):
        return [row["id"] for row in islice(fl.Dataset.from_lanes(make_lane, count), 4)]

    files = corpus(tmp_path, "jsonl", [1])
    assert first(lambda lane: lane.share(files).repeat()) == [0] * 4
    files = files.shuffle_files(seed=0)
    with pytest.raises(fl.InvalidArgumentError, match="Use fewer lanes, or put repeat inside"):
        first(lambda lane: lane.share(files).repeat())
    assert first(lambda lane: lane.share(files).repeat(), 1) == [0] * 4
    assert first(lambda lane: lane.share(files.repeat())) == [0] * 4
