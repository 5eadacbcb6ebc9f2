"""The progress bar of the commands that read whole files."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from feedline._operators.progress import progress_bar
from feedline.formats.files import file_sizes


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
