"""`cloud_reader` against a real etcd, with trainers in this process."""

import gzip
import inspect
import itertools
import json
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from etcd_server import EtcdServer
from hypothesis import given, settings
from hypothesis import strategies as st
from recordio_writer import write_recordio
from remote_servers import WebServer, free_port, serving

import feedline as fl
from feedline.reader import batch, buffered, firstn, shuffle
from feedline.reader._cloud import cloud_reader

ALL = list(range(120))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        yield server.url


@pytest.fixture
def paths(tmp_path):
    """Three files of four chunks."""
    parts = [map(pickle.dumps, ALL[start : start + 40]) for start in (0, 40, 80)]
    return [write_recordio(tmp_path / f"part-{n}", part, records_per_chunk=10) for n, part in enumerate(parts)]


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def test_each_pass_has_every_record_once(etcd, paths, tmp_path):
    reader = cloud_reader(str(tmp_path / "part-*"), etcd)
    assert [list(reader()) for _ in range(3)] == [ALL] * 3
    assert reader.next_pass == 3
    assert list(inspect.signature(cloud_reader).parameters)[:4] == [
        "paths",
        "etcd_endpoints",
        "timeout_sec",
        "buf_size",
    ]


def test_trainers_share_passes_in_whole_chunks(etcd, paths):
    readers = [cloud_reader(spelling, etcd) for spelling in (paths, ",".join(paths[::-1]), list(map(Path, paths)))]
    everyone = threading.Barrier(3, timeout=60)

    def train(reader):
        iterator = reader()
        first = next(iterator)
        everyone.wait()
        return [first, *iterator], list(reader()), list(reader())

    with ThreadPoolExecutor(3) as pool:
        for shares in zip(*pool.map(train, readers), strict=True):
            assert sorted(itertools.chain(*shares)) == ALL
            assert all(len(share) == 10 * len({number // 10 for number in share}) for share in shares)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(["recordio", "tfrecord", "text", "gzip"]),
    counts=st.lists(st.integers(0, 24), min_size=1, max_size=3),
    task_bytes=st.sampled_from([1, 30, 100, 10_000]),
    turns=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.booleans()), max_size=6),
)
def test_any_joining_and_leaving_delivers_each_record_once(etcd, tmp_path, kind, counts, task_bytes, turns):
    (folder := tmp_path / os.urandom(4).hex()).mkdir()
    files = [[b"%d.%d" % (file, number) for number in range(count)] for file, count in enumerate(counts)]
    options = {"format": kind, "decode": None, "task_bytes": task_bytes}
    for number, records in enumerate(files):
        if kind == "recordio":
            write_recordio(folder / str(number), records, records_per_chunk=3)
        elif kind == "tfrecord":
            with fl.TFRecordWriter(folder / str(number)) as writer:
                list(map(writer.write, records))
        else:
            text = b"\r\n".join([b"title", *records])
            (folder / str(number)).write_bytes(gzip.compress(text) if kind == "gzip" else text)
            options |= {"format": "text", "encoding": None, "skip_header_lines": 1}
    seen, trainers = [], [cloud_reader(folder, etcd, **options)() for _ in range(3)]
    for trainer, count, leaves in turns:
        seen += take(trainers[trainer], count)
        if leaves:
            trainers[trainer].close()
            trainers[trainer] = cloud_reader(folder, etcd, **options)()
    seen += itertools.chain(*trainers)
    assert sorted(seen) == sorted(itertools.chain(*files))


def test_many_files_and_many_cuts(etcd, tmp_path):
    for number in range(70):
        (tmp_path / f"{number:02}").write_text(
            "".join(f"{number}.{line}\n" for line in range(40 if number == 3 else 1))
        )
    reader = cloud_reader(tmp_path, etcd, format="text", task_bytes=6)
    assert list(reader()) == list(reader()) == list(fl.TextLineDataset(tmp_path))


def test_a_job_name_keeps_runs_apart_and_each_reader_counts_its_own_passes(etcd, paths):
    with cloud_reader(paths, etcd, job="a")() as first:
        assert take(first, 15) == ALL[:15]
        assert list(cloud_reader(paths, etcd, job="a/b")()) == ALL
        assert list(cloud_reader(paths[:1], etcd, job="a")()) == ALL[:40]
        assert list(first) == ALL[15:]


