"""The keywords that all file sources share, and a source made from one format class."""

import inspect
import os
import pickle
import pydoc
from dataclasses import dataclass

import numpy as np
import pytest

import feedline as fl
from feedline._cli.formats import FORMATS
from feedline._files.base import FileDataset
from feedline.formats.columns.blocks import object_array
from feedline.formats.records.stream_format import Found, StreamFormat, resume_at

SOURCES = [each.source for each in FORMATS.values()]


@dataclass(frozen=True)
class PairFormat(StreamFormat):
    """Two bytes a record."""

    compression_type: str | None = None

    def settings(self):
        return {"format": "pairs"}

    def _scan(self, window, offset):
        resume_at(window, offset)
        while record := bytes(window.need(2)):
            window.advance(len(record))
            yield Found(object_array([record]), np.array([window.offset]))


class PairDataset(FileDataset[bytes], format=PairFormat): ...


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(b"aabbcc")
    return tmp_path / "data"


def test_one_class_and_one_line_make_a_source(path):
    assert list(PairDataset(path, with_keys=True))[1] == (f"{path}:2", b"bb")
    assert list(pickle.loads(pickle.dumps(PairDataset(path)))) == [b"aa", b"bb", b"cc"]
    assert PairDataset(path).element_spec == fl.TensorSpec((), bytes)
    assert PairDataset.__doc__ == "Two bytes a record."
    assert "PairDataset" in str(iter(PairDataset(path)).state_dict())
    fl.testing.assert_resumable(PairDataset([path, path], num_parallel_reads=2).shuffle(3))


def test_a_pickled_source_can_still_shuffle_its_files(path):
    for source in PairDataset([path, path]), fl.TextLineDataset([path, path]):
        assert list(pickle.loads(pickle.dumps(source)).shuffle_files(0)) == list(source.shuffle_files(0))


def test_a_pipe_is_refused_as_one(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match=r"is a pipe or a device.*from_generator"):
        list(fl.TextLineDataset(tmp_path / "pipe"))


@pytest.mark.parametrize("source", SOURCES)
def test_shared_keywords_are_shown_and_checked(source, path):
    assert inspect.signature(source).parameters["on_corrupt"].default == "error"
    assert "with_keys" in pydoc.render_doc(source.__init__)
    arguments = (path, 2) if source is fl.FixedLengthRecordDataset else (path,)
    with pytest.raises(TypeError, match=rf"{source.__name__}\(\) got an unexpected keyword argument 'with_key'"):
        source(*arguments, with_key=True)
    with pytest.raises(fl.InvalidArgumentError, match="max_record_bytes must be at least 1"):
        source(*arguments, max_record_bytes=0)


def test_a_source_without_an_index_refuses_the_keyword(path):
    with pytest.raises(TypeError, match="'index'"):
        fl.RecordIODataset(path, index=True)


def test_a_subclass_keeps_the_name_in_checkpoints(path):
    class Lines(fl.TextLineDataset):
        def __init__(self, **options):
            super().__init__(path, **options)

    iterator = iter(Lines(with_keys=True))
    iterator.load_state_dict(iter(fl.TextLineDataset(path, with_keys=True)).state_dict())
    assert list(iterator) == [(f"{path}:1", "aabbcc")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32"])
def test_csv_takes_a_limit_beyond_64_bits(path, encoding):
    path.write_text('a,b\n1,"x\ny"\n2,"never closed\n', encoding)
    assert list(fl.CsvDataset(path, max_record_bytes=1 << 70, on_corrupt="skip")) == [{"a": 1, "b": "x\ny"}]


def test_the_commands_read_a_source_that_is_exported(path, run_python):
    script = f"""
        import feedline as fl
        from feedline._files.base import FileDataset
        from feedline.formats.text import TextFormat

        class NoteDataset(FileDataset, format=TextFormat): ...

        fl.NoteDataset = NoteDataset
        fl.__all__.append("NoteDataset")
        from feedline._cli.main import main
        main(["inspect", {str(path.rename(path.with_suffix(".note")))!r}])
    """
    assert "ds = fl.NoteDataset(" in run_python(script).stdout
