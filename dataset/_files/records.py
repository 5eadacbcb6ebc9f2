"""What every file source shares, and the sources of raw records and archives."""

from __future__ import annotations

from typing import Any, TypeVar

from feedline._dataset import Dataset
from feedline._sources.files import Files, Reading
from feedline._sources.indexed_files import IndexedFiles
from feedline._sources.paths import make_paths
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.fixed_length import FixedFraming, FixedLengthFormat
from feedline.formats.recordio import RecordIOFormat
from feedline.formats.records.format import DEFAULT_MAX_RECORD_BYTES, RecordFormat
from feedline.formats.records.framing import Framing
from feedline.formats.records.random_access import Catalog
from feedline.formats.storage.files import path_text
from feedline.formats.text import LineFraming, TextFormat
from feedline.formats.tfrecord import TFRecordFormat, TFRecordFraming
from feedline.formats.webdataset import TarFormat
from feedline.iterators.plans.parallelism import parallelism
from feedline.iterators.plans.placeholders import build_or_defer, fed_separately
from feedline.iterators.plans.specs import TensorSpec

T_co = TypeVar("T_co", covariant=True)

BYTES_SPEC = TensorSpec((), bytes)
STR_SPEC = TensorSpec((), str)


class FileDataset(Dataset[T_co]):
    """The base of the file sources. `record_spec` is None if only the data can tell. `framing` gives indexing."""

    def __init__(
        self,
        filenames: Any,
        record_format: RecordFormat,
        record_spec: Any,
        *,
        with_keys: bool,
        num_parallel_reads: int | None,
        on_corrupt: str,
        framing: Framing | None = None,
        index_dir: Any = None,
    ) -> None:
        if on_corrupt not in ("error", "skip"):
            raise InvalidArgumentError(f'on_corrupt must be "error" or "skip", not {on_corrupt!r}')
        if isinstance(filenames, Dataset):
            paths, self._epoch = filenames._plan, filenames._epoch
        else:
            paths = build_or_defer("list_files", make_paths, (), fed_separately(filenames), spec=STR_SPEC)
        call = next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("feedline."))
        reading = Reading(call, record_format, record_spec, bool(with_keys), on_corrupt)
        reads = parallelism(num_parallel_reads, name="num_parallel_reads").calls
        if framing is None:
            self._plan = Files(paths, reading, reads)
        else:
            catalog = Catalog(framing, None if index_dir is None else path_text(index_dir))
            self._plan = IndexedFiles(paths, reading, reads, catalog)


def indexed(index: bool, framing: Framing) -> Framing | None:
    """`framing` if an index was asked for."""
    if index and framing.format.compression_type:
        raise InvalidArgumentError(
            "index=True needs uncompressed files. Decompress them, or leave it out and shuffle with a buffer_size."
        )
    return framing if index else None


class TFRecordDataset(FileDataset[Any]):
    """The records of TFRecord files, as `bytes`. Both checksums are verified, and compression is detected.

    >>> with fl.TFRecordWriter("data.tfrecord") as writer:
    ...     writer.write(b"first")
    >>> list(fl.TFRecordDataset("data.tfrecord"))
    [b'first']
    """

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        *,
        with_keys: bool = False,
        num_parallel_reads: int | None = None,
        on_corrupt: str = "error",
        max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
        index: bool = False,
        index_dir: Any = None,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> None:
        record_format = TFRecordFormat(compression_type, max_record_bytes)
        super().__init__(
            filenames,
            record_format,
            BYTES_SPEC,
            with_keys=with_keys,
            num_parallel_reads=num_parallel_reads,
            on_corrupt=on_corrupt,
            framing=indexed(index, TFRecordFraming(record_format)),
            index_dir=index_dir,
        )


class TextLineDataset(FileDataset[Any]):
    """The lines of text files without their line ends, as `str`, or as `bytes` with `encoding=None`."""

    def __init__(
        self,
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: str | None = "utf-8",
        skip_header_lines: int = 0,
        with_keys: bool = False,
        num_parallel_reads: int | None = None,
        on_corrupt: str = "error",
        max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
        index: bool = False,
        index_dir: Any = None,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> None:
        record_format = TextFormat(compression_type, encoding, skip_header_lines, max_record_bytes)
        super().__init__(
            filenames,
            record_format,
            BYTES_SPEC if encoding is None else STR_SPEC,
            with_keys=with_keys,
            num_parallel_reads=num_parallel_reads,
            on_corrupt=on_corrupt,
            framing=indexed(index, LineFraming(record_format)),
            index_dir=index_dir,
        )


class FixedLengthRecordDataset(FileDataset[Any]):
    """Records of `record_bytes` each, as `bytes`, from between each file's header and footer."""

    def __init__(
        self,
        filenames: Any,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression_type: str | None = None,
        with_keys: bool = False,
        num_parallel_reads: int | None = None,
        on_corrupt: str = "error",
        max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> None:
        record_format = FixedLengthFormat(
            record_bytes, header_bytes or 0, footer_bytes or 0, compression_type, max_record_bytes
        )
        super().__init__(
            filenames,
            record_format,
            BYTES_SPEC,
            with_keys=with_keys,
            num_parallel_reads=num_parallel_reads,
            on_corrupt=on_corrupt,
            framing=FixedFraming(record_format),
        )


class TarDataset(FileDataset[Any]):
    """The samples of WebDataset tar archives, compressed or not, as `{"__key__": str, field: bytes}`.

    A file's name is split at the first dot of its base name into key and field. Neighbours with one key are a sample.

    >>> import pathlib, tarfile
    >>> with tarfile.open("shard.tar.gz", "w:gz") as archive:
    ...     for name, text in ("a.txt", "a cat"), ("a.cls", "3"):
    ...         _ = pathlib.Path(name).write_text(text)
    ...         archive.add(name)
    >>> list(fl.TarDataset("shard.tar.gz"))
    [{'__key__': 'a', 'txt': b'a cat', 'cls': b'3'}]
    """

    def __init__(
        self,
        filenames: Any,
        *,
        compression_type: str | None = None,
        with_keys: bool = False,
        num_parallel_reads: int | None = None,
        on_corrupt: str = "error",
        max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            filenames,
            TarFormat(compression_type, max_record_bytes),
            None,
            with_keys=with_keys,
            num_parallel_reads=num_parallel_reads,
            on_corrupt=on_corrupt,
        )


class RecordIODataset(FileDataset[Any]):
    """The records of PaddlePaddle RecordIO files, as `bytes`.

    Files of the Go library (Paddle v2) and of the C++ one (Fluid) are both read, and every checksum is verified. Each
    chunk names its own compression: none, snappy or gzip. `compression_type` is for a file compressed as a whole.
    """

    def __init__(
        self,
        filenames: Any,
        *,
        compression_type: str | None = None,
        with_keys: bool = False,
        num_parallel_reads: int | None = None,
        on_corrupt: str = "error",
        max_record_bytes: int = DEFAULT_MAX_RECORD_BYTES,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            filenames,
            RecordIOFormat(compression_type, max_record_bytes),
            BYTES_SPEC,
            with_keys=with_keys,
            num_parallel_reads=num_parallel_reads,
            on_corrupt=on_corrupt,
        )
