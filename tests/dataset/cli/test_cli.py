import base64
import bz2
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from command_line import feedline
from hypothesis import given
from hypothesis import strategies as st
from recordio_writer import write_recordio

import feedline as fl

ROWS = [{"id": number, "word": f"w{number}"} for number in range(6)]
COMMANDS = ["inspect", "head", "verify", "index", "checkpoint"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write_records(path, records):
    with fl.TFRecordWriter(path) as writer:
        for record in records:
            writer.write(record)


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        for row in ROWS:
            member = tarfile.TarInfo(f"{row['id']}.txt")
            member.size = 2
            archive.addfile(member, io.BytesIO(row["word"].encode()))


# How to write each format, its first record as `head --json` gives it, and its schema.
FORMATS = {
    "tfrecord": (
        lambda path: write_records(path, map(fl.encode_example, ROWS)),
        {"id": [0], "word": ["w0"]},
        {"id": "int64", "word": "bytes"},
    ),
    "text": (lambda path: Path(path).write_text("a line\n" * 6), "a line", {}),
    "csv": (
        lambda path: Path(path).write_text("id;word\n" + "".join(f"{n};w{n}\n" for n in range(6))),
        ROWS[0],
        {"id": "int64", "word": "str"},
    ),
    "jsonl": (
        lambda path: Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in ROWS)),
        ROWS[0],
        {"id": "int", "word": "str"},
    ),
    "parquet": (
        lambda path: fl.Dataset.from_sequence(ROWS).write_parquet(path),
        ROWS[0],
        {"id": "int64", "word": "str"},
    ),
    "tar": (write_tar, {"__key__": "0", "txt": "w0"}, {"__key__": "str", "txt": "bytes"}),
    "recordio": (lambda path: write_recordio(path, [b"r"] * 6), "r", {}),
}
COMPRESSIONS = {None: bytes, "GZIP": gzip.compress, "BZ2": bz2.compress}


def pasted(entry):
    names = {}
    exec(entry["code"], names)
    return names["ds"]


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


@pytest.mark.parametrize(
    ("kind", "compression"), [(kind, way) for kind in FORMATS for way in COMPRESSIONS if kind != "parquet" or not way]
)
def test_every_format_is_told_by_its_content(kind, compression):
    write, first, schema = FORMATS[kind]
    write("data")
    Path("data").write_bytes(COMPRESSIONS[compression](Path("data").read_bytes()))
    (entry,) = feedline("inspect", "data", "--json").json["files"]
    assert (entry["format"], entry["compression"], entry["records"], entry["schema"]) == (kind, compression, 6, schema)
    assert len(list(pasted(entry))) == 6
    assert entry["code"] in feedline("inspect", "data").out
    assert feedline("--json", "head", "-n", 1, "data").json["files"][0]["records"] == [first]
    assert len(feedline("head", "-n", 4, "data").out.splitlines()) == 4
    assert feedline("verify", "data").out.startswith("data: ok, 6 good records")


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "tar", "recordio"])
def test_a_cut_file_fails_every_command_that_reads_it(kind):
    FORMATS[kind][0]("data")
    os.truncate("data", 3000 if kind == "tar" else os.path.getsize("data") - 3)
    for command in "inspect", "head", "verify":
        done = feedline(command, "data", "--json")
        assert (done.status, done.json["ok"]) == (1, False)


def test_shards_share_one_spec():
    write_records("a.tfrecord", [fl.encode_example({"ids": [1, 2]})])
    write_records("b.tfrecord", [fl.encode_example({"ids": [3]})])
    entry = feedline("inspect", "*.tfrecord", "--json").json["files"][0]
    assert [row["ids"].tolist() for row in pasted(entry)] == [[1, 2], [3]]
    assert "'*.tfrecord'" in entry["code"]


def test_names_in_the_data_cannot_break_the_code_or_the_terminal():
    name = "it's\x1b[2J\n\\"
    write_records("a'b", [fl.encode_example({name: 1})])
    Path("lines.txt").write_text("a\tb\x1b[2J\n")
    assert list(pasted(feedline("inspect", "a'b", "--json").json["files"][0])) == [{name: 1}]
    assert "\x1b" not in feedline("inspect", "a'b").out
    assert feedline("head", "lines.txt").out == "a\tb\\x1b[2J\n"


def test_options_reach_the_source_and_the_code():
    Path("numbers.csv").write_text("1,2.5\n3,4.5\n")
    Path("images").write_bytes(bytes(4 + 3 * 10))
    Path("old.txt").write_bytes("café\n".encode("cp1252"))
    for arguments, expected in [
        (["numbers.csv"], [(1, 2.5), (3, 4.5)]),
        (["numbers.csv", "--format", "text", "--skip-header-lines", 1], ["3,4.5"]),
        (["images", "--record-bytes", 10, "--header-bytes", 4], [bytes(10)] * 3),
        (["old.txt", "--encoding", "cp1252"], ["café"]),
    ]:
        assert list(pasted(feedline("inspect", *arguments, "--json").json["files"][0])) == expected


def test_head_shortens_values_but_json_keeps_them():
    image = bytes(range(256)) * 9
    write_records("data", [record := fl.encode_example({"image": image, "x": np.float32([0.1, np.nan])})])
    assert "(2,304 bytes)" in feedline("head", "data").out
    assert repr(image) in feedline("head", "data", "--full").out
    assert repr(record) in feedline("head", "data", "--full", "--raw").out
    (found,) = feedline("head", "data", "--json").json["files"][0]["records"]
    assert (base64.b64decode(found["image"][0]["base64"]), found["x"]) == (image, [0.1, "nan"])


