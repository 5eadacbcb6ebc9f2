"""Local files whose failures, as when the disk is full, name the file that the user asked for."""

from __future__ import annotations

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO


@contextmanager
def naming(target: str, place: str = "") -> Iterator[None]:
    """The system's errors name no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"{os.strerror(error.errno)}{place}", str(target)) from None


class _NamingFile(io.FileIO):
    target: str
    place = ""

    def write(self, data: Any) -> int:
        with naming(self.target, self.place):
            return super().write(data)


def open_for(target: str, file: str | int, mode: str, place: str = "") -> BinaryIO:
    """Opens `file` to write what will become `target`."""
    with naming(target, place):
        raw = _NamingFile(file, mode)
    raw.target, raw.place = target, place
    return io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)


def spool_for(target: str, folder: str | None = None) -> BinaryIO:
    """A file without a name, to write and read back. The default folder may be on another disk than `target`."""
    place = "" if folder else in_temporary_folder()
    with naming(target, place), tempfile.TemporaryFile(dir=folder) as file:
        return open_for(target, os.dup(file.fileno()), "r+b", place)


def close_own(file: BinaryIO, process: int) -> None:
    """Closes a file that `process` opened.

    A forked child leaves the buffer alone: it would write that out again, and its lock may be held for ever.
    """
    (file if process == os.getpid() else getattr(file, "raw", file)).close()


@contextmanager
def closing_own(file: BinaryIO) -> Iterator[BinaryIO]:
    process = os.getpid()
    try:
        yield file
    finally:
        close_own(file, process)


def in_temporary_folder() -> str:
    return f" in {tempfile.gettempdir()} (set TMPDIR to use another folder), while writing"
