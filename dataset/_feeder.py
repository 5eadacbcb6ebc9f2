"""`DataFeeder`: a list of samples becomes one checked array, `Ragged` or `Sparse` for each field.

A field is converted for the whole batch at once. Only if that fails is it converted sample by sample, to find the one
at fault.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data_type import DataType, InputType
from feedline.formats.arguments import integer
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.sparse import Sparse
from feedline.formats.errors import InvalidArgumentError

__all__ = ["DataFeeder", "Sparse"]


class DataFeeder:
    """Checks lists of samples and turns them into batches, as PaddlePaddle's `DataFeeder` does. Call it on a list.

    Args:
        data_types: Pairs of a field's name and its type from `fl.data_type`.
        feeding: Where each field is in a sample: a dict of positions by name, or a list of the columns' names. By
            default they are in the order of `data_types`. Other columns are ignored.

    >>> types = [("words", fl.data_type.integer_value_sequence(100)), ("label", fl.data_type.integer_value(2))]
    >>> fed = fl.DataFeeder(types)([([7, 8], 1), ([9], 0)])
    >>> fed["words"].to_list(), fed["label"].tolist()
    ([[7, 8], [9]], [1, 0])
    """

    def __init__(
        self,
        data_types: Iterable[tuple[str, InputType]] | Mapping[str, InputType],
        feeding: Mapping[str, int] | Sequence[str] | None = None,
    ) -> None:
        self._types: dict[str, InputType] = {}
        for entry in data_types.items() if isinstance(data_types, Mapping) else data_types:
            if not (isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], InputType)):
                raise InvalidArgumentError(f"data_types must hold (name, InputType) pairs, not {entry!r}")
            if entry[0] in self._types:
                raise InvalidArgumentError(f"data_types names {entry[0]!r} twice")
            self._types[entry[0]] = entry[1]
        self._columns = _columns(list(self._types), feeding)

    def __call__(self, samples: Iterable[Any]) -> dict[str, Any]:
        samples = list(samples)
        return {name: self._field(name, samples) for name in self._types}

    def convert(self, samples: Iterable[Any]) -> dict[str, Any]:
        """Makes one batch. Calling the feeder does the same.

        Args:
            samples: The batch's samples.

        Returns:
            A dict by name of arrays, with a `fl.Ragged` for sequences and a `fl.Sparse` for sparse vectors.

        Raises:
            InvalidArgumentError: A value has the wrong width, or an index is out of range.
        """
        return self(samples)

    def _field(self, name: str, samples: list[Any]) -> Any:
        column, kind = self._columns[name], self._types[name]
        try:
            return _converted(_picked(samples, column), kind)
        except _Misfit as error:
            number, problem = _first_misfit(samples, column, kind) or (None, error)
            place = f"Field {name!r}" if number is None else f"Field {name!r} of sample {number}"
            raise InvalidArgumentError(f"{place} {problem}") from None


class _Misfit(Exception):
    """Its text follows the name of the field and the sample."""


def _columns(names: list[str], feeding: Any) -> dict[str, int]:
    feeding = names if feeding is None else feeding
    if isinstance(feeding, Sequence) and not isinstance(feeding, str | bytes):
        feeding = {name: column for column, name in enumerate(feeding)}
    if not isinstance(feeding, Mapping):
        raise TypeError(f"feeding must be a dict of indices, a list of names or None, not {type(feeding).__name__}")
    if missing := [name for name in names if name not in feeding]:
        raise InvalidArgumentError(f"feeding does not say where {missing[0]!r} is; it has {list(feeding)}")
    return {name: integer(f"feeding[{name!r}]", feeding[name]) for name in names}


def _first_misfit(samples: list[Any], column: int, kind: InputType) -> tuple[int, _Misfit] | None:
    # Each sample is tried alone, and then beside the first that has items, to catch shapes that differ.
    reference: list[Any] = []
    for number, sample in enumerate(samples):
        try:
            values = _picked([sample], column)
            _converted(values, kind)
            _converted(reference + values, kind)
        except _Misfit as problem:
            return number, problem
        if not reference and _items(values, kind.seq_type)[0]:
            reference = values
    return None


def _picked(samples: list[Any], column: int) -> list[Any]:
    try:
        return [sample[column] for sample in samples]
    except (TypeError, LookupError):
        raise _Misfit(
            f"is missing: it should be column {column} of {samples[0]!r:.80}. A feeder takes a list of samples, each a "
            "tuple or list of columns; check feeding too."
        ) from None


def _converted(values: list[Any], kind: InputType) -> Any:
    items, levels = _items(values, kind.seq_type)
    batch = _CONVERTERS[kind.type](items, kind.dim)
    for lengths in reversed(levels):
        batch = Ragged._from_lengths(batch, lengths)
    return batch


def _items(values: list[Any], depth: int) -> tuple[list[Any], list[list[int]]]:
    """What lies `depth` lists deep, end to end, and the lengths of the lists at each level."""
    levels = []
    for _ in range(depth):
        try:
            levels.append(list(map(len, values)))
        except TypeError:
            raise _Misfit(f"has {values[-1]!r:.80} where a list should be; check its type and seq_type") from None
        values = list(chain.from_iterable(values))
    return values, levels


def _numbers(items: Any) -> NDArray[Any]:
    try:
        array = np.array(items)
    except (TypeError, ValueError):
        raise _Misfit(f"has items of unequal shape: {_shapes(items)}") from None
    if array.dtype.kind not in "biuf":
        odd = next((item for item in items if np.asarray(item).dtype.kind not in "biuf"), items)
        raise _Misfit(f"has {odd!r:.80} where numbers should be")
    return array


def _shapes(items: Iterable[Any]) -> str:
    try:
        return " and ".join(map(str, dict.fromkeys(np.shape(item) for item in items)))
    except (TypeError, ValueError):
        return "one has rows of varying length"


def _dense(items: list[Any], dim: int) -> NDArray[np.float32]:
    if not items:
        return np.zeros((0, dim), np.float32)
    array = _numbers(items)
    if not 2 <= array.ndim <= 4:
        raise _Misfit(f"has an item of shape {array.shape[1:]}, and a dense one has rank 1 to 3; write a scalar as [x]")
    if array.ndim == 2 and array.shape[1] != dim:
        raise _Misfit(f"has width {array.shape[1]}, but its type says {dim}")
    return array.astype(np.float32, copy=False)


def _integers(items: Any, dim: int) -> NDArray[np.int64]:
    array = _numbers(items)
    if array.ndim != 1:
        raise _Misfit(f"has an item of shape {array.shape[1:]} where one integer should be; check its seq_type")
    if array.dtype.kind == "f" and (fractional := array != np.floor(array)).any():
        raise _Misfit(f"has {array[fractional][0]}, which is not an integer")
    if (outside := (array < 0) | (array >= dim)).any():
        raise _Misfit(f"has the index {array[outside][0]}, out of the range 0 to {dim - 1} that its type allows")
    return array.astype(np.int64, copy=False)


def _sparse_binary(items: list[Any], dim: int) -> Sparse:
    indices, (lengths,) = _items(items, 1)
    return Sparse(np.ones(len(indices), np.float32), _integers(indices, dim), np.cumsum([0, *lengths]), dim)


def _sparse_float(items: list[Any], dim: int) -> Sparse:
    pairs, (lengths,) = _items(items, 1)
    try:
        indices, values = [index for index, _ in pairs], [value for _, value in pairs]
    except (TypeError, ValueError):
        raise _Misfit(f"has {items[-1]!r:.80} where a list of (index, value) pairs should be") from None
    if (data := _numbers(values)).ndim != 1:
        raise _Misfit(f"has a value of shape {data.shape[1:]} where one number should be")
    return Sparse(data.astype(np.float32), _integers(indices, dim), np.cumsum([0, *lengths]), dim)


_CONVERTERS: dict[int, Callable[[list[Any], int], Any]] = {
    DataType.Dense: _dense,
    DataType.SparseNonValue: _sparse_binary,
    DataType.SparseValue: _sparse_float,
    DataType.Index: _integers,
}