@given(st.sets(st.integers(0, 11)))
def test_verify_names_each_damaged_record(damaged):
    write_records("data", [b"four"] * 12)
    for number in damaged:
        flip("data", 20 * number + 13)
    done = feedline("verify", "data", "--json")
    (entry,) = done.json["files"]
    assert [problem["record"] - 1 for problem in entry["problems"]] == sorted(damaged)
    assert (done.status, entry["records"]) == (bool(damaged), 12 - len(damaged))
    assert all(f"data, record {number + 1}:" in feedline("verify", "data").out for number in damaged)


def test_verify_goes_on_after_a_file_that_it_cannot_read():
    for name in "a.tfrecord", "b.tfrecord":
        write_records(name, [b"x"])
    flip("a.tfrecord", 0)
    Path("binary").write_bytes(bytes(range(32)))
    Path("rows.jsonl").write_text('{"a": 1}\n{"a":\n{"a": 3}\n')
    done = feedline("verify", "a.tfrecord", "binary", "rows.jsonl", "b.tfrecord")
    assert "a.tfrecord, record 1: its length fails" in done.out
    assert "rows.jsonl, line 2" in done.out
    assert "--format" in done.err
    assert (done.status, done.out.splitlines()[-1]) == (1, "4 files, 3 good records, 3 failed")


def test_verify_shows_a_bar_on_request_and_none_in_a_pipe():
    pytest.importorskip("tqdm")
    write_records("data", [bytes(84)] * 5)
    assert feedline("verify", "data").err == ""
    done = feedline("verify", "data", "--progress", "--json")
    assert ("/500" in done.err, done.json["records"]) == (True, 5)


@pytest.mark.parametrize(
    ("kind", "source"), [("tfrecord", "TFRecordDataset"), ("text", "TextLineDataset"), ("jsonl", "JsonLinesDataset")]
)
@pytest.mark.parametrize("index_dir", [None, "indexes"])
def test_index_builds_what_the_sources_use(kind, source, index_dir):
    FORMATS[kind][0]("data")
    (entry,) = feedline("index", "data", "--json", *["--index-dir", "indexes"] * bool(index_dir)).json["files"]
    index = Path(entry["index"])
    built = index.stat().st_ino
    assert len(getattr(fl, source)("data", index=True, index_dir=index_dir)) == entry["records"] == 6
    assert (list(index.parent.iterdir()), index.stat().st_ino) == ([index], built)


def test_index_mends_a_damaged_index():
    FORMATS["text"][0]("data")
    index = Path(feedline("index", "data", "--json").json["files"][0]["index"])
    sound = index.read_bytes()
    flip(index, -9)
    assert (feedline("index", "data").status, index.read_bytes()) == (0, sound)


def test_index_says_why_it_cannot():
    FORMATS["recordio"][0]("archive")
    Path("text.gz").write_bytes(gzip.compress(b"a\n"))
    Path("text").write_text("a\n")
    for arguments, why in [
        (["archive"], "has no indexes"),
        (["text.gz"], "Decompress"),
        (["text", "--index-dir", "text/below"], "writable"),
    ]:
        done = feedline("index", *arguments)
        assert (done.status, why in done.err) == (1, True)


@pytest.mark.parametrize("name", ["empty", "e.tfrecord", "e.csv", "e.jsonl"])
def test_an_empty_file_has_no_records(name):
    Path(name).touch()
    assert feedline("inspect", name, "--json").json["files"][0]["records"] == 0
    assert feedline("head", name) == (0, "", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_wrong_arguments(command):
    assert command in feedline("--help").out
    done = feedline(command, "--help")
    assert (done.status, "--json" in done.out) == (0, True)
    assert [feedline(command, *more).status for more in ([], ["missing"], ["--wrong", "."])] == [2, 2, 2]
    assert "missing" in feedline(command, "missing", "--json").json["error"]


@pytest.mark.parametrize(
    "options", [["-n", "-1"], ["--format", "fixed"], ["--encoding", "none"], ["--record-bytes", 0]]
)
def test_a_wrong_option_is_status_2(options):
    Path("text").write_text("a\n")
    assert feedline("head", "text", *options).status == 2


@pytest.mark.parametrize("lines", [3, 100_000])
def test_a_closed_pipe_ends_it_quietly(lines):
    Path("text").write_text("a line\n" * lines)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "feedline", "head", "-n", str(lines), "text"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("tfrecord", "tfrecord"),
        ("parquet", "parquet"),
        ("webdataset", "tar"),
        ("recordio", "recordio"),
        ("csv/csvs", "csv"),
        ("sms/SMS*", "text"),
    ],
)
def test_the_samples(samples, pattern, kind):
    entries = feedline("inspect", samples / pattern, "--json").json["files"]
    assert {entry["format"] for entry in entries} == {kind}
    counts = [sum(1 for _ in pasted({"code": code})) for code in {entry["code"] for entry in entries}]
    assert sum(counts) == feedline("verify", samples / pattern, "--json").json["records"] > 0
    assert all(entry["records"] for entry in feedline("head", samples / pattern, "--json").json["files"])
