import gzip
import os

import numpy as np
import pytest
from record_reading import read, read_every_way

import feedline as fl
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.fixed_length import FixedLengthFormat

RECORDS = [b"a\0\0", b"\0\0\0", b"xyz"]
DATA = b"".join(RECORDS)


@pytest.mark.parametrize("header", [b"", b"HEAD"])
@pytest.mark.parametrize("footer", [b"", b"F", b"FOOTERS"])
@pytest.mark.parametrize(("name", "store"), [("data.bin", bytes), ("data.bin.gz", gzip.compress)])
def test_header_and_footer(tmp_path, header, footer, name, store):
    (tmp_path / name).write_bytes(store(header + DATA + footer))
    reading = read_every_way(FixedLengthFormat(3, len(header), len(footer)), tmp_path / name)
    assert reading == (RECORDS, [[number, len(header) + 3 * number] for number in (1, 2, 3)], [])


def test_cut_at_every_offset(tmp_path):
    path = tmp_path / "data"
    for size in range(13):
        path.write_bytes((b"HH" + DATA + b"F")[:size])
        records, _, damage = read_every_way(FixedLengthFormat(3, 2, 1), path)
        assert records == RECORDS[: max(size - 3, 0) // 3]
        assert [before for before, _ in damage] == ([] if size in (3, 6, 9, 12) else [len(records)])


@pytest.mark.parametrize(
    ("name", "data"), [("data.bin", gzip.compress(DATA)), ("data.gz", DATA)], ids=["bytes", "name"]
)
def test_compression_needs_both_content_and_suffix(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert b"".join(read(FixedLengthFormat(1), tmp_path / name).records) == data


def test_large_records(tmp_path):
    records = [os.urandom(100_000) for _ in range(5)]
    (tmp_path / "data").write_bytes(b"".join(records))
    assert read(FixedLengthFormat(100_000), tmp_path / "data").records == records


@pytest.mark.parametrize(("sizes", "limit"), [((0,), 9), (("3",), 9), ((3, -1), 9), ((3, 0, -1), 9), ((3, 0, 0), 2)])
def test_bad_arguments(sizes, limit):
    with pytest.raises(InvalidArgumentError, match="_bytes"):
        FixedLengthFormat(*sizes, max_record_bytes=limit)


def test_cifar_samples_read_as_numpy_reads_them(samples):
    paths = sorted((samples / "cifar10").glob("*.bin"))
    expected = np.concatenate([np.fromfile(path, np.uint8) for path in paths]).reshape(12, 3073)
    [found] = fl.FixedLengthRecordDataset(paths, 3073).decode_raw(np.uint8).batch(100)
    assert np.array_equal(found, expected)
    assert found[:, 0].tolist() == [8, 7, 3, 9, 9, 6, 6, 8, 4, 2, 2, 0]


@pytest.mark.parametrize(("name", "size", "header"), [("images-idx3", 784, 16), ("labels-idx1", 1, 8)])
def test_mnist_samples_read_as_gzip_reads_them(samples, name, size, header):
    path = samples / "mnist" / f"t10k-{name}-ubyte.gz"
    records = list(fl.FixedLengthRecordDataset(path, size, header))
    assert (len(records), b"".join(records)) == (10_000, gzip.decompress(path.read_bytes())[header:])