def test_a_new_trainer_joins_the_current_pass_and_a_slow_one_keeps_count(etcd, paths, caplog):
    early, slow = cloud_reader(paths, etcd), cloud_reader(paths, etcd)
    assert list(early()) == list(early())
    with early() as third:
        assert take(third, 25) == ALL[:25]
    late = cloud_reader(paths, etcd)
    assert late.next_pass == 2 and list(late()) == ALL[25:]
    assert [len(list(slow())) for _ in range(4)] == [0, 0, 0, 120]
    assert "job=" in caplog.text
    assert list(early()) == [], "it left pass 2, and pass 3 is over too"


def test_a_run_on_a_job_that_was_put_down_starts_with_a_whole_pass(etcd, paths):
    assert list(cloud_reader(paths, etcd, 1)()) == ALL
    while not (again := cloud_reader(paths, etcd, 1)).next_pass:
        time.sleep(0.1)
    assert list(again()) == ALL


@pytest.mark.parametrize("count", [1, 10, 13, 120])
def test_the_sample_in_hand_comes_again_unless_the_trainer_left_in_good_order(etcd, paths, count):
    reader = cloud_reader(paths, etcd)
    take(reader(), count)
    assert list(reader()) == ALL[count - 1 :]
    with pytest.raises(ZeroDivisionError), reader() as iterator:
        len(take(iterator, count)) / 0
    assert list(reader()) == ALL[count - 1 :]
    with reader() as iterator:
        take(iterator, count)
    assert list(reader()) == (ALL[count:] or ALL)


def test_a_slow_trainer_keeps_its_task_and_the_pass_waits_for_it(etcd, paths):
    with cloud_reader(paths, etcd, 1)() as slow, ThreadPoolExecutor(1) as pool:
        assert take(slow, 10) == ALL[:10]
        rest = pool.submit(list, cloud_reader(paths, etcd, 1)())
        with pytest.raises(TimeoutError):
            rest.result(3)
        assert sorted([*slow, *rest.result()]) == ALL[10:]


def test_empty_records_zero_bytes_and_binary_pickles_pass(etcd, tmp_path):
    records = [b"a\0b", b"", b"\0", b"", b"end"]
    assert list(cloud_reader(write_recordio(tmp_path / "raw", records), etcd, decode=None)()) == records
    path = write_recordio(tmp_path / "pickles", [pickle.dumps((np.zeros(3), 0), 5), pickle.dumps(os.getcwd)])
    iterator = cloud_reader(path, etcd)()
    assert next(iterator)[0].tolist() == [0, 0, 0]
    with pytest.raises(fl.InvalidArgumentError, match="refused") as caught:
        next(iterator)
    assert f"{path}, record 2" in str(caught.value.__notes__)


@pytest.mark.parametrize("harm", ["remove", "flip", "shorten"])
def test_a_file_that_cannot_be_read_stops_every_trainer_until_it_is_mended(etcd, paths, harm):
    readers, path, seen = [cloud_reader(paths, etcd) for _ in range(5)], Path(paths[1]), []
    sound = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(sound[:-1] + (b"\xff" if harm == "flip" else b""))
    for reader in readers:
        with pytest.raises(fl.Error, match="part-1"):
            for number in reader():
                seen.append(number)
    assert seen == ALL[: 70 if harm == "flip" else 40]
    path.write_bytes(sound)
    assert seen + list(readers[0]()) == ALL


@pytest.mark.parametrize("bad", [0, 37, 119])
def test_a_record_that_fails_to_decode_is_the_first_that_the_next_trainer_gets(etcd, paths, bad):
    def decode(record):
        return next(number for number in [pickle.loads(record)] if number != bad)

    iterator = cloud_reader(paths, etcd, decode=decode, task_bytes=10_000)()
    assert take(iterator, bad) == ALL[:bad]
    with pytest.raises(RuntimeError):
        next(iterator)
    assert list(cloud_reader(paths, etcd)()) == ALL[bad:]


def test_damage_comes_after_the_good_records_or_is_skipped(etcd, paths, caplog):
    Path(paths[0]).write_bytes(Path(paths[0]).read_bytes()[:-5])
    iterator = cloud_reader(paths, etcd)()
    assert take(iterator, 30) == ALL[:30]
    with pytest.raises(fl.DataLossError, match="part-0, record 31"):
        next(iterator)
    assert list(cloud_reader(paths, etcd, job="skip", on_corrupt="skip")()) == ALL[:30] + ALL[40:]
    assert "part-0" in caplog.text


