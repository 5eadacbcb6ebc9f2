"""Folders mean the same on a disk and in a store."""

import errno
import os

import pytest

import feedline as fl
from feedline.formats.storage import files


@pytest.fixture(params=["disk", "store"])
def root(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path)
    pytest.importorskip("fsspec")
    return f"memory:///{os.urandom(8).hex()}"


def make(root, *names):
    for name in names:
        files.make_folder(files.folder_of(f"{root}/{name}"))
        with files.atomic_write(f"{root}/{name}"):
            pass


def matches(root, pattern):
    return [path.removeprefix(f"{root}/") for path in files.expand_paths(f"{root}/{pattern}")]


@pytest.mark.parametrize(("name", "lookalike"), [("scans [v2]", "scans v"), ("run{1..2}", "run1"), ("why?", "whys")])
def test_a_folder_that_exists_is_never_a_pattern(root, name, lookalike):
    make(root, f"top/{name}/a1", f"top/{name}/a2", f"top/{lookalike}/a1")
    for pattern in "", "/*", "/a{1..2}", "/**/a[12]":
        assert matches(root, f"top/{name}{pattern}") == [f"top/{name}/a1", f"top/{name}/a2"]
    if "{" not in name:
        assert matches(root, f"*/{name}/a1") == [f"top/{name}/a1"]


def test_sparks_own_folders_are_not_data(root):
    make(root, "out/part-0", "out/_spark_metadata/0", "out/_temporary/0/part-1", "out/metadata/notes.metadata.json")
    assert matches(root, "out") == ["out/metadata/notes.metadata.json", "out/part-0"]


@pytest.mark.parametrize(
    ("kind", "log", "rows"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=1"),
        ("Iceberg", "metadata/v1.metadata.json", "data"),
        ("Iceberg", "metadata/00000-5c1e.gz.metadata.json", "data/day=1/hour=2"),
        ("Hudi", ".hoodie/hoodie.properties", "day=1/"),
    ],
)
def test_a_tables_folder_is_refused_and_the_advice_works(root, kind, log, rows):
    name = f"lake/table/{rows.rstrip('/')}/part-0.parquet"
    make(root, f"lake/table/{log}", name, "lake/other/day=1/part-0.parquet")
    for folder in "lake", "lake/table", f"lake/table/{rows}":
        with pytest.raises(fl.InvalidArgumentError, match=f"{kind} format.*deleted"):
            fl.ParquetDataset(f"{root}/{folder}")
    assert matches(root, "lake/table/**/*.parquet") == [name]
    assert matches(root, "lake/other/day=1") == ["lake/other/day=1/part-0.parquet"]


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("pattern", ["d", "d/*/*", "d/**/a"])
def test_a_local_folder_that_cannot_be_read_is_not_empty(tmp_path, monkeypatch, pattern, code):
    make(tmp_path, "d/de/a", "d/en/a", "d/lost+found/a")

    def scandir(folder, real=os.scandir):
        if os.path.basename(folder.rstrip("/")) in failing:
            raise OSError(code, os.strerror(code), folder)
        return real(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        failing = ["lost+found"]
        assert matches(tmp_path, pattern) == ["d/de/a", "d/en/a"]
        failing.append("de")
        with pytest.raises(OSError, match="d/de"):
            matches(tmp_path, pattern)
