"""Errors name the file and record that an element came from, and the file that could not be written."""

import errno
import gc
import io
import pickle
import resource
import tarfile
import weakref
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from recordio_writer import write_recordio

import feedline as fl

D = fl.Dataset
COUNT, BAD = 20, 33


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def write_tfrecord(path, numbers):
    with fl.TFRecordWriter(path) as writer:
        for number in numbers:
            writer.write(b"%d" % number)


def write_tar(path, numbers):
    with tarfile.open(path, "w") as archive:
        for number in numbers:
            for field in "xy":
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size = 2
                archive.addfile(member, io.BytesIO(b"%02d" % number))


def write_json(path, numbers):
    write_lines(path, [f'{{"x": {number}}}' for number in numbers])


SOURCES = {
    "text": (write_lines, fl.TextLineDataset),
    "tfrecord": (write_tfrecord, fl.TFRecordDataset),
    "jsonl": (write_json, fl.JsonLinesDataset),
    "csv": (write_lines, lambda paths, **options: fl.CsvDataset(paths, column_names=["x"], **options)),
    "parquet": (lambda path, x: pq.write_table(pa.table({"x": list(x)}), path, row_group_size=6), fl.ParquetDataset),
    "tar": (write_tar, fl.TarDataset),
    "recordio": (lambda path, x: write_recordio(path, [b"%d" % n for n in x], records_per_chunk=6), fl.RecordIODataset),
    "fixed": (
        lambda path, numbers: path.write_bytes(b"".join(b"%02d" % number for number in numbers)),
        lambda paths, **options: fl.FixedLengthRecordDataset(paths, 2, **options),
    ),
}


def number_of(element):
    return int(element["x"] if isinstance(element, dict) else element)


def check(number, *_):
    return 1 // (int(number) - BAD) + 9


ROUTES = {
    "map": lambda ds: ds.map(check),
    "shuffle": lambda ds: ds.shuffle(7).repeat(2).shuffle(50).prefetch().map(check),
    "shard": lambda ds: ds.skip(0).shard(1, 0).enumerate().map(lambda _, x: check(x)),
    "threads": lambda ds: ds.map(int, 2).map(check, 2),
    "zip": lambda ds: D.zip(D.counter(), ds).map(lambda _, x: check(x)),
    "mixed": lambda ds: D.sample_from_datasets([D.range(5).map(int), ds + D.range(5).map(int)]).map(check),
    "filter": lambda ds: ds.filter(lambda x: x % 3 == 0).unique().take_while(lambda _: True).filter(check),
    "scan": lambda ds: ds.scan(0, lambda state, x: (state, x)).scan(0, lambda state, x: (state, check(x))),
    "vectorized": lambda ds: ds.map(lambda x: x, vectorized=True).random_map(check),
    "dropping": lambda ds: ds.map(lambda x: x if x % 2 else [][0]).ignore_errors().map(check),
    "cache": lambda ds: ds.cache().map(check),
    "bucketing": lambda ds: ds.bucket_by_sequence_length(check, [5], [4, 4]),
    "pack": lambda ds: ds.map(lambda x: [["no"], [x]][x != BAD]).pack(4),
    "flat_map": lambda ds: ds.flat_map(lambda x: D.range(check(x))),
}


def notes_of(ds):
    with pytest.raises((ZeroDivisionError, fl.Error)) as caught:
        list(ds)
    return " ".join(caught.value.__notes__)


