"""The sources of tables stored as columns. pyarrow is imported when one is built."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from feedline._files.base import FileDataset, FileOptions, expand_options
from feedline._sources.files import Files
from feedline._sources.tables import TableFiles
from feedline.formats.records.format import OnDamage, RecordFormat
from feedline.iterators.plans.specs import TensorSpec

if TYPE_CHECKING:
    from feedline.formats.parquet import ParquetFormat


class ParquetDataset(FileDataset[dict[str, Any]]):
    """The rows of Parquet files, as dicts of the `columns` named, or of all. Values keep their types; a null is None.

    >>> fl.Dataset.from_tensor_slices({"id": [1, 2], "word": ["a", "b"]}).write_parquet("words.parquet")
    >>> next(iter(fl.ParquetDataset("words.parquet").batch(2)))
    {'id': array([1, 2]), 'word': array(['a', 'b'], dtype=object)}
    """

    @expand_options
    def __init__(self, filenames: Any, columns: Sequence[str] | None = None, **options: Unpack[FileOptions]) -> None:
        from feedline.formats.parquet import ParquetFormat, check_columns

        rows = ParquetFormat(check_columns(columns), max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, rows, options)
        files = self._plan
        assert isinstance(files, Files)
        self._plan = TableFiles(files.input, files.reading, files.parallel_reads, _learn_parquet, independent=True)


def _learn_parquet(parquet: ParquetFormat, paths: Iterator[str], on_damage: OnDamage) -> tuple[RecordFormat, Any]:
    from feedline.formats.columns.from_arrow import spec_of_type

    fields = next(filter(None, (parquet.fields(path, on_damage) for path in paths)), None)
    return parquet, fields and {field.name: spec_of_type(field.type, TensorSpec) for field in fields}
