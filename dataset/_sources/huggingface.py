"""`from_huggingface` for a `datasets.Dataset`: its Arrow table, read by position."""

from __future__ import annotations

import copy
import sys
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._operators.map import Map
from feedline._sources.huggingface_stream import make_stream
from feedline._sources.sequence import make_sequence
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.columns.from_arrow import named, spec_of_type, table_block
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.parallelism import SERIAL
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.stages.in_memory import DirectSource


class _Table:
    """The chosen columns of a dataset. It pickles as the dataset does, which for files is by their names."""

    def __init__(self, dataset: Any, columns: list[str]) -> None:
        self.dataset, self.columns = dataset, columns
        table = dataset.data.table.select(columns).replace_schema_metadata()
        self._batches = [batch for batch in table.to_batches() if len(batch)]
        self._starts = np.cumsum([0, *map(len, self._batches)])
        # What `shuffle`, `select` and `filter` leave in place of a new table.
        self.order = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
        self.types = {field.name: _with_fixed_sizes(field.type) for field in table.schema}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, (self.dataset, self.columns)

    def rows_at(self, positions: Rows) -> Block:
        """Joins runs of neighbouring rows. Arrow's own `take` would first join all of the table's batches."""
        rows = positions if self.order is None else self.order[positions]
        owners = np.searchsorted(self._starts, rows, "right") - 1
        firsts = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (np.diff(owners) != 0)])
        runs = np.stack([owners[firsts], (rows - self._starts[owners])[firsts], np.diff(firsts, append=len(rows))], 1)
        table = pa.Table.from_batches([self._batches[owner].slice(at, count) for owner, at, count in runs.tolist()])
        columns = map(_as_type, table.combine_chunks().columns, self.types.values())
        return table_block(pa.Table.from_arrays(list(columns), self.columns))


def _with_fixed_sizes(kind: Any) -> Any:
    """`Array2D` and its like are stored as lists of lists, with the shape apart."""
    if not isinstance(kind, pa.ExtensionType) or not hasattr(kind, "ndims"):
        return kind
    inner = kind.storage_type
    for _ in kind.shape:
        inner = inner.value_type
    for size in reversed(kind.shape):
        inner = pa.list_(inner, -1 if size is None else size)
    return inner


def _as_type(column: Any, kind: Any) -> Any:
    return column if column.type == kind else pa.chunked_array([chunk.storage.cast(kind) for chunk in column.chunks])


@node
class FromHuggingFace(DirectSource):
    table: _Table

    name = "from_huggingface"

    def settings(self) -> dict[str, Any]:
        order = {} if self.table.order is None else {"order": zlib.crc32(self.table.order.data)}
        return {"count": self.cardinality()} | order

    def content_key(self) -> str:
        return f"{self.table.dataset._fingerprint} {self.table.columns}"

    def spec(self) -> Any:
        return {name: spec_of_type(kind, TensorSpec) for name, kind in self.table.types.items()}

    def cardinality(self) -> int:
        return len(self.table.dataset)

    def rows_at(self, positions: Rows) -> Block:
        return self.table.rows_at(positions)


@dataclass(eq=False)
class _Decoding:
    """For features such as `Image`, whose stored form is not their value."""

    features: Any

    def decode_features(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | dict(self.features.decode_example({name: row[name] for name in self.features}))


def make_huggingface(ds: Any) -> Node:
    datasets = sys.modules.get("datasets")
    if isinstance(ds, getattr(datasets, "IterableDataset", ())):
        return make_stream(ds)
    if datasets is None or not isinstance(ds, getattr(datasets, "Dataset", ())):
        advice = f" Choose a split, such as ds[{next(iter(ds))!r}]." if isinstance(ds, dict) and ds else ""
        raise InvalidArgumentError(
            f"from_huggingface takes a datasets.Dataset or IterableDataset, not a {type(ds).__name__}.{advice}"
        )
    # `set_format` changes a dataset in place.
    ds = copy.copy(ds)
    chosen = ds.format
    if chosen["type"] not in (None, "numpy", "arrow") or chosen["format_kwargs"]:
        return make_sequence(ds)
    columns = [name for name in ds.column_names if chosen["output_all_columns"] or name in chosen["columns"]]
    source = FromHuggingFace(_Table(ds, list(named(columns).keys)))
    features = {name: ds.features[name] for name in columns}
    encoded = {name: kind for name, kind in features.items() if datasets.features.features.require_decoding(kind)}
    return Map(source, _Decoding(datasets.Features(encoded)).decode_features, SERIAL) if encoded else source
