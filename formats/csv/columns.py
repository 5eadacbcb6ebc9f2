"""The columns of a CSV file: what `record_defaults` declares, and turning their text into values."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.formats.columns.blocks import Array, ArrayBlock, Block, StringBlock, object_array
from feedline.formats.columns.from_arrow import missing_in, numbers_in, strings_in
from feedline.formats.columns.nullable import NullableBlock
from feedline.formats.csv.times import UNITS, time_of, time_remedy, times_at_once
from feedline.formats.errors import InvalidArgumentError

NO_BREAK_SPACES = "\u00a0\u202f"
NOT_FINITE = r"[+-]?(?i:nan|inf|infinity)"
# Below this, the cost of each call outweighs that of the rows.
_FEW_ROWS = 512
_SIGN = "[+\u2212-]?"
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}
_TRUTH_WORDS = ("true", "1"), ("false", "0")
_PYTHON_DTYPES = {bool: np.bool_, int: np.int64, float: np.float32}


class Column(NamedTuple):
    """`dtype` is a NumPy dtype, `str` or `bytes`. A declared column with no default is required."""

    dtype: Any
    default: Any = None
    inferred: bool = False

    @property
    def is_text(self) -> bool:
        return not isinstance(self.dtype, np.dtype)

    @property
    def is_time(self) -> bool:
        return not self.is_text and self.dtype.kind == "M"

    @property
    def has_numerals(self) -> bool:
        return not (self.is_text or self.is_time)

    @property
    def type_name(self) -> str:
        return str(self.dtype.__name__ if self.is_text else self.dtype.name)

    def __str__(self) -> str:
        if self.default is None:
            return self.type_name
        return f"{self.type_name}={self.default if self.is_text else self.default.item()!r}"


class Numerals(NamedTuple):
    """How numbers are written. `thousands` holds the characters that may part groups of three digits."""

    decimal: str = "."
    thousands: str = ""

    def integer_pattern(self) -> str:
        grouped = f"|[1-9][0-9]{{0,2}}(?:[{self.thousands}][0-9]{{3}})+" if self.thousands else ""
        return f"{_SIGN}(?:[0-9]+{grouped})"

    def number_pattern(self) -> str:
        point = f"[{self.decimal}]"
        return f"(?:{self.integer_pattern()}(?:{point}[0-9]*)?|{_SIGN}{point}[0-9]+)(?:[eE][+-]?[0-9]+)?"


def declared_column(entry: Any, where: str) -> Column:
    """The column that one entry of `record_defaults` stands for."""
    value = entry
    if isinstance(entry, list | tuple) and len(entry) <= 1:
        # With no default, it is tf.data's spelling of a required float.
        value = entry[0] if entry else np.float32
    if isinstance(value, np.ndarray) and value.size <= 1:
        value = value.reshape(-1)[0] if value.size else value.dtype
    try:
        if isinstance(value, str) and re.fullmatch(r"datetime64(\[\w+\])?", value):
            value = np.dtype(value)
        if isinstance(value, np.datetime64):
            return Column(_time_dtype(value.dtype, where), value)
        if isinstance(value, type | np.dtype):
            dtype = np.dtype(value)
            if dtype.kind in "SUT":
                return Column(bytes if dtype.kind == "S" else str)
            if dtype.kind in "biuf":
                return Column(dtype.newbyteorder("="))
            if dtype.kind == "M":
                return Column(_time_dtype(dtype.newbyteorder("="), where))
        elif isinstance(value, str | bytes):
            return Column(str, str(value)) if isinstance(value, str) else Column(bytes, bytes(value))
        elif type(value) in _PYTHON_DTYPES or isinstance(value, np.bool_ | np.integer | np.floating):
            default = _PYTHON_DTYPES.get(type(value), type(value))(value)
            if default.dtype.kind in "biuf":
                return Column(default.dtype, default)
    except (TypeError, OverflowError):
        pass
    raise InvalidArgumentError(
        f'{where} must be a default, such as 0, [0.0] or "", or a dtype, such as np.int32 or str, not {entry!r}'
    )


def _time_dtype(dtype: np.dtype[Any], where: str) -> np.dtype[Any]:
    if np.datetime_data(dtype) not in [(unit, 1) for unit in UNITS]:
        raise InvalidArgumentError(f'{where} needs one of the units {", ".join(UNITS)}, as in "datetime64[D]"')
    return dtype


def declared_columns(record_defaults: Any) -> tuple[Column, ...]:
    is_sequence = isinstance(record_defaults, Sequence) or bool(getattr(record_defaults, "shape", None))
    if not is_sequence or isinstance(record_defaults, str | bytes) or not len(record_defaults):
        raise InvalidArgumentError(
            f"record_defaults must be a list with one entry for each column, not {record_defaults!r}"
        )
    return tuple(declared_column(entry, f"record_defaults[{n}]") for n, entry in enumerate(record_defaults))


def text_column(cells: list[str]) -> Any:
    """An Arrow column of `cells`. `pa.array` would import pandas."""
    encoded = [cell.encode() for cell in cells]
    offsets = np.zeros(len(cells) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, encoded), np.int64, len(cells)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(cells), buffers)


def text_parts(cells: Any) -> tuple[Array, Array]:
    """The offsets and the bytes of an Arrow column of text that is not a slice."""
    _, offsets, data = cells.buffers()
    starts = np.frombuffer(offsets, np.int64 if cells.type == pa.large_string() else np.int32, len(cells) + 1)
    return starts, np.frombuffer(data or b"", np.uint8, int(starts[-1]))


def gaps_in(cells: Any, na_values: tuple[str, ...]) -> Array:
    offsets, _ = text_parts(cells)
    gaps: Array = offsets[1:] == offsets[:-1]
    return gaps | _is_among(cells, na_values) if na_values else gaps


def _is_among(cells: Any, values: tuple[str, ...]) -> Array:
    import pyarrow.compute as pc

    return numbers_in(pc.is_in(cells, text_column(list(values)).cast(cells.type)), np.dtype(bool))


def matches(cells: Any, pattern: str) -> Array:
    """Which cells are `pattern` and no more, spaces aside."""
    import pyarrow.compute as pc

    return numbers_in(pc.match_substring_regex(cells, rf"^[ \t]*(?:{pattern})[ \t]*$"), np.dtype(bool))


def convert(cells: Any, column: Column, numerals: Numerals, na_values: tuple[str, ...]) -> tuple[Block, dict[int, str]]:
    """The values of an Arrow column of text or of finite numbers, and what is wrong with each row that has none."""
    is_read = pa.types.is_primitive(cells.type)
    missing = missing_in(cells) if is_read else gaps_in(cells, na_values)
    problems: dict[int, str] = {}
    if is_read:
        values = numbers_in(cells, widened(column.dtype)).astype(column.dtype)
    elif column.is_text:
        values = strings_in(cells)
        if column.dtype is bytes:
            values = object_array([text.encode() for text in values])
        if column.inferred:
            missing = _is_among(cells, na_values) if na_values else np.zeros(len(cells), bool)
    else:
        values, doubtful = _numbers_at_once(cells, missing, column, numerals)
        texts = cells.to_pylist() if len(doubtful) else []
        for row in doubtful.tolist():
            text = texts[row].strip()
            if not text or text in na_values:
                missing[row] = True
            elif (value := _number(text, column, numerals)) is not None:
                values[row] = value
            else:
                problems[row] = _cell_problem(texts[row], column, numerals)
    if not column.inferred and missing.any():
        if column.default is not None:
            values[missing] = object_array([column.default]) if column.is_text else column.default
        else:
            absent = "it has no value and is required; give it a default in record_defaults"
            problems |= dict.fromkeys(np.flatnonzero(missing).tolist(), absent)
    block = StringBlock(values) if column.is_text else ArrayBlock(values)
    return NullableBlock(block, missing) if column.inferred else block, problems


def convert_all(
    cells: Sequence[Any], columns: Sequence[Column], numerals: Numerals, na_values: tuple[str, ...]
) -> list[tuple[Block, dict[int, str]]]:
    """`convert` for each of several equally long columns. Short ones of one kind are converted in one call."""
    count = len(cells[0]) if cells else 0
    if not 0 < count < _FEW_ROWS:
        return [convert(one, column, numerals, na_values) for one, column in zip(cells, columns, strict=True)]
    kinds: defaultdict[Any, list[int]] = defaultdict(list)
    for number, column in enumerate(columns):
        kinds[column, repr(column.default), cells[number].type].append(number)
    converted: dict[int, tuple[Block, dict[int, str]]] = {}
    for numbers in kinds.values():
        joined = pa.concat_arrays([cells[number] for number in numbers])
        values, problems = convert(joined, columns[numbers[0]], numerals, na_values)
        for turn, number in enumerate(numbers):
            converted[number] = values.slice(turn * count, (turn + 1) * count), {}
        for row, problem in problems.items():
            converted[numbers[row // count]][1][row % count] = problem
    return [converted[number] for number in range(len(columns))]


def plain_numbers(columns: Iterable[tuple[int, Column]]) -> tuple[tuple[int, np.dtype[Any]], ...]:
    """The positions and dtypes of the columns whose text is not needed once Arrow has read it as numbers."""
    return tuple((n, c.dtype) for n, c in columns if not (c.is_text or c.inferred) and c.dtype.kind not in "bM")


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats are read by way of float64, so that Arrow and Python round alike."""
    return np.dtype(np.float64) if dtype.kind == "f" else dtype


