"""The files that a command was given, each with the source that reads it."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from feedline._cli.detection import detect
from feedline._cli.formats import FORMATS
from feedline._cli.output import Console, FilesBar
from feedline._dataset import Dataset
from feedline._sources.files import Files
from feedline.formats.errors import DataLossError, Error, InvalidArgumentError
from feedline.formats.records.format import Records
from feedline.formats.storage.files import expand_paths

# The keywords of a source that the command line can set.
_KEYWORDS = ("encoding", "skip_header_lines", "field_delim", "header", "use_quote_delim")
_SIZES = ("record_bytes", "header_bytes", "footer_bytes", "max_record_bytes")


def add_file_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILES", help="paths, folders, URLs, globs or brace ranges")
    add = parser.add_argument_group("how to read the files, where detection is not enough").add_argument
    add("--format", choices=FORMATS)
    add("--encoding", help="of text, CSV and JSON Lines")
    add("--skip-header-lines", type=count, metavar="N", help="of text and CSV")
    add("--delimiter", dest="field_delim", metavar="CHARACTER", type=lambda text: text.replace("\\t", "\t"))
    add("--no-header", dest="header", action="store_const", const=False, help="the first row of a CSV file is data")
    add("--no-quotes", dest="use_quote_delim", action="store_const", const=False, help="quotes in CSV are plain text")
    add("--record-bytes", type=count, metavar="N", help="read fixed-length records of this size")
    add("--header-bytes", type=count, metavar="N", help="before the fixed-length records")
    add("--footer-bytes", type=count, metavar="N", help="after the fixed-length records")
    add("--max-record-bytes", type=count, metavar="N", help="a longer record counts as damage (default: 1 GiB)")


def count(text: str) -> int:
    """An argument that is a whole number and not negative. argparse puts this function's name in its message."""
    if (number := int(text)) < 0:
        raise ValueError(text)
    return number


@dataclass
class ScanResult:
    """What reading a whole file found. `sound` counts the records before the first problem."""

    records: int = 0
    sound: int = 0
    problems: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class DataFile:
    path: str
    format: str
    compression: str
    options: dict[str, Any]

    def dataset(self, **more: Any) -> Dataset[Any]:
        dataset: Dataset[Any] = FORMATS[self.format].source(self.path, **self.options, **more)
        return dataset

    def scan(self, on_records: Callable[[Records], None] = lambda _: None) -> ScanResult:
        """Reads every record, and goes on after damage wherever the format allows."""
        scan = ScanResult()

        def on_damage(error: DataLossError) -> None:
            number = re.match(r", (?:record|line) (\d+)", str(error).removeprefix(f"{self.path}"))
            scan.problems.append({"record": number and int(number[1]), "message": str(error)})

        plan = self.dataset()._plan
        assert isinstance(plan, Files)
        with closing(plan.reading.format.read(self.path, None, on_damage)) as blocks:
            for records in blocks:
                scan.records += len(records.block)
                scan.sound = scan.sound if scan.problems else scan.records
                on_records(records)
        return scan


def paths_of(arguments: Namespace) -> tuple[str, ...]:
    if arguments.record_bytes is None and arguments.format == "fixed":
        raise InvalidArgumentError("--format fixed needs --record-bytes")
    if arguments.record_bytes is not None and arguments.format not in (None, "fixed"):
        raise InvalidArgumentError(
            f"--record-bytes is for fixed-length records, and not for --format {arguments.format}"
        )
    return expand_paths(arguments.files)


class _WrongOption(InvalidArgumentError):
    """The fault of the command line, and not of the file at hand."""


def data_file(path: str, arguments: Namespace) -> DataFile:
    detected, compression = detect(path)
    kind = "fixed" if arguments.record_bytes is not None else arguments.format or detected
    if kind is None:
        raise DataLossError(
            f"{path} is in no format that Feedline can tell, or its start is damaged. Name one with --format, or "
            "pass --record-bytes for fixed-length records."
        )
    given = {name: getattr(arguments, name) for name in _KEYWORDS + _SIZES if FORMATS[kind].takes(name)}
    file = DataFile(path, kind, compression, {name: value for name, value in given.items() if value is not None})
    try:
        file.dataset()
    except InvalidArgumentError as error:
        raise _WrongOption(str(error)) from None
    return _with_or_without_header(file) if kind == "csv" else file


def _with_or_without_header(file: DataFile) -> DataFile:
    """The reader refuses a header that looks like data. The code that `inspect` prints then says `header=False`."""
    for candidate in file, replace(file, options=file.options | {"header": False}):
        with suppress(Error):
            _ = candidate.dataset().element_spec
            return candidate
    return file


@contextmanager
def file_entry(path: str, output: Console) -> Iterator[dict[str, Any]]:
    """One file's part of the JSON document. A failure is reported, and the command goes on to the next file."""
    # Formatting a URL hides its secrets.
    entry: dict[str, Any] = {"path": f"{path}"}
    output.document.setdefault("files", []).append(entry)
    try:
        yield entry
    except (BrokenPipeError, _WrongOption):
        raise
    except (Error, OSError) as error:
        entry["error"] = str(error) if entry["path"] in str(error) else f"{path}: {error}"
        output.fail(entry["error"])


def visit_files(
    arguments: Namespace, output: Console, visit: Callable[[str, dict[str, Any], FilesBar], list[str]]
) -> None:
    """Goes through the files under a progress bar. `visit` fills in a file's entry, and returns its lines to print."""
    paths = paths_of(arguments)
    with closing(FilesBar(paths, arguments.progress)) as bar:
        for path in paths:
            with file_entry(path, output) as entry:
                lines = visit(path, entry, bar)
                with bar.hidden():
                    output.lines(lines)
            bar.next_file()
