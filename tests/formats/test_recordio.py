import gzip
import pickle
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_reading import read, read_every_way
from recordio_writer import COMPRESSORS, LAYOUTS, chunk, with_header, write_recordio

import feedline as fl
from feedline.formats.recordio import RecordIOFormat, chunk_places

FORMAT = RecordIOFormat()
RECORDS = [b"", b"a\0", b"ab" * 40, b"\0", b"last but two", b"x" * 50, b"end"]
every_variant = pytest.mark.parametrize(("compressor", "layout"), [(c, k) for c in COMPRESSORS for k in LAYOUTS])

records = st.lists(st.binary(max_size=20) | st.integers(0, 200).map(bytes), max_size=4)
chunks = st.tuples(records, st.sampled_from(COMPRESSORS), st.sampled_from(LAYOUTS), st.sampled_from([3, 64, 32768]))


@settings(max_examples=40)
@given(st.lists(chunks, max_size=4))
def test_any_mix_of_chunks_reads_back_from_any_place(tmp_path_factory, chunks):
    path = tmp_path_factory.mktemp("recordio") / "data"
    path.write_bytes(b"".join(chunk(*each[:3], block_bytes=each[3]) for each in chunks))
    groups = [each[0] for each in chunks]
    whole = read_every_way(FORMAT, path)
    assert (whole.records, whole.damage) == ([record for group in groups for record in group], [])
    places = chunk_places(str(path))
    assert [count for _, count in places] == list(map(len, groups))
    for place, _ in places:
        assert read(FORMAT, path, place) == (whole.records[place[0] :], whole.places[place[0] :], [])


@every_variant
def test_the_dataset_resumes_inside_a_chunk(tmp_path, compressor, layout):
    for name in "ab":
        write_recordio(tmp_path / name, RECORDS, records_per_chunk=3, compressor=compressor, layout=layout)
    ds = fl.RecordIODataset(tmp_path)
    assert list(ds) == RECORDS * 2
    fl.testing.assert_resumable(ds.shuffle(3, seed=1))


@every_variant
def test_a_flipped_bit_anywhere_is_reported_and_invents_nothing(tmp_path, compressor, layout):
    path = tmp_path / "data"
    write_recordio(path, RECORDS, records_per_chunk=4, compressor=compressor, layout=layout)
    sound = path.read_bytes()
    for bit in range(8 * len(sound)):
        if bit < 160 or bit % 7 == 0:
            path.write_bytes((int.from_bytes(sound, "little") ^ 1 << bit).to_bytes(len(sound), "little"))
            found = read(FORMAT, path)
            assert found.damage, bit
            assert found.records == [record for record in RECORDS if record in found.records], bit


def test_a_cut_inside_a_chunk_is_reported_after_the_good_records(tmp_path):
    path, first, second = tmp_path / "data", chunk(RECORDS[:2]), chunk(RECORDS[2:])
    for size in range(1, len(second)):
        path.write_bytes(first + second[:size])
        found = read(FORMAT, path)
        assert found.records == RECORDS[:2]
        assert [message.split(";")[0] for _, message in found.damage] == [
            f"{path}, record 3: the file is cut short inside the chunk at byte {len(first)}"
        ]
        with pytest.raises(fl.DataLossError, match="record 3: the file is cut short"):
            chunk_places(str(path))


def test_skipping_drops_one_chunk_and_keeps_the_numbering(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(chunk([b"a"]) + chunk([b"b", b"c"], "none").replace(b"c", b"C") + chunk([b"d"]))
    assert len(read_every_way(FORMAT, path).damage) == 1
    ds = fl.RecordIODataset(path, on_corrupt="skip", with_keys=True)
    assert list(ds) == [(f"{path}:1", b"a"), (f"{path}:4", b"d")]
    fl.testing.assert_resumable(ds)


@pytest.mark.parametrize("count", [1, 3])
def test_a_wrong_count_is_reported_after_a_restore_too(tmp_path, count):
    path = tmp_path / "data"
    path.write_bytes(with_header(chunk([b"a", b"b"], "none")[20:], count, "none") + chunk([b"c"]))
    found = read_every_way(FORMAT, path)
    assert found.records == [*[b"a", b"b"][:count], b"c"]
    assert "header says" in found.damage[0][1]


def test_compressed_data_under_a_header_that_says_none_gives_no_record(tmp_path):
    path, noise = tmp_path / "data", b"".join(struct.pack("<I", n * 2654435761 % 2**32) for n in range(2000))
    path.write_bytes(with_header(chunk([noise, noise])[20:], 2, "none"))
    found = read(FORMAT, path)
    assert (found.records, len(found.damage)) == ([], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_snappy_checksums_are_verified(tmp_path, layout):
    path = tmp_path / "data"
    path.write_bytes(with_header(chunk([b"abc"], "snappy", layout)[20:-1] + b"C", 1, "snappy", layout))
    with pytest.raises(fl.DataLossError, match=r"record 1: .*snappy block fails its checksum"):
        list(fl.RecordIODataset(path))


def test_a_long_record_is_dropped_alone(tmp_path):
    path = write_recordio(tmp_path / "data", RECORDS)
    found = read_every_way(RecordIOFormat(max_record_bytes=50), path)
    assert found.records == RECORDS[:2] + RECORDS[3:]
    assert "record 3: it has 80 bytes, more than max_record_bytes=50" in found.damage[0][1]


def test_a_file_compressed_as_a_whole(tmp_path):
    (tmp_path / "data").write_bytes(gzip.compress(chunk(RECORDS[:3]) + chunk(RECORDS[3:])))
    assert read_every_way(FORMAT, tmp_path / "data").records == RECORDS


def test_another_format_is_named_as_such(tmp_path):
    (tmp_path / "data").write_bytes(struct.pack("<II", 0xCED7230A, 16) + bytes(16))
    with pytest.raises(fl.DataLossError, match="MXNet"):
        list(fl.RecordIODataset(tmp_path / "data"))


def test_files_written_by_paddle(samples):
    digits, tuples = samples / "recordio/test_recordio_creator.dat", samples / "recordio/test_reader_recordio.dat"
    assert list(fl.RecordIODataset(digits)) == [b"%d" % digit for digit in range(10)]
    assert [pickle.loads(record) for record in fl.RecordIODataset(tuples)] == [(1, 2, 3), (4, 5, 6)]
    assert chunk(list(fl.RecordIODataset(tuples))) == tuples.read_bytes()


@every_variant
def test_an_empty_chunk(tmp_path, compressor, layout):
    empty = chunk([], compressor, layout) + with_header(b"", 0, compressor, layout)
    (tmp_path / "data").write_bytes(empty + chunk([b"a"], compressor, layout))
    assert list(fl.RecordIODataset(tmp_path / "data")) == [b"a"]