def is_finite(numbers: Any, dtype: np.dtype[Any]) -> bool:
    """Whether an Arrow column of `widened(dtype)` stays finite as `dtype`."""
    return dtype.kind != "f" or all_fit(numbers_in(numbers, widened(dtype)), dtype)


def all_fit(values: Array, dtype: np.dtype[Any]) -> bool:
    (least, most), low, high = _limits(dtype), values.min().item(), values.max().item()
    return bool(least < low and high < most if dtype.kind == "f" else least <= low and high <= most)


def convert_cell(text: str, column: Column, na_values: tuple[str, ...]) -> Any:
    """What `convert` makes of one cell of a declared column, or None where it finds a problem."""
    bare = text if column.is_text else text.strip()
    if not bare or text in na_values or bare in na_values:
        return column.default
    if column.is_text:
        return text if column.dtype is str else text.encode()
    value = _number(bare, column, Numerals())
    return None if value is None else column.dtype.type(value)


def _numbers_at_once(cells: Any, missing: Array, column: Column, numerals: Numerals) -> tuple[Array, Array]:
    """Arrow's reading of the numbers, and the rows on which `_number`, which has the last word, might differ."""
    dtype, (offsets, data) = column.dtype, text_parts(cells)
    unread = np.zeros(len(cells), dtype), np.flatnonzero(~missing)
    if not len(data):
        return unread
    if dtype.kind == "b":
        true, false = (_is_among(cells, (word, word.title(), word.upper(), digit)) for word, digit in _TRUTH_WORDS)
        return true, np.flatnonzero(~(true | false | missing))
    # Arrow takes 0x10 for an integer.
    if dtype.kind in "iu" and data.max() > ord("9"):
        data = np.where(data > ord("9"), ord("?"), data).astype(np.uint8)
    if numerals.decimal == "," and column.has_numerals:
        data = np.frombuffer(data.tobytes().translate(bytes.maketrans(b",.", b".,")), np.uint8)
    present = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    texts = pa.Array.from_buffers(cells.type, len(cells), [present, cells.buffers()[1], pa.py_buffer(data)])
    if column.is_time:
        values, doubtful = times_at_once(texts, dtype)
        return values, np.flatnonzero(doubtful & ~missing)
    wide = widened(dtype)
    try:
        values = numbers_in(texts.cast(pa.from_numpy_dtype(wide)), wide)
    except pa.ArrowInvalid:
        return unread
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.astype(dtype)
    doubtful = ~np.isfinite(values)
    if column.inferred:
        starts = offsets[:-1]
        first, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
        doubtful |= (first == ord("0")) & (second >= ord("0")) & (offsets[1:] - starts > 1)
    return values, np.flatnonzero(doubtful & ~missing)


