"""The sources of records, lines and archives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from feedline._files.base import (
    E_co,
    FileDataset,
    FileOptions,
    IndexKeywords,
    IndexOptions,
    ReadKeywords,
    catalog_if_indexed,
    expand_options,
)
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

U = TypeVar("U")


class TFRecordDataset(FileDataset[E_co]):
    """The records of TFRecord files, as `bytes`. Both checksums of each record are verified.

    Every file source takes the keywords from `with_keys` on, except that only some take `index` and `index_dir`.

    Args:
        filenames: A path, a URL, a folder, or a pattern such as `train-*` or `train-{000..099}`. It may also be a list
            of those, or a dataset of paths.
        compression_type: `"GZIP"`, `"ZLIB"`, `"ZSTD"`, `"BZ2"`, `"XZ"`, or `""` for none. By default it is detected
            from each file's content.
        with_keys: Whether elements are pairs `("path:n", value)`, where n is the record's number in its file, from 1.
        num_parallel_reads: How many files are read at once. They take turns, one record each, so this changes the
            order. `fl.AUTOTUNE` means 16. By default, files are read one after another.
        on_corrupt: What to do about damage. `"error"` raises after the good records. `"skip"` logs and drops the
            damaged record, and the rest of its file if the next record cannot be found.
        max_record_bytes: A longer record counts as damage. It is 1 GiB by default.
        index: Whether to make the dataset indexable, so that `len`, `ds[i]` and `shuffle()` without a buffer work.
            Each file is scanned once for its records' offsets, when they are first needed. It must be uncompressed.
        index_dir: The folder that keeps those offsets. By default it is `feedline/indexes` in the user's cache folder.
        buffer_size: Accepted for tf.data's sake, like `name`. It has no effect.

    Raises:
        InvalidArgumentError: An argument is wrong, a path does not exist, or a pattern matches nothing.
        DataLossError: While reading: a file is damaged or cut short. The message names the file and the record.

    >>> with fl.TFRecordWriter("data.tfrecord") as writer:
    ...     writer.write(b"first")
    >>> list(fl.TFRecordDataset("data.tfrecord"))
    [b'first']
    >>> list(fl.TFRecordDataset("*.tfrecord", with_keys=True))
    [('data.tfrecord:1', b'first')]
    """

    @overload
    def __init__(
        self: TFRecordDataset[bytes],
        filenames: Any,
        compression_type: str | None = None,
        *,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TFRecordDataset[tuple[str, bytes]],
        filenames: Any,
        compression_type: str | None = None,
        *,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TFRecordDataset[Any],
        filenames: Any,
        compression_type: str | None = None,
        *,
        with_keys: bool,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @expand_options
    def __init__(self, filenames: Any, compression_type: str | None = None, **options: Unpack[IndexOptions]) -> None:
        records = TFRecordFormat(compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, records, options, catalog=catalog_if_indexed(TFRecordFraming(records), options))


class TextLineDataset(FileDataset[E_co]):
    """The lines of text files, as `str`, without their line ends.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        compression_type: As for `TFRecordDataset`.
        encoding: The text's encoding, unless the file starts with a byte order mark. None gives lines as `bytes`.
        skip_header_lines: How many lines to leave out at the start of each file. Keys still count them.
        **options: The keywords of every file source, which `TFRecordDataset` explains. `index=True` gives random
            access to uncompressed files.

    Raises:
        InvalidArgumentError: An argument is wrong.
        DataLossError: While reading: a line cannot be decoded or is too long, or a compressed file is damaged.

    >>> from pathlib import Path
    >>> _ = Path("notes.txt").write_text("title\\nfirst\\nsecond\\n")
    >>> list(fl.TextLineDataset("notes.txt", skip_header_lines=1))
    ['first', 'second']
    >>> next(iter(fl.TextLineDataset("notes.txt", encoding=None)))
    b'title'
    """

    @overload
    def __init__(
        self: TextLineDataset[str],
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: str = "utf-8",
        skip_header_lines: int = 0,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TextLineDataset[tuple[str, str]],
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: str = "utf-8",
        skip_header_lines: int = 0,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TextLineDataset[bytes],
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: None,
        skip_header_lines: int = 0,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TextLineDataset[tuple[str, bytes]],
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: None,
        skip_header_lines: int = 0,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TextLineDataset[Any],
        filenames: Any,
        compression_type: str | None = None,
        *,
        encoding: str | None = "utf-8",
        skip_header_lines: int = 0,
        with_keys: bool = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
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


class FixedLengthRecordDataset(FileDataset[E_co]):
    """Records that all have one size, as `bytes`, such as those of CIFAR and MNIST. Uncompressed files are indexable.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        record_bytes: The size of each record.
        header_bytes: How many bytes to leave out at the start of each file.
        footer_bytes: How many bytes to leave out at the end of each file.
        compression_type: As for `TFRecordDataset`. Since a record may start with any bytes, compression is detected
            only if the file's suffix, such as `.gz`, agrees with its content.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong.
        DataLossError: While reading: a file ends with a partial record, or is shorter than its header and footer.

    >>> from pathlib import Path
    >>> _ = Path("pairs.bin").write_bytes(b"#aabbcc")
    >>> pairs = fl.FixedLengthRecordDataset("pairs.bin", record_bytes=2, header_bytes=1)
    >>> list(pairs), pairs[-1]
    ([b'aa', b'bb', b'cc'], b'cc')
    """

    @overload
    def __init__(
        self: FixedLengthRecordDataset[bytes],
        filenames: Any,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression_type: str | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: FixedLengthRecordDataset[tuple[str, bytes]],
        filenames: Any,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression_type: str | None = None,
        with_keys: Literal[True],
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: FixedLengthRecordDataset[Any],
        filenames: Any,
        record_bytes: int,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        *,
        compression_type: str | None = None,
        with_keys: bool,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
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


class TarDataset(FileDataset[E_co]):
    """The samples of WebDataset tar archives, as dicts `{"__key__": str, field: bytes}`.

    A file's name is split at the first dot of its base name into a key and a field, so `a.txt` is the field `txt` of
    the sample `a`. Files of one sample must be next to each other in the archive.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        compression_type: As for `TFRecordDataset`.
        **options: The keywords of every file source, which `TFRecordDataset` explains. `index=True` gives random
            access to uncompressed files.

    Raises:
        InvalidArgumentError: An argument is wrong.
        DataLossError: While reading: an archive is damaged, cut short or unsupported, or a sample repeats a field.

    >>> import pathlib, tarfile
    >>> with tarfile.open("shard.tar.gz", "w:gz") as archive:
    ...     for name, text in ("a.txt", "a cat"), ("a.cls", "3"):
    ...         _ = pathlib.Path(name).write_text(text)
    ...         archive.add(name)
    >>> list(fl.TarDataset("shard.tar.gz"))
    [{'__key__': 'a', 'txt': b'a cat', 'cls': b'3'}]
    """

    @overload
    def __init__(
        self: TarDataset[dict[str, Any]],
        filenames: Any,
        *,
        compression_type: str | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TarDataset[tuple[str, dict[str, Any]]],
        filenames: Any,
        *,
        compression_type: str | None = None,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: TarDataset[Any],
        filenames: Any,
        *,
        compression_type: str | None = None,
        with_keys: bool,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @expand_options
    def __init__(self, filenames: Any, *, compression_type: str | None = None, **options: Unpack[IndexOptions]) -> None:
        samples = TarFormat(compression_type, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, samples, options, catalog=catalog_if_indexed(TarFraming(samples), options))


class RecordIODataset(FileDataset[E_co], format=RecordIOFormat):
    """The records of PaddlePaddle RecordIO files, as `bytes`. Every checksum is verified.

    It reads the files of both the Go library (Paddle v2) and the C++ one (Fluid). MXNet's RecordIO is another format.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        compression_type: As for `TFRecordDataset`. It is for a file that was compressed as a whole. Chunks that are
            compressed with snappy or gzip inside the file need no argument.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong.
        DataLossError: While reading: a chunk is damaged, or a file is cut short.

    >>> import pathlib, struct, zlib
    >>> chunk = struct.pack("<I", 5) + b"first"
    >>> header = struct.pack("<5I", 0x01020304, zlib.crc32(chunk), 0, len(chunk), 1)
    >>> _ = pathlib.Path("data.recordio").write_bytes(header + chunk)
    >>> list(fl.RecordIODataset("data.recordio"))
    [b'first']
    """

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: RecordIODataset[bytes],
            filenames: Any,
            *,
            compression_type: str | None = None,
            with_keys: Literal[False] = False,
            **options: Unpack[ReadKeywords],
        ) -> None: ...
        @overload
        def __init__(
            self: RecordIODataset[tuple[str, bytes]],
            filenames: Any,
            *,
            compression_type: str | None = None,
            with_keys: Literal[True],
            **options: Unpack[ReadKeywords],
        ) -> None: ...
        @overload
        def __init__(
            self: RecordIODataset[Any],
            filenames: Any,
            *,
            compression_type: str | None = None,
            with_keys: bool,
            **options: Unpack[ReadKeywords],
        ) -> None: ...
        def __init__(self, filenames: Any, **options: Any) -> None: ...


class RecordDataset(FileDataset[E_co]):
    """The records of files in a format of your own. A restore goes straight to the saved offset.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        read_record: Takes a binary file at a record's start, reads that record and returns it, or returns None at the
            end. It must keep nothing from one call to the next, and is not called once no bytes are left.
        compression_type: As for `TFRecordDataset`. The function sees the decompressed bytes.
        **options: The keywords of every file source, which `TFRecordDataset` explains. `index=True` gives random
            access to uncompressed files.

    Raises:
        DataLossError: While reading, if `read_record` raises. `on_corrupt="skip"` drops the rest of that file.

    >>> import pathlib, pickle
    >>> _ = pathlib.Path("mine.pickles").write_bytes(pickle.dumps({"n": 1}) + pickle.dumps({"n": 2}))
    >>> list(fl.RecordDataset("mine.pickles", pickle.load))
    [{'n': 1}, {'n': 2}]
    """

    @overload
    def __init__(
        self: RecordDataset[U],
        filenames: Any,
        read_record: Callable[[Any], U | None],
        *,
        compression_type: str | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: RecordDataset[tuple[str, U]],
        filenames: Any,
        read_record: Callable[[Any], U | None],
        *,
        compression_type: str | None = None,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: RecordDataset[Any],
        filenames: Any,
        read_record: Callable[[Any], Any],
        *,
        compression_type: str | None = None,
        with_keys: bool,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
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
