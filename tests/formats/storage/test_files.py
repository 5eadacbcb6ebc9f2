import glob
import os
from pathlib import Path

import numpy as np
import pytest

from feedline.formats.errors import InvalidArgumentError, MissingFileError
from feedline.formats.storage import files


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


@pytest.mark.parametrize("target", ["d/sub/c", "d/sub/new"])
def test_a_write_goes_through_a_link(target):
    os.symlink(f"../{target}", "empty/link")
    with files.atomic_write("empty/link") as file:
        file.write(b"whole")
        assert os.listdir("empty") == ["link"]
    assert (os.path.islink("empty/link"), files.read_bytes(target)) == (True, b"whole")


@pytest.mark.parametrize("name", ["pipe", "link", "circle"])
def test_only_a_regular_file_is_replaced(name):
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    os.symlink("circle", "circle")
    with pytest.raises(InvalidArgumentError, match="not a regular file"), files.atomic_write(name):
        pytest.fail("the file was opened")


@pytest.mark.parametrize("target", [".", "..", "../..", "loop"])
@pytest.mark.parametrize("pattern", ["d", "d/**", "d/**/[abc]", "d/**/**/[abc]"])
def test_a_link_that_leads_in_a_circle_is_passed_over(pattern, target):
    os.symlink(target, "d/sub/loop")
    assert [path for path in files.expand_paths(pattern) if path != "d/_SUCCESS"] == ["d/a", "d/b", "d/sub/c"]


def test_other_links_are_followed():
    os.symlink("../../empty", "d/sub/there")
    os.symlink("../d", "empty/back")
    os.symlink("../x1", "empty/x")
    assert files.expand_paths("d") == ("d/a", "d/b", "d/sub/c", "d/sub/there/x")
    assert files.expand_paths("d/**/x") == ("d/sub/there/x",)


@pytest.mark.parametrize("pattern", ["**", "./**/c", "d//**/*", "*/**", "**/sub/**", "**/.h*", "d**/a", "{cwd}/**/a"])
def test_a_recursive_glob_is_pythons(pattern):
    files.make_folder("[odd]/.git")
    for name in "[odd]/c", "[odd]/.git/c":
        Path(name).touch()
    pattern = pattern.format(cwd=os.getcwd())
    assert files.expand_paths(pattern) == tuple(sorted(set(filter(os.path.isfile, glob.glob(pattern, recursive=True)))))


def test_what_precedes_an_at_sign_reaches_fsspec(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    folder = f"memory://container@{tmp_path.name}"
    with files.atomic_write(f"{folder}/a") as file:
        file.write(b"whole")
    assert memory.cat(f"{folder}/a") == b"whole"
    assert list(map(files.read_bytes, files.expand_paths(folder))) == [b"whole"]
    memory.rm(folder, recursive=True)
