"""What pyarrow's errors say of a file: that it is damaged, or that it is sound and cannot be read here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from feedline.formats.errors import DataLossError, UnsupportedFileError, is_system_failure
from feedline.formats.records.format import OnDamage

# Most of these arrive as a bare OSError, so only their words tell them from damage.
_ENCRYPTED = re.compile(r"decrypt|encrypted", re.IGNORECASE)
_PAST_A_LIMIT = re.compile(r"too deeply nested|Max recursion depth|List index overflow|chunked array outputs")
_UNSUPPORTED = re.compile(r"not (yet )?(supported|implemented|built)|Unsupported (future )?MetadataVersion")


class Damage(Exception):
    """Part of a file cannot be read."""


class NotSupported(Exception):
    """The file may well be sound."""


@contextmanager
def reporting(kind: str, where: str, on_damage: OnDamage) -> Iterator[None]:
    """Passes what goes wrong with a file of this `kind` to `on_damage`."""
    try:
        yield
    except Damage as damage:
        problem = DataLossError(f"{where}: {damage}")
    except NotSupported as reason:
        problem = UnsupportedFileError(f"{where}: {reason}")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_system_failure(error):
            raise
        if reason_text := _why_unreadable(error):
            problem = UnsupportedFileError(f"{where}: {reason_text}")
        else:
            text = str(error).strip()
            problem = DataLossError(f"{where}: it is cut short, damaged or not {kind} ({text}); fetch the file again")
    else:
        return
    on_damage(problem)


def _why_unreadable(error: Exception) -> str | None:
    text, library = str(error).strip(), f"pyarrow {pa.__version__}"
    if _ENCRYPTED.search(text):
        return "it is encrypted, and Feedline takes no keys; write a decrypted copy, or name only plain columns"
    if isinstance(error, pa.ArrowCapacityError) or _PAST_A_LIMIT.search(text):
        return f"it is past a limit of {library} ({text}); write it again with smaller or flatter values"
    if isinstance(error, pa.ArrowNotImplementedError) or _UNSUPPORTED.search(text):
        return f"it uses something that {library} does not support ({text}); upgrade pyarrow, or write it without that"
    return None
