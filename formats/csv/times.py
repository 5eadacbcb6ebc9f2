"""Dates and times in ISO 8601, as `datetime64`. A time with a zone becomes UTC, and nothing is rounded."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.formats.columns.blocks import Array
from feedline.formats.columns.from_arrow import numbers_in

UNITS = ("Y", "M", "D", "h", "m", "s", "ms", "us", "ns")
_TICKS_IN_A_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_TIME = re.compile(
    r"(?P<year>\d{4})(?:-(?P<month_alone>\d\d)|(?P<dash>-?)(?P<month>\d\d)(?P=dash)(?P<day>\d\d)"
    r"(?:[T ](?P<hour>\d\d)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,18}))?)?)?"
    r"(?:Z|(?P<sign>[+-])(?P<zone_hours>[01]\d|2[0-3])(?::?(?P<zone_minutes>[0-5]\d))?)?)?)?",
    re.ASCII,
)
_SECONDS = np.dtype("M8[s]")


def times_at_once(texts: Any, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Arrow's reading of a column, and where `time_of`, which has the last word, might differ."""
    unit = "ns" if dtype == "M8[ns]" else "us"
    for zone in None, "UTC":
        with suppress(pa.ArrowInvalid):
            fine = numbers_in(texts.cast(pa.timestamp(unit, zone)), np.dtype(f"M8[{unit}]"))
            if unit == "ns":
                # Older versions of Arrow wrap a time that is out of range around.
                outside = pc.or_(pc.less(texts, "1678"), pc.greater_equal(texts, "2262")).fill_null(False)
                return fine.copy(), np.isnat(fine) | outside.to_numpy(zero_copy_only=False)
            values = fine.astype(dtype)
            return values, values.astype(fine.dtype) != fine
    return np.zeros(len(texts), dtype), np.ones(len(texts), bool)


def time_of(text: str, dtype: np.dtype[Any]) -> Any:
    """None if `text` is no time, or `dtype` cannot hold it exactly."""
    if text == "NaT":
        return np.array("NaT", dtype)[()]
    if (moment := _moment(text)) is None:
        return None
    seconds, fraction = moment
    if ticks := _TICKS_IN_A_SECOND.get(np.datetime_data(dtype)[0]):
        part, rest = divmod(int(fraction) * ticks, 10 ** len(fraction))
        count = seconds * ticks + part
        return None if rest or abs(count) >= 1 << 63 else np.array(count, dtype)[()]
    whole = np.array(seconds, _SECONDS)
    return None if int(fraction) or whole.astype(dtype) != whole else whole.astype(dtype)[()]


def time_remedy(text: str) -> str:
    if _moment(text) is None:
        return "times must be in ISO 8601, as in 2024-01-31 or 2024-01-31T23:59:00; read others as str and parse them"
    return 'give the column a unit that holds it, such as "datetime64[us]", in record_defaults'


def _moment(text: str) -> tuple[int, str] | None:
    """The seconds since 1970 in UTC, and the digits of the fraction."""
    if not (match := _TIME.fullmatch(text)):
        return None
    part = match.groupdict("00")
    date = f"{part['year']}-{match['month'] or match['month_alone'] or '01'}-{match['day'] or '01'}"
    try:
        local = np.datetime64(f"{date}T{part['hour']}:{part['minute']}:{part['second']}", "s")
    except ValueError:
        return None
    ahead = 3600 * int(part["zone_hours"]) + 60 * int(part["zone_minutes"])
    return int(local.astype(np.int64)) + (ahead if part["sign"] == "-" else -ahead), part["fraction"]
