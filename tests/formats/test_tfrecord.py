import errno
import gc
import gzip
import os
import tracemalloc
from bisect import bisect_right
from itertools import accumulate
from unittest import mock

import pytest
from record_reading import read, read_every_way

from feedline.formats import kernels
from feedline.formats.columns.blocks import BLOCK_BYTES
from feedline.formats.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from feedline.formats.tfrecord import TFRecordFormat, TFRecordWriter

RECORDS = [b"a\0", b"", b"\0\0", bytes(range(30)), b"last"]
ENDS = list(accumulate(len(record) + 16 for record in RECORDS))
DATA = b"".join(map(kernels.frame_tfrecord, RECORDS))

SAMPLE_COUNTS = {
    "magenta_iterator_test.tfrecord": 3,
    "nucleus_reads_fastq.tfrecord": 4,
    "nucleus_reads_fastq.tfrecord.gz": 4,
    "spotify_prediction_log.tfrecord": 10,
    "spotify_taxi_example_first200.tfrecord": 200,
    "tfds_dmlab_example.tfrecord": 2,
    "tfds_starcraft_sequence.tfrecord": 1,
    "tfx_penguin_example.tfrecord.gz": 234,
    "tfx_taxi_example.tfrecord.gz": 424,
    "tfx_taxi_sequence.tfrecord.gz": 4500,
    "ydf_toy_example.tfrecord": 3,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def write(path, records, compression_type=None):
    with TFRecordWriter(path, compression_type) as writer:
        for record in records:
            writer.write(record)


@pytest.mark.parametrize("compression_type", ["", "GZIP", "ZLIB", "ZSTD", "BZ2"])
@pytest.mark.parametrize("records", [RECORDS, []], ids=["some", "none"])
def test_round_trip(path, compression_type, records):
    write(path, records, compression_type)
    places = [[number, end] for number, end in enumerate(ENDS[: len(records)], 1)]
    assert read_every_way(TFRecordFormat(), path) == (records, places, [])
    assert read(TFRecordFormat(compression_type), path).records == records


def test_cut_at_every_offset(path):
    for size in range(len(DATA)):
        path.write_bytes(DATA[:size])
        records, _, damage = read(TFRecordFormat(), path)
        whole = bisect_right(ENDS, size)
        assert records == RECORDS[:whole]
        assert [before for before, _ in damage] == ([] if size in (0, *ENDS) else [whole])
        assert all(message.startswith(f"{path}, record {whole + 1}: the file is cut short") for _, message in damage)


def test_every_flipped_bit(path):
    for bit in range(8 * len(DATA)):
        offset = bit // 8
        path.write_bytes(DATA[:offset] + bytes([DATA[offset] ^ 1 << bit % 8]) + DATA[offset + 1 :])
        records, places, [(before, message)] = (read if bit % 50 else read_every_way)(TFRecordFormat(), path)
        bad = bisect_right(ENDS, offset)
        framing_lost = offset - [0, *ENDS][bad] < 12
        kept = [row for row in range(bad if framing_lost else len(RECORDS)) if row != bad]
        assert records == [RECORDS[row] for row in kept]
        assert places == [[row + 1, ENDS[row]] for row in kept]
        assert before == bad
        assert message.startswith(f"{path}, record {bad + 1}: ")


def test_an_error_from_on_damage_comes_after_the_good_records(path):
    def fail(error):
        raise error

    path.write_bytes(DATA[:-1])
    blocks = TFRecordFormat().read(str(path), None, fail)
    assert next(blocks).block.elements() == RECORDS[:-1]
    with pytest.raises(DataLossError, match="record 5"):
        next(blocks)


@pytest.mark.parametrize("length", [35_615, 376, 40_056, 0x088B1F])
def test_a_length_that_looks_like_compression(path, length):
    write(path, [bytes(length)])
    assert read(TFRecordFormat(), path).records == [bytes(length)]


def test_wrong_compression_type_is_named(path):
    path.write_bytes(gzip.compress(DATA))
    assert 'compression_type="GZIP"' in read(TFRecordFormat(""), path).damage[0][1]
    assert "compression_type" in read(TFRecordFormat("BZ2"), path).damage[0][1]


@pytest.mark.parametrize("compression_type", ["", "GZIP"])
def test_a_record_over_the_limit_is_dropped_alone(path, compression_type):
    write(path, RECORDS, compression_type)
    records, _, [(before, message)] = read_every_way(TFRecordFormat(max_record_bytes=29), path)
    assert (records, before) == ([*RECORDS[:3], b"last"], 3)
    assert "max_record_bytes=29" in message
    assert read(TFRecordFormat(max_record_bytes=30), path).records == RECORDS


@pytest.mark.parametrize("length", [1 << 29, (1 << 64) - 1])
def test_a_false_length_allocates_nothing(path, length):
    header = length.to_bytes(8, "little")
    path.write_bytes(DATA + header + kernels.frame_tfrecord(header)[-4:] + bytes(100_000))
    tracemalloc.start()
    try:
        records, _, damage = read(TFRecordFormat(), path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (records, len(damage)) == (RECORDS, 1)
    assert peak < 4 * BLOCK_BYTES


def test_blocks_start_small_and_stop_growing(path):
    path.write_bytes(kernels.frame_tfrecord(bytes(1008)) * 5000)
    sizes = [1024 * len(block) for block, _ in TFRecordFormat().read(str(path), None, pytest.fail)]
    assert sizes[0] <= BLOCK_BYTES // 16
    assert max(sizes) == BLOCK_BYTES


def test_records_larger_than_a_block(path):
    records = [os.urandom(size) for size in (3 * BLOCK_BYTES, 1, BLOCK_BYTES)]
    write(path, records)
    assert read(TFRecordFormat(), path).records == records


def test_a_file_that_shrinks_to_a_record_boundary(path):
    path.write_bytes(kernels.frame_tfrecord(bytes(1008)) * 1000)
    damage = []
    blocks = TFRecordFormat().read(str(path), None, damage.append)
    count = len(next(blocks).block)
    os.truncate(path, 500 * 1024)
    assert count + sum(len(block) for block, _ in blocks) == 500
    assert "shrank" in str(*damage)


def test_a_place_past_the_end(path):
    path.write_bytes(DATA[: ENDS[1]])
    assert "has changed" in read(TFRecordFormat(), path, [3, ENDS[2]]).damage[0][1]


def test_every_sample(samples):
    for sample in (samples / "tfrecord").iterdir():
        records, _, damage = read(TFRecordFormat(), sample)
        assert (len(records), damage) == (SAMPLE_COUNTS[sample.name], [])
        stored = gzip.decompress(sample.read_bytes()) if sample.suffix == ".gz" else sample.read_bytes()
        assert b"".join(map(kernels.frame_tfrecord, records)) == stored


@pytest.mark.parametrize(("compression_type", "limit"), [("SNAPPY", 9), (1, 9), (None, 0), (None, 1.5)])
def test_bad_arguments(compression_type, limit):
    with pytest.raises(InvalidArgumentError):
        TFRecordFormat(compression_type, max_record_bytes=limit)


def test_writer_names_the_file_only_when_closed(path):
    writer = TFRecordWriter(path)
    writer.write(bytearray(b"abc"))
    writer.flush()
    assert not path.exists()
    with pytest.raises(InvalidArgumentError, match="encode_example"):
        writer.write({"a": 1})
    writer.close()
    writer.close()
    assert read(TFRecordFormat(), path).records == [b"abc"]
    with pytest.raises(FailedPreconditionError):
        writer.write(b"late")


def test_interrupted_writer_leaves_nothing(path):
    with pytest.raises(KeyboardInterrupt), TFRecordWriter(path) as writer:
        writer.write(b"abc")
        raise KeyboardInterrupt
    assert not list(path.parent.iterdir())


def test_forgotten_writer_warns_and_leaves_nothing(path):
    with pytest.warns(RuntimeWarning, match="never closed"):
        TFRecordWriter(path).write(b"abc")
        gc.collect()
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("step", [lambda writer: writer.write(b"abc"), TFRecordWriter.close], ids=["write", "close"])
def test_a_writer_that_failed_does_not_close_as_if_it_had_written(path, step):
    with pytest.raises(FailedPreconditionError, match=r"was not written.*No space"), TFRecordWriter(path) as writer:
        writer._file = mock.Mock(**{"write.side_effect": OSError(errno.ENOSPC, "No space left on device")})
        with pytest.raises(OSError, match="No space"):
            step(writer)
    assert not list(path.parent.iterdir())
