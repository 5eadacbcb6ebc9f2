"""What a command prints: lines as they come, or one JSON object at the end."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

from feedline._wording import printable

SUCCESS, BAD_DATA, BAD_USAGE = 0, 1, 2


class WarningsOnce(logging.Handler):
    """Shows the library's warnings. A command may open a file several times, and each time gives the same ones."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            print(f"feedline: warning: {printable(message)}", file=sys.stderr)


class Output:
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
