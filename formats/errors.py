"""The errors that Feedline raises."""

from __future__ import annotations

# How a message about a damaged file ends.
FETCH_AGAIN = "fetch or write the file again"


class Error(Exception):
    """The base of Feedline's errors."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong, or the data does not fit what was asked of it."""


class OutOfRangeError(Error):
    """`get_next` was called at the end of the data."""


class FailedPreconditionError(Error):
    """Something else must happen first, such as initializing the iterator."""


class DataLossError(Error):
    """A file is truncated or damaged."""


class CheckpointError(Error):
    """A checkpoint is damaged, or belongs to another pipeline or other data."""


class WorkerError(Error):
    """A worker process died, or could not hand back its result."""


class MissingFileError(InvalidArgumentError, FileNotFoundError):
    """A path or pattern names no file."""


class RemoteFileError(Error):
    """A remote file could not be reached, or the server refused.

    It is neither an `OSError` nor a `DataLossError`, which readers take for damage that `on_corrupt` may skip.
    """


class BadRowError(DataLossError, InvalidArgumentError):
    """Either the row is damaged or the reader's arguments are wrong, and only the user can tell which."""


class UnsupportedFileError(DataLossError):
    """The file may well be sound, but is encrypted, of a kind that is not read, or beyond a library's limit."""


def is_system_failure(error: BaseException) -> bool:
    """Arrow reports damage as a bare OSError. A failing disk or network, or a lack of memory, is not damage."""
    if isinstance(error, OSError):
        return type(error) is not OSError or bool(error.errno)
    return isinstance(error, MemoryError)
