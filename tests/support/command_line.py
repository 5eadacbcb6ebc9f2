"""Running the `feedline` command in this process, as `python -m feedline` does."""

import io
import json
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def feedline(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with patch.object(sys, "argv", ["feedline", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(err):
        sys.modules.pop("feedline.__main__", None)
        try:
            runpy.run_module("feedline", run_name="__main__")
        except SystemExit as ending:
            return Done(ending.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
