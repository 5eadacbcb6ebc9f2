import os
from pathlib import Path

import numpy as np
import pytest

from feedline.formats import files
from feedline.formats.errors import InvalidArgumentError, MissingFileError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.make_folder("d/sub")
    files.make_folder("empty")
    for name in ["a-09", "a-10", "a-08", "n9", "n10", "x[1]", "x1", "d/b", "d/a", "d/sub/c", "d/.hidden", "d/_SUCCESS"]:
        Path(name).write_bytes(name.encode())


@pytest.mark.parametrize(
    ("filenames", "expected"),
    [
        ("x1", "x1"),
        (b"x1", "x1"),
        (Path("x1"), "x1"),
        ("x[1]", "x[1]"),
        ("x[12]", "x1"),
        ("a-*", "a-08 a-09 a-10"),
        ("a-{09..10}", "a-09 a-10"),
        ("n{9..10}", "n9 n10"),
        ("{x1,n*}", "x1 n10 n9"),
        ("d", "d/a d/b d/sub/c"),
        ("**/c", "d/sub/c"),
        (["x1", ("n9", "x1")], "x1 n9 x1"),
        (np.array(["x1", "n9"]), "x1 n9"),
    ],
)
def test_expand_paths(filenames, expected):
    assert files.expand_paths(filenames) == tuple(expected.split())


@pytest.mark.parametrize("filenames", ["absent", "z*", "a-{08..99999999999}", "empty", [], ["x1", "absent"], ""])
def test_nothing_there(filenames):
    with pytest.raises(MissingFileError):
        files.expand_paths(filenames)


def test_a_number_is_not_a_file_descriptor():
    with pytest.raises(InvalidArgumentError, match="int"):
        files.expand_paths(0)


def test_small_operations():
    assert (files.file_size("d/a"), files.read_bytes("d/a"), files.base_name(Path("d/a"))) == (3, b"d/a", "a")
    assert (files.list_folder("d/sub"), files.list_folder("absent")) == (["c"], [])
    files.remove_file("x1")
    files.remove_file("x1")
    for operation in files.file_size, files.open_file:
        with pytest.raises(MissingFileError, match="x1"):
            operation("x1")


def test_an_unfinished_write_is_invisible():
    with files.atomic_write("empty/new") as file:
        file.write(b"whole")
        assert len(os.listdir("empty")) == 1
        assert files.list_folder("empty") == []
        for pattern in "empty", "empty/*", "empty/.*":
            with pytest.raises(MissingFileError):
                files.expand_paths(pattern)
    assert (os.listdir("empty"), files.read_bytes("empty/new")) == (["new"], b"whole")


def test_a_failed_write_keeps_the_old_file():
    with pytest.raises(KeyboardInterrupt), files.atomic_write("d/sub/c") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (os.listdir("d/sub"), files.read_bytes("d/sub/c")) == (["c"], b"d/sub/c")


def test_a_write_is_synced_before_and_after_it_is_named(monkeypatch):
    named_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda _: named_at_sync.append(os.path.exists("new")))
    with files.atomic_write("new") as file:
        file.write(b"whole")
    assert named_at_sync == [False, True]


def test_writing_into_a_missing_folder():
    with pytest.raises(MissingFileError, match="folder"), files.atomic_write("absent/new"):
        pytest.fail("the file was opened")


def test_a_dali_index_beside_its_data_is_not_data():
    for name in ["empty/a.tfrecord", "empty/a.idx", "empty/a.tfrecord.idx", "empty/alone.idx"]:
        Path(name).touch()
    assert files.expand_paths("empty") == files.expand_paths("empty/*") == ("empty/a.tfrecord", "empty/alone.idx")
    assert len(files.expand_paths("empty/*.idx")) == 3
