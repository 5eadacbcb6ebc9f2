"""The arguments of `CsvDataset`, checked, and the columns that they choose from a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.formats.arguments import integer
from feedline.formats.csv.columns import Column, declared_column, declared_columns
from feedline.formats.csv.detect_layout import Unreadable
from feedline.formats.csv.syntax import check_delimiter
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.text_layout import check_encoding

# A row's keys, which are names or a tuple's positions, and the column of each.
Schema = dict[Any, Column]


class CsvOptions:
    def __init__(
        self,
        record_defaults: Any,
        *,
        header: Any,
        field_delim: Any,
        use_quote_delim: Any,
        na_value: Any,
        select_cols: Any,
        encoding: Any,
        column_names: Any,
        skip_header_lines: Any,
        decimal: Any,
        thousands: Any,
    ) -> None:
        # Whether `declared` is a list of every selected column.
        self.listed = record_defaults is not None and not isinstance(record_defaults, Mapping)
        if self.listed:
            self.declared: Schema = dict(enumerate(declared_columns(record_defaults)))
        else:
            entries = (record_defaults or {}).items()
            self.declared = {name: declared_column(entry, f"record_defaults[{name!r}]") for name, entry in entries}
            _checked_strings("the keys of record_defaults", list(self.declared))
        if header is not None and not isinstance(header, bool):
            raise InvalidArgumentError(
                f"header must be True, False or None, not {header!r}; see also column_names and skip_header_lines"
            )
        if decimal not in (None, ".", ","):
            raise InvalidArgumentError(f'decimal must be ".", "," or None to detect, not {decimal!r}')
        if thousands not in (None, "", ".", ",", " ", "'") or (thousands and thousands == decimal):
            raise InvalidArgumentError(
                f'thousands must be ",", ".", " ", "\'", "" or None to detect, and differ from decimal, '
                f"not {thousands!r}"
            )
        # `settings` lists these by their names, in this order.
        self.header: bool | None = header
        self.field_delim = None if field_delim is None else check_delimiter(field_delim)
        self.use_quote_delim = bool(use_quote_delim)
        self.na_values = na_values(na_value)
        self.select_cols = None if select_cols is None else _selection(select_cols)
        self.encoding = check_encoding(encoding)
        self.column_names = (
            None if column_names is None else _different("column_names", _checked_strings("column_names", column_names))
        )
        self.skip_header_lines = (
            None if skip_header_lines is None else integer("skip_header_lines", skip_header_lines, 0)
        )
        self.decimal: str | None = decimal
        self.thousands: str | None = thousands
        _check_together(self)

    @property
    def has_header(self) -> bool:
        return not self.listed and self.column_names is None if self.header is None else self.header

    @property
    def has_names(self) -> bool:
        return self.has_header or self.column_names is not None

    @property
    def gives_dicts(self) -> bool:
        return self.has_names and not self.listed

    @property
    def width(self) -> int | None:
        """The number of fields in a row, where the arguments tell."""
        if self.column_names is not None:
            return len(self.column_names)
        return len(self.declared) if self.listed and self.select_cols is None else None

    def settings(self) -> dict[str, Any]:
        declared = sorted(f"{key}: {column}" for key, column in self.declared.items())
        others = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        del others["declared"], others["listed"]
        given = {"format": "csv", "record_defaults": ", ".join(declared) or None} | others
        return {name: value for name, value in given.items() if value not in (None, [])}

    def select(self, names: Sequence[str] | None, width: int, unused: Sequence[int]) -> dict[Any, int]:
        """The position of each key of a row. `unused` columns have no name and no values."""
        counts = Counter(names or ())
        if self.select_cols is None:
            positions = sorted(set(range(width)) - set(unused))
        else:
            unique = {name: position for position, name in enumerate(names or ()) if counts[name] == 1}
            positions = [
                unique[choice]
                if isinstance(choice, str) and choice in unique
                else _column_position(choice, names, width)
                for choice in self.select_cols
            ]
        if len(set(positions)) < len(positions):
            raise Unreadable("select_cols names one column twice, by its name and by its position")
        if names is None or not self.gives_dicts:
            if self.listed and len(positions) != len(self.declared):
                raise Unreadable(
                    f"the file has {len(positions)} columns and record_defaults has {len(self.declared)} entries; "
                    "give one for each, or choose with select_cols"
                )
            return dict(enumerate(positions))
        chosen = [names[position] for position in positions]
        if len(set(chosen)) < len(chosen):
            raise Unreadable(_repeated(next(name for name in chosen if counts[name] > 1 and chosen.count(name) > 1)))
        for name in self.declared:
            if counts[name] != 1:
                _column_position(name, names, width)
        return dict(zip(chosen, positions, strict=True))


def _column_position(choice: int | str, names: Sequence[str] | None, width: int) -> int:
    if isinstance(choice, int):
        if choice >= width:
            raise Unreadable(f"select_cols asks for column {choice}, counting from 0, and the file has {width} columns")
        return choice
    if names is None or choice not in names:
        raise Unreadable(f"there is no column {choice!r}; the columns are {f'{names}'[:400]}")
    if names.count(choice) > 1:
        raise Unreadable(_repeated(choice))
    return names.index(choice)


def _repeated(name: str) -> str:
    return f"several columns are named {name!r}; pass header=True with column_names, or choose with select_cols"


def _check_together(options: CsvOptions) -> None:
    selected = options.select_cols or ()
    if not options.has_names and any(isinstance(key, str) for key in (*selected, *options.declared)):
        raise InvalidArgumentError("columns can be chosen by name only with header=True or column_names")
    count = len(selected or options.column_names or options.declared)
    if options.listed and count != len(options.declared):
        raise InvalidArgumentError(
            f"record_defaults has {len(options.declared)} entries, and needs one for each of {count} selected columns"
        )


def na_values(na_value: Any) -> tuple[str, ...]:
    """The marks of a gap, other than an empty field."""
    return tuple(filter(None, _checked_strings("na_value", [na_value] if isinstance(na_value, str) else na_value)))


def _checked_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        raise InvalidArgumentError(f"{name} must be a list, not {value!r}")
    return list(value)


def _checked_strings(name: str, value: Any) -> tuple[str, ...]:
    items = _checked_list(name, value)
    if not all(isinstance(item, str) for item in items):
        raise InvalidArgumentError(f"{name} must be strings, not {items!r}")
    return tuple(map(str, items))


def _selection(value: Any) -> tuple[int | str, ...]:
    items = _checked_list("select_cols", value)
    chosen = [str(item) if isinstance(item, str) else integer("a position in select_cols", item, 0) for item in items]
    return _different("select_cols", tuple(chosen))


def _different(name: str, items: tuple[Any, ...]) -> tuple[Any, ...]:
    if not items or len(set(items)) < len(items):
        raise InvalidArgumentError(f"{name} must name at least one column, and none twice, not {list(items)!r}")
    return items
