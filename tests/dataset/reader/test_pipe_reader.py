import gzip
import os
import shlex
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.reader import PipeReader


def cat(folder, data):
    (folder / "some data").write_bytes(data)
    return shlex.join(["cat", str(folder / "some data")])


@settings(max_examples=60)
@given(st.text("aé\n\r|", max_size=30), st.sampled_from(["\n", "\r\n", "||"]), st.integers(1, 9), st.data())
def test_lines_do_not_depend_on_reads_or_members(tmp_path, text, line_break, bufsize, data):
    raw, cut = text.encode(), data.draw(st.integers(0, 30))
    expected = text.split(line_break)
    expected = expected if expected[-1] else expected[:-1]
    stored = [
        ("plain", raw),
        ("gzip", gzip.compress(raw[:cut]) + gzip.compress(raw[cut:])),
        ("gzip", zlib.compress(raw)),
    ]
    file_type, content = data.draw(st.sampled_from(stored))
    pipe = PipeReader(cat(tmp_path, content), bufsize, file_type)
    assert list(pipe.get_line(line_break=line_break)) == expected
    assert b"".join(pipe.get_line(cut_lines=False)) == raw


def test_no_shell_is_run():
    assert list(PipeReader("echo 'a  b' $HOME * | wc").get_line()) == ["a  b $HOME * | wc"]


def test_a_failure_comes_after_the_finished_lines_with_the_error_output():
    lines = PipeReader("sh -c 'printf \"one\\ntw\"; seq 50000 >&2; echo disk on fire >&2; exit 3'").get_line()
    assert next(lines) == "one"
    with pytest.raises(fl.DataLossError, match=r"(?s)status 3: .*50000\ndisk on fire"):
        next(lines)


def test_a_failure_is_reported_before_the_damage_that_it_caused(tmp_path):
    command = cat(tmp_path, gzip.compress(b"one\ntwo\n")[:-6])
    with pytest.raises(fl.DataLossError, match="cut short"):
        list(PipeReader(command, file_type="gzip").get_line())
    with pytest.raises(fl.DataLossError, match=r"status 1: .*absent"):
        list(PipeReader(f"{command} {tmp_path}/absent", file_type="gzip").get_line())
    with pytest.raises(fl.DataLossError, match="damaged"):
        list(PipeReader("yes", file_type="gzip").get_line())


def test_stopping_early_ends_the_command():
    lines = PipeReader("sh -c 'echo $$; exec sleep 100'").get_line()
    pid = int(next(lines))
    del lines
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_text_that_is_not_utf8(tmp_path):
    command = cat(tmp_path, b"a\n\xe9\n")
    with pytest.raises(fl.DataLossError, match="Line 2"):
        list(PipeReader(command).get_line())
    assert list(PipeReader(command, encoding="latin1").get_line()) == ["a", "é"]
    assert list(PipeReader(command, encoding=None).get_line()) == [b"a", b"\xe9"]


def test_get_line_is_a_reader():
    fl.testing.assert_resumable(fl.Dataset.from_reader(PipeReader("seq 6").get_line).shuffle(3))


def test_bad_arguments():
    with pytest.raises(TypeError, match="string"):
        PipeReader(["cat"])
    for arguments in [("cat", 1, "zip"), ("cat 'a",), (" ",), ("cat", 0)]:
        with pytest.raises(fl.InvalidArgumentError):
            PipeReader(*arguments)
    with pytest.raises(fl.InvalidArgumentError, match="line_break"):
        PipeReader("cat").get_line(line_break="")
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        list(PipeReader("no-such-program").get_line())
