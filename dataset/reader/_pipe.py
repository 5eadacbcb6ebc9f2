"""`PipeReader`: the output of a command, as lines or as raw pieces."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import IO, Any

from feedline.formats.arguments import integer
from feedline.formats.errors import DataLossError, InvalidArgumentError
from feedline.formats.storage.byte_streams import StreamDamage
from feedline.formats.storage.compression import decompress

_ERROR_BYTES = 4000


class PipeReader:
    """Reads the standard output of a command.

    Args:
        command: The command. It is split with shell quoting, but no shell is run: for pipes or globs, use `sh -c`.
        bufsize: How many bytes to read at a time.
        file_type: `"plain"`, or `"gzip"` to decompress gzip or zlib.
        encoding: The encoding of its lines.

    >>> list(fl.reader.PipeReader("printf 'a b,c'").get_line(line_break=","))
    ['a b', 'c']
    """

    def __init__(self, command: str, bufsize: int = 8192, file_type: str = "plain", *, encoding: str | None = "utf-8"):
        if not isinstance(command, str):
            raise TypeError(f"command must be a string, not {type(command).__name__}. shlex.join makes one of a list.")
        if file_type not in ("plain", "gzip"):
            raise InvalidArgumentError(f'file_type must be "plain" or "gzip", not {file_type!r}')
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise InvalidArgumentError(f"The command {command!r} cannot be split into words: {error}") from None
        if not self._arguments:
            raise InvalidArgumentError("The command is empty")
        self.command, self.bufsize, self.file_type = command, integer("bufsize", bufsize, 1), file_type
        self.encoding = encoding

    def get_line(self, cut_lines: bool = True, line_break: str | bytes = "\n") -> Generator[Any, None, None]:
        """Runs the command anew, so this method is itself a reader. Closing or dropping the result ends the command.

        Args:
            cut_lines: Whether to give lines of text. Otherwise it gives `bytes` as they arrive.
            line_break: What ends a line.

        Returns:
            A generator of the lines, without their ends.

        Raises:
            DataLossError: After the lines that it finished, if the command failed. The message has its error output.
        """
        if not cut_lines:
            return self._pieces()
        if not line_break or not isinstance(line_break, str | bytes):
            raise InvalidArgumentError(f"line_break must be a string that is not empty, not {line_break!r}")
        return self._lines(line_break.encode(self.encoding or "utf-8") if isinstance(line_break, str) else line_break)

    def _lines(self, line_break: bytes) -> Generator[Any, None, None]:
        with closing(self._pieces()) as pieces:
            for number, line in enumerate(_split(pieces, line_break), 1):
                try:
                    text = line if self.encoding is None else line.decode(self.encoding)
                except UnicodeDecodeError as error:
                    raise DataLossError(
                        f"Line {number} from {self.command!r} is not {self.encoding} ({error.reason}). Give PipeReader "
                        'the right encoding= or file_type="gzip", or encoding=None for bytes.'
                    ) from None
                yield text

    def _pieces(self) -> Generator[bytes, None, None]:
        # Error output goes to a file: a pipe that nobody reads would fill up and stall the command.
        with tempfile.TemporaryFile() as errors, self._start(errors) as process:
            assert process.stdout is not None
            output = _Output(process.stdout, self.bufsize)
            try:
                yield from output.decompressed() if self.file_type == "gzip" else iter(output.read, b"")
                self._check_exit(process, errors)
            except StreamDamage as damage:
                if output.ended:
                    self._check_exit(process, errors)
                raise DataLossError(f"In the output of {self.command!r}, {damage}") from None
            finally:
                process.kill()

    def _start(self, errors: IO[bytes]) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(self._arguments, bufsize=0, stdout=subprocess.PIPE, stderr=errors)
        except OSError as error:
            error.add_note(f"while starting {self.command!r}")
            raise

    def _check_exit(self, process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        if status := process.wait():
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _ERROR_BYTES))
            said = errors.read().decode(errors="replace").strip() or "(no error output)"
            ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
            raise DataLossError(f"The command {self.command!r} {ending}: {said}")


class _Output:
    def __init__(self, pipe: IO[bytes], bufsize: int) -> None:
        self._pipe, self._bufsize = pipe, bufsize
        self._unread = b""
        self.ended = False

    def read(self, size: int = 0) -> bytes:
        data, self._unread = self._unread or self._pipe.read(self._bufsize), b""
        self.ended = not data
        return data

    def decompressed(self) -> Iterator[bytes]:
        self._unread = self.read()
        if self._unread:
            yield from filter(None, decompress(self.read, "ZLIB" if self._unread[0] & 0x8F == 8 else "GZIP"))


def _split(pieces: Iterable[bytes], line_break: bytes) -> Iterator[bytes]:
    pending = bytearray()
    for piece in pieces:
        # Only new bytes are searched, so that a very long line takes linear time.
        searched = max(0, len(pending) - len(line_break) + 1)
        pending += piece
        if pending.find(line_break, searched) >= 0:
            *lines, rest = bytes(pending).split(line_break)
            pending = bytearray(rest)
            yield from lines
    if pending:
        yield bytes(pending)
