"""`write_parquet`. A file has one schema, which is fixed as soon as every column has shown a value."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.formats.columns.sizes import size_of
from feedline.formats.columns.to_arrow import arrow_column, has_untyped_part
from feedline.formats.columns.trees import outline
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.files import atomic_write, path_text
from feedline.formats.storage.writing import spool_for
from feedline.iterators.plans.nodes import INFINITE

if TYPE_CHECKING:
    from feedline._dataset import Dataset

GROUP_ROWS = 1 << 16
GROUP_BYTES = 1 << 24

_MISFITS = (TypeError, ValueError, OverflowError, pa.ArrowNotImplementedError)


def write_parquet(dataset: Dataset[Any], path: Any) -> None:
    if dataset._plan.cardinality() == INFINITE:
        raise InvalidArgumentError("write_parquet would never end, because the dataset is endless; use take first")
    with atomic_write(path) as file, dataset._elements() as elements, ExitStack() as resources:
        groups = _groups(elements)
        schema, held = _settle_schema(groups, resources, path_text(path))
        try:
            writer = resources.enter_context(pq.ParquetWriter(file, schema, write_page_checksum=True))
        except pa.ArrowNotImplementedError as error:
            raise InvalidArgumentError(f"write_parquet cannot store one of the columns: {error}") from None
        written = 0
        for group in chain(held, groups):
            writer.write_table(_fitted(group, schema, written))
            written += group.num_rows


def _groups(elements: Iterator[Any]) -> Iterator[Any]:
    """Arrow tables of the size of a row group."""
    rows: list[Any] = []
    first = nbytes = 0
    for row in elements:
        if not isinstance(row, dict | Mapping) or not row:
            raise InvalidArgumentError(
                f"write_parquet needs dicts of columns, and element {first + len(rows)} is {outline(row)}; "
                'name the columns first, as in map(lambda x, y: {"x": x, "y": y})'
            )
        rows.append(row)
        nbytes += size_of(row) + 32 * len(row)
        if len(rows) == GROUP_ROWS or nbytes >= GROUP_BYTES:
            yield _arrow_table(rows, first)
            rows, first, nbytes = [], first + len(rows), 0
    if rows:
        yield _arrow_table(rows, first)


def _arrow_table(rows: list[Any], first: int) -> Any:
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        try:
            if not isinstance(name, str):
                raise TypeError("its name is not a string")
            columns[name] = arrow_column([row.get(name) for row in rows])
        except _MISFITS as error:
            raise _cannot_store(name, first, len(rows), str(error)) from None
    return pa.table(columns)


def _settle_schema(groups: Iterator[Any], resources: ExitStack, path: str) -> tuple[Any, Iterator[Any]]:
    """The schema, and the groups that were read to find it. All but the last wait in a temporary file."""
    types: dict[str, Any] = {}
    sizes: list[int] = []
    spill: Any = None
    last, first = [], 0
    for group in groups:
        for field in group.schema:
            try:
                types[field.name] = _common_type(types.get(field.name, field.type), field.type)
            except _MISFITS as error:
                raise _cannot_store(field.name, first, group.num_rows, str(error)) from None
        if not any(map(has_untyped_part, types.values())):
            last = [group]
            break
        spill = spill or resources.enter_context(spool_for(path))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, group.schema) as stream:
            stream.write_table(group)
        sizes.append(spill.write(sink.getvalue()))
        first += group.num_rows
    if not types:
        raise InvalidArgumentError("write_parquet learns the columns from the elements, and the dataset is empty")
    if spill:
        spill.seek(0)
    return pa.schema(types.items()), chain((pa.ipc.open_stream(spill.read(size)).read_all() for size in sizes), last)


def _common_type(first: Any, second: Any) -> Any:
    schemas = [pa.schema([("values", kind)]) for kind in (first, second)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _fitted(group: Any, schema: Any, first: int) -> Any:
    """`group` with the file's schema, provided that no value changes."""
    if group.schema == schema:
        return group
    columns = {field.name: pa.nulls(group.num_rows, field.type) for field in schema}
    for name, column in zip(group.schema.names, group.columns, strict=True):
        if name not in columns:
            raise _cannot_store(name, first, group.num_rows, "the elements before lack it")
        kind = columns[name].type
        try:
            if _common_type(kind, column.type) != kind:
                raise TypeError
            columns[name] = column.cast(kind)
        except _MISFITS:
            raise _cannot_store(
                name, first, group.num_rows, f"it is {column.type} here, and was {kind} before"
            ) from None
    return pa.table(columns, schema)


def _cannot_store(name: Any, first: int, count: int, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"write_parquet cannot store column {name!r} of elements {first} to {first + count - 1}: {problem}. "
        "Use map to give every element the same columns and types."
    )
