import errno
import gzip
import io
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_reading import read_every_way

import feedline as fl
from feedline.formats.records.custom import CustomFormat

WORDS = [b"tea", b"", b"rice", b"salt" * 300]


def packed(words):
    return b"".join(struct.pack(">H", len(word)) + word for word in words)


def read_word(file):
    (size,) = struct.unpack(">H", file.read(2))
    return struct.unpack(f"{size}s", file.read(size))[0]


def read_entry(file):
    """A title line, and the lines up to the next. The file starts with a heading."""
    if file.tell() == 0:
        file.readline()
    lines = [file.readline()]
    while line := file.readline():
        if line.startswith(b">"):
            file.seek(-len(line), io.SEEK_CUR)
            break
        lines.append(line)
    return lines


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@settings(max_examples=30)
@given(st.lists(st.binary(max_size=70), max_size=6), st.sampled_from([bytes, gzip.compress]))
def test_records_read_back_from_any_place(tmp_path_factory, words, store):
    path = tmp_path_factory.getbasetemp() / "words"
    path.write_bytes(store(packed(words)))
    assert read_every_way(CustomFormat(read_word, "read_word"), path)[::2] == (words, [])


def saved_array(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "read_record", "expected"),
    [
        (packed(WORDS), read_word, WORDS),
        (b"".join(map(pickle.dumps, WORDS)), pickle.load, WORDS),
        (saved_array(np.arange(3)) + saved_array(np.eye(2)), np.load, [np.arange(3), np.eye(2)]),
        (b"heading\n>a\n1\n2\n>b\n>c\n3", read_entry, [[b">a\n", b"1\n", b"2\n"], [b">b\n"], [b">c\n", b"3"]]),
        (b"a\nb\nEND\nfooter", lambda file: None if (line := next(file)) == b"END\n" else line, [b"a\n", b"b\n"]),
    ],
    ids=["prefixed", "pickles", "arrays", "looking ahead", "footer"],
)
def test_usual_ways_of_reading(tmp_path, path, caplog, data, read_record, expected):
    path.write_bytes(data)
    ds = fl.RecordDataset([path] * 2, read_record, index=True, index_dir=tmp_path / "indexes")
    fl.testing.assert_same(list(ds), expected * 2)
    fl.testing.assert_same([ds[position] for position in range(len(ds))], expected * 2)
    fl.testing.assert_resumable(ds.shuffle(seed=0))
    fl.testing.assert_resumable(fl.RecordDataset(path, read_record, with_keys=True).shuffle(2))
    assert not caplog.messages


def test_a_restore_reads_no_record_again(path):
    path.write_bytes(packed([b"x"] * 50))
    starts = []
    ds = fl.RecordDataset(path, lambda file: starts.append(file.tell()) or read_word(file))
    with iter(ds) as first, iter(ds) as second:
        for _ in range(40):
            next(first)
        starts.clear()
        second.load_state_dict(first.state_dict())
        assert (len(list(second)), starts[0]) == (10, 120)


def test_another_function_of_the_same_name_gets_another_index(tmp_path, path):
    path.write_bytes(bytes(24))
    for size in 4, 6:
        ds = fl.RecordDataset(path, lambda file, n=size: file.read(n), index=True, index_dir=tmp_path / "indexes")
        assert len(ds) == 24 // size


def test_a_cut_file_is_damage_if_the_function_raises_and_is_logged_if_not(path, caplog):
    path.write_bytes(packed(WORDS)[:-1])
    found = []
    with pytest.raises(fl.DataLossError, match="record 4: at byte 13, where the file ends, read_word raised") as caught:
        found.extend(fl.RecordDataset(path, read_word))
    assert (found, type(caught.value.__cause__)) == (WORDS[:3], struct.error)
    assert list(fl.RecordDataset([path] * 2, read_word, on_corrupt="skip")) == WORDS[:3] * 2
    caplog.clear()
    list(fl.RecordDataset(path, lambda file: file.read(int.from_bytes(file.read(2)))))
    assert "asked for 1,200 bytes and got 1,199" in caplog.text


def test_an_encrypted_file_is_named(path):
    path.write_bytes(b"Salted__" + bytes(24))
    with pytest.raises(fl.DataLossError, match="encrypted"):
        list(fl.RecordDataset(path, pickle.load))
    assert len(list(fl.RecordDataset(path, lambda file: file.read(8)))) == 4


def test_what_the_function_swallows_is_still_reported(path):
    def careless(file):
        try:
            return read_word(file)
        except Exception:
            return None

    path.write_bytes(gzip.compress(packed(WORDS))[:-12])
    with pytest.raises(fl.DataLossError, match="GZIP stream is cut short"):
        list(fl.RecordDataset(path, careless))
    path.write_bytes(packed(WORDS))
    with pytest.raises(fl.DataLossError, match=r"record 4: .*max_record_bytes=100"):
        list(fl.RecordDataset(path, careless, max_record_bytes=100))


def test_a_reused_buffer_does_not_change_earlier_records(path):
    path.write_bytes(bytes(range(8)))
    buffer = np.zeros(1, np.uint8)
    ds = fl.RecordDataset(path, lambda file: file.readinto(buffer) and buffer)
    assert next(iter(ds.batch(8))).ravel().tolist() == list(range(8))


def test_faults_that_are_not_damage_are_never_skipped(path):
    def failing(file):
        raise OSError(errno.EIO, "Input/output error")

    path.write_bytes(b"data")
    with pytest.raises(OSError, match="Input/output"):
        list(fl.RecordDataset(path, failing, on_corrupt="skip"))
    for read_record, message in (
        (lambda file: 1, "read nothing"),
        (lambda file: file.seek(-1, 2), "seek"),
        (1, "function"),
    ):
        with pytest.raises(fl.InvalidArgumentError, match=message):
            list(fl.RecordDataset(path, read_record, on_corrupt="skip"))
