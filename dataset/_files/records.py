"""The sources of records, lines and archives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from feedline._files.base import FileDataset, FileOptions, IndexOptions, catalog_if_indexed, expand_options
from feedline.formats.arguments import function
from feedline.formats.fixed_length import FixedFraming, FixedLengthFormat
from feedline.formats.recordio import RecordIOFormat
from feedline.formats.records.custom import CustomFormat, CustomFraming
from feedline.formats.records.random_access import Catalog
from feedline.formats.text import LineFraming, TextFormat
from feedline.formats.tfrecord import TFRecordFormat, TFRecordFraming
from feedline.formats.webdataset import TarFormat, TarFraming
from feedline.iterators.plans.prose import function_name
from feedline.iterators.runtime.aliasing import secured


class TFRecordDataset(FileDataset[Any]):
    """The records of TFRecord files, as `bytes`. Both checksums are verified, and compression is detected.

    >>> with fl.TFRecordWriter("data.tfrecord") as writer:
    ...     writer.write(b"first")
    >>> list(fl.TFRecordDataset("data.tfrecord"))
    [b'first']
    """

    @expand_options
    def __init__(self, filenames: Any, compression_type: str | None = None, **options: Unpack[IndexOptions]) -> None:
        records = TFRecordFormat(compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, records, options, catalog=catalog_if_indexed(TFRecordFraming(records), options))


class TextLineDataset(FileDataset[Any]):
    """The lines of text files without their line ends, as `str`, or as `bytes` with `encoding=None`."""

    @expand_options
    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: str | None = "utf-8",
        skip_header_lines: int = 0,
        **options: Unpack[IndexOptions],
    ) -> None:
        lines = TextFormat(compression_type, encoding, skip_header_lines, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, lines, options, catalog=catalog_if_indexed(LineFraming(lines), options))


class FixedLengthRecordDataset(FileDataset[Any]):
    """Records of `record_bytes` each, as `bytes`, from between each file's header and footer."""

    @expand_options
    def __init__(
        self,
        filenames: Any,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression_type: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        sizes = record_bytes, header_bytes or 0, footer_bytes or 0
        records = FixedLengthFormat(*sizes, compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, records, options, catalog=Catalog(FixedFraming(records), None))


class TarDataset(FileDataset[Any]):
    """The samples of WebDataset tar archives, compressed or not, as `{"__key__": str, field: bytes}`.

    A file's name is split at the first dot of its base name into key and field. Neighbours with one key are a sample.
    With `index=True`, uncompressed archives can be read by position, and `index_dir` says where the indexes are kept.

    >>> import pathlib, tarfile
    >>> with tarfile.open("shard.tar.gz", "w:gz") as archive:
    ...     for name, text in ("a.txt", "a cat"), ("a.cls", "3"):
    ...         _ = pathlib.Path(name).write_text(text)
    ...         archive.add(name)
    >>> list(fl.TarDataset("shard.tar.gz"))
    [{'__key__': 'a', 'txt': b'a cat', 'cls': b'3'}]
    """

    @expand_options
    def __init__(self, filenames: Any, *, compression_type: str | None = None, **options: Unpack[IndexOptions]) -> None:
        samples = TarFormat(compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, samples, options, catalog=catalog_if_indexed(TarFraming(samples), options))


class RecordIODataset(FileDataset[Any], format=RecordIOFormat):
    """The records of PaddlePaddle RecordIO files, as `bytes`.

    Files of the Go library (Paddle v2) and of the C++ one (Fluid) are both read, and every checksum is verified. Each
    chunk names its own compression: none, snappy or gzip. `compression_type` is for a file compressed as a whole.
    """


class RecordDataset(FileDataset[Any]):
    """The records of files in a format of your own. A restore goes straight to the saved offset.

    Args:
        filenames: A path, folder, URL, glob or brace range, a list of them, or a dataset of paths.
        read_record: Takes a binary file at a record's start, reads that record and returns it, or returns None at the
            end. It must keep nothing from one call to the next, and is not called once no bytes are left.
        compression_type: As for `TFRecordDataset`. The function sees the decompressed bytes.
        **options: The keywords of every file source. `index=True` gives random access to uncompressed files.

    Raises:
        DataLossError: While reading, if `read_record` raises. `on_corrupt="skip"` drops the rest of that file.

    >>> import pathlib, pickle
    >>> _ = pathlib.Path("mine.pickles").write_bytes(pickle.dumps({"n": 1}) + pickle.dumps({"n": 2}))
    >>> list(fl.RecordDataset("mine.pickles", pickle.load))
    [{'n': 1}, {'n': 2}]
    """

    @expand_options
    def __init__(
        self,
        filenames: Any,
        read_record: Callable[[Any], Any],
        *,
        compression_type: str | None = None,
        **options: Unpack[IndexOptions],
    ) -> None:
        read, name = partial(_fresh_record, function("read_record", read_record)), function_name(read_record)
        records = CustomFormat(read, name, compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, records, options, catalog=catalog_if_indexed(CustomFraming(records), options))


def _fresh_record(read_record: Callable[[Any], Any], file: Any) -> Any:
    """A function may read every record into one buffer."""
    return secured([read_record(file)])
