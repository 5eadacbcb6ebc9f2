"""Sources that read archives of records."""

from __future__ import annotations

from typing import Any

from feedline._file_datasets import BYTES_SPEC, FileDataset
from feedline.formats.recordio import RecordIOFormat
from feedline.formats.records import DEFAULT_MAX_RECORD_BYTES
from feedline.formats.webdataset import TarFormat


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
