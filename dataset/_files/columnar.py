"""The sources of tables stored as columns. pyarrow is imported when one is built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from feedline._files.base import E_co, FileDataset, FileOptions, ReadKeywords, expand_options
from feedline._sources.files import Files
from feedline._sources.paths import Paths
from feedline._sources.tables import CountedTableFiles, IndexedTableFiles
from feedline.formats.arguments import check_columns
from feedline.formats.columns.blocks import StringBlock, object_array
from feedline.formats.records.format import OnDamage, RecordFormat
from feedline.iterators.plans.specs import TensorSpec

if TYPE_CHECKING:
    from feedline.formats.arrow.tables import ColumnarFormat
    from feedline.formats.parquet.format import ParquetFormat


class ParquetKeywords(ReadKeywords, total=False):
    """The keywords of `ParquetDataset` that leave the elements' type alone."""

    filters: Any
    partitioning: Literal["hive"] | None
    int96_unit: Literal["ns", "us", "ms", "s"]


class ParquetDataset(FileDataset[E_co]):
    """The rows of Parquet files, as dicts. Values keep their types, and a null is None.

    Without `filters` or `on_corrupt="skip"`, `len` gives the number of rows, which it reads from the files' footers.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        columns: The names of the columns to read, in the order that rows have them. None reads all.
        filters: Which rows to keep, as in `pyarrow.parquet.read_table`: a list of conditions such as
            `("year", ">=", 2020)` that must all hold, a list of such lists of which one must, or a pyarrow expression.
            It may name any column. Row groups and partitions that cannot match are not read.
        partitioning: `"hive"` makes a column of each key in folders named `key=value`.
        int96_unit: The unit of the INT96 timestamps that Spark and Impala write: `"ns"`, `"us"`, `"ms"` or `"s"`.
            Nanoseconds reach only from 1677 to 2262.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong. While reading: a file lacks a column, `filters` does not fit its
            types, or it has a date that `int96_unit` cannot hold.
        DataLossError: While reading: a file is damaged, encrypted or unsupported. The message says which.

    >>> fl.Dataset.from_tensor_slices({"id": [1, 2, 3], "word": ["a", "b", "c"]}).write_parquet("words.parquet")
    >>> next(iter(fl.ParquetDataset("words.parquet").batch(2)))
    {'id': array([1, 2]), 'word': array(['a', 'b'], dtype=object)}
    >>> list(fl.ParquetDataset("words.parquet", ["word"], filters=[("id", ">", 1)]))
    [{'word': 'b'}, {'word': 'c'}]
    """

    @overload
    def __init__(
        self: ParquetDataset[dict[str, Any]],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: Literal[False] = False,
        **options: Unpack[ParquetKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: ParquetDataset[tuple[str, dict[str, Any]]],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: Literal[True],
        **options: Unpack[ParquetKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: ParquetDataset[Any],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: bool,
        **options: Unpack[ParquetKeywords],
    ) -> None: ...
    @expand_options
    def __init__(
        self,
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        filters: Any = None,
        partitioning: Literal["hive"] | None = None,
        int96_unit: Literal["ns", "us", "ms", "s"] = "ns",
        **options: Unpack[FileOptions],
    ) -> None:
        from feedline.formats.parquet.format import ParquetFormat

        if filters is not None:
            from feedline.formats.parquet.filters import RowFilter

            filters = RowFilter(filters)
        skips, limit = options["on_corrupt"] == "skip", options["max_record_bytes"]
        rows = ParquetFormat(check_columns(columns), filters, partitioning, int96_unit, skips, max_record_bytes=limit)
        self._read_files(filenames, rows, options)
        files = self._plan
        assert isinstance(files, Files)
        counter = None if skips or filters else rows.count
        learn = _learn_partitions if partitioning else _learn_columns
        self._plan = CountedTableFiles(
            files.input, files.reading, files.parallel_reads, learn, not partitioning, count_rows=counter
        )


class ArrowDataset(FileDataset[E_co]):
    """The rows of Arrow IPC files and streams, Feather files, and the folders of Hugging Face's `save_to_disk`.

    Rows are dicts, whose values are those that `ParquetDataset` gives. The dataset is indexable. Of an uncompressed
    file, only the rows that are asked for are read; a compressed one is decoded a record batch at a time.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        columns: The names of the columns to read, in the order that rows have them. None reads all.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong, or the folder holds several splits. While reading: a file lacks a
            column.
        DataLossError: While reading: a file is damaged or unsupported. The message says which.

    >>> import pyarrow as pa
    >>> table = pa.table({"id": [1, 2, 3], "word": ["a", "b", "c"]})
    >>> with pa.ipc.new_file("words.arrow", table.schema) as writer:
    ...     writer.write(table)
    >>> words = fl.ArrowDataset("words.arrow", ["word"])
    >>> len(words), words[-1]
    (3, {'word': 'c'})
    """

    @overload
    def __init__(
        self: ArrowDataset[dict[str, Any]],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: Literal[False] = False,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: ArrowDataset[tuple[str, dict[str, Any]]],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: Literal[True],
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: ArrowDataset[Any],
        filenames: Any,
        columns: Sequence[str] | None = None,
        *,
        with_keys: bool,
        **options: Unpack[ReadKeywords],
    ) -> None: ...
    @expand_options
    def __init__(self, filenames: Any, columns: Sequence[str] | None = None, **options: Unpack[FileOptions]) -> None:
        from feedline.formats.arrow.format import ArrowFormat
        from feedline.formats.arrow.positions import ArrowCatalog
        from feedline.formats.arrow.saved import without_descriptions

        rows = ArrowFormat(check_columns(columns), max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, rows, options)
        files = self._plan
        assert isinstance(files, Files)
        names = files.input
        if isinstance(names, Paths):
            names = Paths(StringBlock(object_array(without_descriptions(names.paths))))
        self._plan = IndexedTableFiles(names, files.reading, files.parallel_reads, ArrowCatalog(rows), _learn_columns)


def _learn_columns(table: ColumnarFormat, paths: Iterable[str], on_damage: OnDamage) -> tuple[RecordFormat, Any]:
    return table, _first_schema(table, paths, on_damage)[1]


def _learn_partitions(parquet: ParquetFormat, paths: Iterator[str], on_damage: OnDamage) -> tuple[RecordFormat, Any]:
    from feedline.formats.parquet.partitions import partition_schema

    listed = list(paths)
    parquet = replace(parquet, partitions=partition_schema(listed))
    schema, spec = _first_schema(parquet, listed, on_damage)
    return replace(parquet, first_schema=schema), spec


def _first_schema(table: ColumnarFormat, paths: Iterable[str], on_damage: OnDamage) -> tuple[Any, Any]:
    """The Arrow schema of the first sound file, and the spec of its rows."""
    from feedline.formats.columns.from_arrow import spec_of_type

    for path in paths:
        if (schema := table.schema(path, on_damage)) is not None:
            return schema, {field.name: spec_of_type(field.type, TensorSpec) for field in table.fields(schema, path)}
    return None, None
