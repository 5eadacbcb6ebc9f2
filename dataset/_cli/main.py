"""The `feedline` command: its arguments, and the exit status of each way that it can end."""

from __future__ import annotations

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from feedline import __version__
from feedline._cli import checkpoint, head, index, inspect, verify
from feedline._cli.output import BAD_DATA, BAD_USAGE, Console, WarningsOnce
from feedline.formats.errors import Error, InvalidArgumentError

_COMMANDS = {"inspect": inspect, "head": head, "verify": verify, "index": index, "checkpoint": checkpoint}
# As a shell reports a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_STATUSES = "exit status: 0 if all is well, 1 if a file is damaged or unreadable, 2 for a wrong argument or path"


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, warnings = logging.getLogger("feedline"), WarningsOnce()
    logger.addHandler(warnings)
    try:
        return _run(_parser().parse_args(argv))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    finally:
        logger.removeHandler(warnings)


def _run(arguments: argparse.Namespace) -> int:
    output = Console(arguments.json)
    try:
        _COMMANDS[arguments.command].run(arguments, output)
    except BrokenPipeError:
        raise
    except (Error, OSError, ImportError) as error:
        output.document["error"] = str(error)
        output.fail(str(error), BAD_USAGE if isinstance(error, InvalidArgumentError | ImportError) else BAD_DATA)
    return output.finish()


def _parser() -> argparse.ArgumentParser:
    json_help = "print one JSON object in place of text"
    parser = argparse.ArgumentParser("feedline", description="Look into data files and checkpoints.", epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=f"feedline {__version__}")
    parser.add_argument("--json", action="store_true", help=json_help)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        sentence = f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}."
        command = commands.add_parser(name, help=module.SUMMARY, description=sentence, epilog=_STATUSES)
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=json_help)
        module.add_arguments(command)
    return parser