@pytest.mark.parametrize("source", SOURCES)
def test_an_error_names_its_file_and_record(tmp_path, source):
    write, read = SOURCES[source]
    paths = [tmp_path / "first", tmp_path / "second"]
    for number, path in enumerate(paths):
        write(path, range(number * COUNT, (number + 1) * COUNT))
    variants = {name: route(read(paths).map(number_of)) for name, route in ROUTES.items()}
    variants["keys"] = read(paths, with_keys=True, num_parallel_reads=2).map(lambda _, x: check(number_of(x)))
    variants["interleave"] = D.list_files(paths).interleave(read, 2, 3, 2).shuffle(9).map(number_of).map(check)
    if source in ("text", "tfrecord", "jsonl", "fixed"):
        indexed = read(paths) if source == "fixed" else read(paths, index=True, index_dir=tmp_path)
        variants["before shuffle()"] = D.zip(D.counter(), indexed.map(number_of)).map(lambda _, x: check(x)).shuffle()
        variants["after shuffle()"] = indexed.shuffle().map(number_of, 2).map(check)
    if source == "parquet":
        variants["processes"] = read(paths).map(lambda row: 1 // (int(row["x"]) - 33), 1, executor="process")
    for name, ds in variants.items():
        notes = notes_of(ds)
        assert any(f"({paths[1]}, {unit} 14)" in notes for unit in ("line", "record", "row", "sample")), (name, notes)


@pytest.mark.filterwarnings("ignore:(skip|cache) after")
def test_an_error_after_list_files_names_the_path(tmp_path):
    for number in range(30, 40):
        (tmp_path / f"{number}.txt").write_text(str(number))
    for shuffle in True, False:
        numbers = D.list_files(tmp_path, shuffle).map(Path).map(Path.read_text).map(int)
        routes = [
            *ROUTES.values(),
            lambda ds: ds.map(check).shuffle(),
            lambda ds: pickle.loads(pickle.dumps(ds)).map(check),
        ]
        for route in routes:
            assert f"({tmp_path / '33.txt'})" in notes_of(route(numbers))
    assert "33.txt" in notes_of(D.list_files(tmp_path, False).repeat(2).map(lambda path: check(int(Path(path).stem))))


def test_listed_paths_go_with_their_dataset(tmp_path):
    (tmp_path / "a").touch()
    ds = D.list_files(tmp_path, shuffle=False)
    assert list(ds) == [str(tmp_path / "a")]
    listing = weakref.ref(ds._plan._listing)
    del ds
    gc.collect()
    assert listing() is None


@contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def rows(count):
    return D.range(count).map(lambda n: {"x": np.random.default_rng(n).bytes(500)})


WRITERS = {
    "TFRecordWriter": lambda path, count: write_tfrecord(path, range(10 * count)),
    "write_tfrecords": lambda path, count: rows(count).write_tfrecords(path, 2),
    "many shards": lambda path, count: rows(count).write_tfrecords(path, 130),
    "write_parquet": lambda path, count: rows(count).write_parquet(path),
    "untyped parquet": lambda path, count: rows(count).map(lambda row: row | {"y": None}).write_parquet(path),
    "cache": lambda path, count: list(rows(count).cache(path)),
    "save": lambda path, count: iter(rows(count)).save(path),
    "Saver": lambda path, count: fl.Saver({"train": iter(rows(count))}).save(path, 1),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_finds_no_room_names_its_file(tmp_path, writer):
    for count in 2, 100:
        WRITERS[writer](tmp_path / "warm", 1)
        with pytest.raises(OSError) as caught, limited(resource.RLIMIT_FSIZE, 50):
            WRITERS[writer](tmp_path / "target", count)
        assert caught.value.errno == errno.EFBIG
        assert str(tmp_path / "target") in str(caught.value)
        assert not [path for path in tmp_path.rglob("*target*") if path.is_file()]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_is_refused_names_its_file(tmp_path, writer):
    """Root may write anywhere, so the refusal is of a name that is too long."""
    target = tmp_path / ("t" * 300)
    with pytest.raises(OSError, match="too long") as caught:
        WRITERS[writer](target, 2)
    assert caught.value.filename.startswith(str(target))


def test_a_failure_of_the_input_is_not_blamed_on_the_file_being_written(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        D.range(1).map(lambda _: (tmp_path / "absent").read_bytes()).write_parquet(tmp_path / "target")
    assert "target" not in Path(caught.value.filename).name
