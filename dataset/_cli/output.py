"""What a command prints: lines as they come or one JSON object at the end, and a progress bar."""

from __future__ import annotations

import json
import logging
import sys
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from feedline._operators.progress import progress_bar
from feedline._wording import printable
from feedline.formats.storage.files import file_sizes

SUCCESS, BAD_DATA, BAD_USAGE = 0, 1, 2


class Console:
    """A command says everything both ways, to `lines` and to `document`, and only one of them is shown."""

    def __init__(self, as_json: bool) -> None:
        self.document: dict[str, Any] = {}
        self.status = SUCCESS
        self._as_json = as_json

    def lines(self, lines: Iterable[str]) -> None:
        if not self._as_json:
            for line in lines:
                print("\t".join(map(printable, line.split("\t"))))

    def fail(self, message: str, status: int = BAD_DATA) -> None:
        self.status = max(self.status, status)
        sys.stdout.flush()
        print(f"feedline: {printable(message)}", file=sys.stderr)

    def finish(self) -> int:
        if self._as_json:
            print(json.dumps({"ok": self.status == SUCCESS} | self.document, indent=2, allow_nan=False))
        sys.stdout.flush()
        return self.status


class WarningsOnce(logging.Handler):
    """Shows the library's warnings. A command may open a file several times, and each time gives the same ones."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            print(f"feedline: warning: {printable(message)}", file=sys.stderr)


def add_progress_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--progress", action=BooleanOptionalAction, help="show a bar (default: on a terminal)")


class FilesBar:
    """Counts the stored bytes of `paths`, one file after another. `wanted` is None if the user did not say."""

    def __init__(self, paths: Sequence[str], wanted: bool | None) -> None:
        self._bar: Any = None
        if wanted or (wanted is None and sys.stderr.isatty()):
            self._sizes = [size or 0 for size in reversed(file_sizes(paths))]
            self._finished = 0
            try:
                self._bar = progress_bar(total=sum(self._sizes), unit="B", unit_scale=True, leave=False)
            except ImportError as error:
                if wanted:
                    raise
                print(f"feedline: no progress bar. {error}", file=sys.stderr)

    def reach(self, offset: int, note: str) -> None:
        """Moves to `offset` in the current file."""
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.miniters = 0
            self._bar.update(self._finished + min(offset, self._sizes[-1]) - self._bar.n)

    def next_file(self) -> None:
        if self._bar is not None:
            self._finished += self._sizes.pop()
            self._bar.update(self._finished - self._bar.n)

    def hidden(self) -> AbstractContextManager[object]:
        """Clears the bar while something is printed."""
        return nullcontext() if self._bar is None else self._bar.external_write_mode()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