def test_trainers_with_other_data_are_refused(etcd, paths):
    cloud_reader(paths, etcd)
    write_recordio(paths[2], [pickle.dumps(80)])
    with pytest.raises(fl.FailedPreconditionError, match="job="):
        cloud_reader(paths, etcd)
    assert list(cloud_reader(paths, etcd, job="new")()) == ALL[:81]


def test_decorators_get_whole_passes_and_a_spec_takes_nothing(etcd, paths):
    reader = cloud_reader(paths, etcd)
    assert fl.Dataset.from_reader(reader).map(abs).element_spec.shape == ()
    decorated = batch(buffered(shuffle(reader, 25), 8), 7)
    assert [sorted(itertools.chain(*decorated())) for _ in range(2)] == [ALL] * 2
    assert list(firstn(pickle.loads(pickle.dumps(reader)), 3)()) == ALL[:3]


@pytest.mark.parametrize("count", [1, 6, 11])
def test_what_decorators_held_is_not_lost_when_a_trainer_leaves(etcd, paths, count):
    with batch(buffered(shuffle(cloud_reader(paths, etcd), 10, seed=0), 8), 7)() as iterator:
        seen = list(itertools.chain(*take(iterator, count)))
    assert {*seen, *cloud_reader(paths, etcd)()} == set(ALL)


def test_per_task_work_is_done_only_when_all_of_it_was_used(etcd, paths):
    reader = cloud_reader(paths, etcd, per_task=lambda task: batch(shuffle(task, 100), 4))
    with reader() as iterator:
        batches = take(iterator, 4)
    assert [len(samples) for samples in batches] == [4, 4, 2, 4]
    assert sorted(itertools.chain(*batches[:3], *reader())) == ALL


def test_a_checkpoint_holds_the_pass_and_etcd_the_rest(etcd, paths):
    reader = cloud_reader(paths, etcd)
    with reader() as iterator:
        take(iterator, 13)
        state = json.loads(json.dumps(iterator.state_dict()))
    with cloud_reader(paths, etcd)() as iterator:
        iterator.load_state_dict(state)
        assert take(iterator, 4) == ALL[13:17]
        iterator.load_state_dict(iterator.state_dict())
        assert list(iterator) == ALL[17:]
        iterator.load_state_dict(state)
        assert list(iterator) == []
        iterator.next_epoch()
        assert list(iterator) == ALL
    with shuffle(cloud_reader(paths, etcd, job="b"), 10)() as iterator:
        take(iterator, 90)
        with pytest.raises(fl.CheckpointError, match="kept in etcd"):
            iterator.load_state_dict(iterator.state_dict())


def test_closing_ends_a_wait_and_leaves_no_thread(etcd, paths):
    before = set(threading.enumerate())
    with cloud_reader(paths, etcd)() as holder:
        next(holder)
        with buffered(cloud_reader(paths, etcd), 8)() as waiter:
            assert take(waiter, 110) == ALL[10:]
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_remote_files_are_shared_whoever_signed_them(etcd, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with serving(WebServer()) as web:
        web.files["text"] = b"a\nb\nc\n"
        first, second = (cloud_reader(f"{web.url}/text?sig={n},x", etcd, format="text") for n in (1, 2))
        with first() as iterator:
            assert next(iterator) == "a"
        assert list(second()) == ["b", "c"]


def test_a_dead_member_is_passed_over(etcd, paths):
    assert list(cloud_reader(paths, f"127.0.0.1:{free_port()}, {etcd}/")()) == ALL


@pytest.mark.parametrize(
    "arguments",
    [
        {"etcd_endpoints": ""},
        {"etcd_endpoints": None},
        {"etcd_endpoints": "127.0.0.1:port"},
        {"timeout_sec": 0},
        {"outage_sec": "long"},
        {"format": "csv"},
        {"job": 1},
        {"decode": "pickle"},
        {"task_bytes": 0},
        {"skip_header_lines": 1},
        {"on_corrupt": "ignore"},
        {"tls": {"key": "x"}},
    ],
    ids=str,
)
def test_bad_arguments_are_named(etcd, paths, arguments):
    with pytest.raises(fl.InvalidArgumentError, match=next(iter(arguments))):
        cloud_reader(**{"paths": paths, "etcd_endpoints": etcd} | arguments)
