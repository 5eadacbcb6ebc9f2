"""The sources of tables in text: CSV and JSON Lines. pyarrow is imported when one that needs it is built."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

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
from feedline._sources.files import Files
from feedline._sources.paths import Paths
from feedline._sources.tables import Learn, TableFiles
from feedline.formats.arguments import check_columns
from feedline.formats.errors import DataLossError, MissingFileError
from feedline.formats.json_lines import JsonLinesFormat, JsonLinesFraming
from feedline.formats.records.format import OnDamage, RecordFormat
from feedline.iterators.plans.kinds import is_impure
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.specs import TensorSpec

if TYPE_CHECKING:
    from feedline.formats.csv.format import CsvFormat


class CsvKeywords(ReadKeywords, total=False):
    """The keywords of `CsvDataset` that leave the elements' type alone."""

    field_delim: str | None
    use_quote_delim: bool
    na_value: str | Sequence[str]
    select_cols: Sequence[int | str] | None
    encoding: str | None
    column_names: Sequence[str] | None
    skip_header_lines: int | None
    decimal: str | None
    thousands: str | None
    compression_type: str | None


class CsvDataset(FileDataset[E_co]):
    """The rows of CSV files, as dicts named by the header. The delimiter, encoding and number format are detected.

    Rows are tuples instead if `record_defaults` is a list, or if the columns have no names. A column without an entry
    in `record_defaults` is int64, float64 or str, as the start of the first file shows, and an empty number is None.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        record_defaults: A dict with an entry for any of the columns, or a list with one for each selected column. An
            entry is a default for empty fields, which also sets the type (`0` is int64, and `0.0` is float32). Or it
            is a dtype, and then an empty field is an error.
        header: Whether the first row holds names. By default it does, unless `record_defaults` is a list or
            `column_names` is given.
        field_delim: The ASCII character between fields. By default it is a comma, tab, semicolon or `|`, as detected.
        use_quote_delim: Whether double quotes enclose fields. If not, they are ordinary characters.
        na_value: A string, or a list of them, that counts as an empty field.
        select_cols: The columns to read, by name or by position from 0, in the order that rows have them.
        encoding: The text's encoding, unless the file starts with a byte order mark. By default, UTF-8, UTF-16 and
            Windows-1252 are detected.
        column_names: Names for a file that has no header or, with `header=True`, in place of its own.
        skip_header_lines: The number of lines above the table. By default, titles above a header are detected.
        decimal: The decimal sign, `"."` or `","`. By default it is detected.
        thousands: The sign that groups digits: a comma, dot, space or apostrophe, or `""` for none. By default it is
            detected.
        compression_type: As for `TFRecordDataset`.
        **options: The keywords of every file source, which `TFRecordDataset` explains.

    Raises:
        InvalidArgumentError: An argument is wrong. While reading: a file lacks a column, or can be read in two ways.
            The message names the argument that settles it.
        DataLossError: While reading: a row has the wrong number of fields, or a value does not fit its column.

    >>> from pathlib import Path
    >>> _ = Path("prices.csv").write_text("item;price\\ntea;2,5\\nrice;\\n")
    >>> [(row["item"], row["price"] and float(row["price"])) for row in fl.CsvDataset("prices.csv")]
    [('tea', 2.5), ('rice', None)]
    >>> next(iter(fl.CsvDataset("prices.csv", ["", 0.0], header=True).batch(2)))
    (array(['tea', 'rice'], dtype=object), array([2.5, 0. ], dtype=float32))
    """

    @overload
    def __init__(
        self: CsvDataset[dict[str, Any]],
        filenames: Any,
        record_defaults: Mapping[str, Any] | None = None,
        *,
        header: Literal[True] | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[CsvKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: CsvDataset[tuple[str, dict[str, Any]]],
        filenames: Any,
        record_defaults: Mapping[str, Any] | None = None,
        *,
        header: Literal[True] | None = None,
        with_keys: Literal[True],
        **options: Unpack[CsvKeywords],
    ) -> None: ...
    # Tuples are typed `Any`, since mypy refuses a lambda of two arguments for a `tuple[Any, ...]`.
    @overload
    def __init__(
        self: CsvDataset[tuple[str, Any]],
        filenames: Any,
        record_defaults: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        header: bool | None = None,
        with_keys: Literal[True],
        **options: Unpack[CsvKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: CsvDataset[Any],
        filenames: Any,
        record_defaults: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        header: bool | None = None,
        with_keys: bool = False,
        **options: Unpack[CsvKeywords],
    ) -> None: ...
    @expand_options
    def __init__(
        self,
        filenames: Any,
        record_defaults: Sequence[Any] | Mapping[str, Any] | None = None,
        *,
        header: bool | None = None,
        field_delim: str | None = None,
        use_quote_delim: bool = True,
        na_value: str | Sequence[str] = "",
        select_cols: Sequence[int | str] | None = None,
        encoding: str | None = None,
        column_names: Sequence[str] | None = None,
        skip_header_lines: int | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        compression_type: str | None = None,
        **options: Unpack[FileOptions],
    ) -> None:
        from feedline.formats.csv.format import CsvFormat
        from feedline.formats.csv.options import CsvOptions

        csv = CsvOptions(
            record_defaults,
            header=header,
            field_delim=field_delim,
            use_quote_delim=use_quote_delim,
            na_value=na_value,
            select_cols=select_cols,
            encoding=encoding,
            column_names=column_names,
            skip_header_lines=skip_header_lines,
            decimal=decimal,
            thousands=thousands,
        )
        rows = CsvFormat(csv, compression_type, max_record_bytes=options["max_record_bytes"])
        spec = tuple(TensorSpec((), column.dtype) for column in csv.declared.values()) if csv.listed else None
        self._read_files(filenames, rows, options, record_spec=spec)
        if not csv.listed:
            self._plan = _learning(self._plan, _learn_csv, independent=False)
        elif not all(column.is_text for column in csv.declared.values()) and _may_look_ahead(self._plan):
            self._plan = _learning(self._plan, _learn_numerals, independent=False)


class JsonLinesDataset(FileDataset[E_co]):
    """The objects of JSON Lines files, as the dicts that `json.loads` gives. Blank lines are skipped.

    Args:
        filenames: A path, URL, folder or pattern, a list of them, or a dataset of paths.
        compression_type: As for `TFRecordDataset`.
        encoding: The text's encoding, unless the file starts with a byte order mark.
        columns: The keys to keep. Every row then has exactly those, with None for any that its line lacks. The other
            fields are not decoded, which saves time. None keeps all.
        **options: The keywords of every file source, which `TFRecordDataset` explains. `index=True` gives random
            access to uncompressed files.

    Raises:
        InvalidArgumentError: An argument is wrong.
        DataLossError: While reading: a line is not a JSON object. The message names the file and the line.

    >>> from pathlib import Path
    >>> _ = Path("data.jsonl").write_text('{"text": "hi", "ids": [1, 2]}\\n')
    >>> list(fl.JsonLinesDataset("data.jsonl"))
    [{'text': 'hi', 'ids': [1, 2]}]
    >>> list(fl.JsonLinesDataset("data.jsonl", columns=["text", "url"]))
    [{'text': 'hi', 'url': None}]
    """

    @overload
    def __init__(
        self: JsonLinesDataset[dict[str, Any]],
        filenames: Any,
        *,
        compression_type: str | None = None,
        encoding: str = "utf-8",
        columns: Sequence[str] | None = None,
        with_keys: Literal[False] = False,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: JsonLinesDataset[tuple[str, dict[str, Any]]],
        filenames: Any,
        *,
        compression_type: str | None = None,
        encoding: str = "utf-8",
        columns: Sequence[str] | None = None,
        with_keys: Literal[True],
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: JsonLinesDataset[Any],
        filenames: Any,
        *,
        compression_type: str | None = None,
        encoding: str = "utf-8",
        columns: Sequence[str] | None = None,
        with_keys: bool,
        **options: Unpack[IndexKeywords],
    ) -> None: ...
    @expand_options
    def __init__(
        self,
        filenames: Any,
        *,
        compression_type: str | None = None,
        encoding: str = "utf-8",
        columns: Sequence[str] | None = None,
        **options: Unpack[IndexOptions],
    ) -> None:
        names = check_columns(columns)
        rows = JsonLinesFormat(compression_type, encoding, names, max_record_bytes=options["max_record_bytes"])
        self._read_files(filenames, rows, options, catalog=catalog_if_indexed(JsonLinesFraming(rows), options))


def decode_csv(
    line: Any,
    record_defaults: Sequence[Any],
    field_delim: str = ",",
    *,
    use_quote_delim: bool = True,
    na_value: str | Sequence[str] = "",
) -> tuple[Any, ...]:
    """Parses one CSV row, or several, that you already have as text. Nothing is detected.

    Args:
        line: A row as `str` or `bytes`, or a list or array of rows.
        record_defaults: One entry for each column, as for `CsvDataset`: a default, or a dtype if it is required.
        field_delim: The ASCII character between fields.
        use_quote_delim: Whether double quotes enclose fields. If not, they are ordinary characters.
        na_value: A string, or a list of them, that counts as an empty field.

    Returns:
        A tuple with a value for each column or, for several rows, an array for each column.

    Raises:
        InvalidArgumentError: An argument is wrong, or a row does not fit `record_defaults`.

    >>> fl.decode_csv('"Smith, J",', ["", "unknown"])
    ('Smith, J', 'unknown')
    >>> fl.decode_csv(["1,2", "3,"], [0, -1])
    (array([1, 3]), array([ 2, -1]))
    """
    from feedline.formats.csv.decoder import CsvDecoder

    return CsvDecoder(record_defaults, field_delim, use_quote_delim, na_value).decode_now(line)


def _learning(files: Node, learn: Learn, *, independent: bool) -> Node:
    assert isinstance(files, Files)
    return TableFiles(files.input, files.reading, files.parallel_reads, learn, independent)


def _may_look_ahead(files: Node) -> bool:
    """Whether there may be several paths, and taking the first an extra time uses up no generator."""
    names = files.inputs[0]
    if isinstance(names, Paths):
        return names.cardinality() > 1
    return not is_impure(names)


def _learn_csv(csv: CsvFormat, paths: Iterator[str], on_damage: OnDamage) -> tuple[RecordFormat, Any]:
    """A file with a header and no rows says nothing of types or numbers, so the next is asked."""
    found = None
    for path in paths:
        found = csv.survey(path, on_damage) or found
        if found and not found.guessed:
            csv = replace(csv, known=csv.known._replace(schema=found.schema, precedent=found.precedent))
            if found.precedent:
                break
    if found is None:
        return csv, None
    spec = {key: TensorSpec((), column.dtype) for key, column in found.schema.items()}
    return csv, spec if csv.options.gives_dicts else tuple(spec.values())


def _learn_numerals(csv: CsvFormat, paths: Iterator[str], on_damage: OnDamage) -> tuple[RecordFormat, Any]:
    """Declared columns can be read without the first file, so its faults are left to the pass that reads it."""
    with suppress(DataLossError, MissingFileError):
        return _learn_csv(csv, paths, on_damage)
    return csv, None