@cache
def _pattern(numerals: Numerals, kind: str) -> re.Pattern[str]:
    return re.compile(f"{numerals.number_pattern()}|{NOT_FINITE}" if kind == "f" else numerals.integer_pattern())


def _has_leading_zero(text: str) -> bool:
    return text[0] == "0" and text[1:2].isdigit()


def _number(text: str, column: Column, numerals: Numerals) -> Any:
    """The value of `text`, or None if it is not one of this column's."""
    dtype = column.dtype
    if dtype.kind == "b":
        return _TRUTHS.get(text.lower())
    if column.is_time:
        return time_of(text, dtype)
    text = text.replace("\u2212", "-")
    if not _pattern(numerals, dtype.kind).fullmatch(text) or (column.inferred and _has_leading_zero(text)):
        return None
    for separator in numerals.thousands:
        text = text.replace(separator, "")
    least, most = _limits(dtype)
    if dtype.kind == "f":
        value = float(text.replace(",", "."))
        return value if least < value < most or text[-1].isalpha() else None
    digits = text.lstrip("+-").lstrip("0") or "0"
    if len(digits) > 20:
        return None
    whole = -int(digits) if text[0] == "-" else int(digits)
    return whole if least <= whole <= most else None


@cache
def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and greatest integers, or the floats that round to infinity."""
    if dtype.kind != "f":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    info = np.finfo(dtype)
    most = float(info.max) + 2.0 ** (info.maxexp - info.nmant - 2) if dtype.itemsize < 8 else math.inf
    return -most, most


def _cell_problem(text: str, column: Column, numerals: Numerals) -> str:
    bare = text.strip()
    if column.is_time:
        remedy = time_remedy(bare)
    elif column.inferred and _has_leading_zero(bare):
        remedy = "its leading zero would be lost, so make the column str in record_defaults"
    elif re.fullmatch(numerals.number_pattern(), bare):
        remedy = "give the column a type that holds it, such as np.float64 or str, in record_defaults"
    elif re.fullmatch(f"[+-]?[0-9][0-9.,' {NO_BREAK_SPACES}]*", bare):
        remedy = 'say how numbers are written, as in decimal="," or thousands=","'
    else:
        remedy = "pass it as na_value if it marks a gap, or make the column str in record_defaults"
    source = ", the type inferred from the start of the first file" if column.inferred else ""
    return f"{text[:80]!r} does not fit {column.type_name}{source}; {remedy}"
