"""`feedline inspect`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any, NamedTuple

from feedline._cli.files import DataFile, add_file_arguments, count, data_file, file_entry, paths_of
from feedline._cli.formats import FORMATS
from feedline._cli.output import Console
from feedline._cli.pictures import are_pictures, inspect_pictures
from feedline._cli.schemas import Contents, code_for, contents_of
from feedline._wording import counted, table
from feedline.formats.storage.files import file_size, path_text

SUMMARY = "show each file's format, compression, record count and schema, and the code that reads it"


class _Inspected(NamedTuple):
    file: DataFile
    entry: dict[str, Any]
    contents: Contents


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "how many records the schema comes from; 0 is all (default: %(default)s)"
    parser.add_argument("--sample", type=count, default=1000, metavar="N", help=help_text)
    add_file_arguments(parser)


def run(arguments: Namespace, output: Console) -> None:
    paths = paths_of(arguments)
    if arguments.format is None and arguments.record_bytes is None and are_pictures(paths):
        inspect_pictures(arguments.files, paths, arguments.sample or None, output)
        return
    groups: dict[Any, list[_Inspected]] = {}
    for path in paths:
        with file_entry(path, output) as entry:
            inspected = _inspect(data_file(path, arguments), entry, arguments.sample or None, output)
            groups.setdefault(_likeness(inspected), []).append(inspected)
    for number, group in enumerate(groups.values()):
        # A glob or a folder is shorter than the files in it.
        names = arguments.files if len(group) == len(paths) else [member.file.path for member in group]
        shown = [f"{path_text(name)}" for name in names]
        output.lines([""] * bool(number) + _group_lines(group, shown, arguments.sample))


def _inspect(file: DataFile, entry: dict[str, Any], sample: int | None, output: Console) -> _Inspected:
    entry |= {"format": file.format, "compression": file.compression or None, "bytes": file_size(file.path)}
    scan = file.scan()
    entry |= {"records": scan.records, "problems": len(scan.problems)}
    if scan.problems:
        more = f" ({len(scan.problems) - 1:,} more; see feedline verify)" * (len(scan.problems) > 1)
        output.fail(scan.problems[0]["message"] + more)
        sample = min(scan.sound, sample or scan.sound)
    readable = scan.sound or (file.format in ("csv", "parquet") and not scan.problems)
    contents = contents_of([file], sample) if readable else Contents("nothing that can be read", {})
    return _Inspected(file, entry, contents)


def _likeness(inspected: _Inspected) -> Any:
    """Files that are alike are described together. Examples may differ in their counts, and share one spec."""
    file, entry, contents = inspected
    fields = tuple((name, kind.partition("[")[0]) for name, kind in contents.fields.items())
    return (file.format, tuple(file.options.items()), contents.holds, fields, entry["problems"] and file.path)


def _group_lines(group: list[_Inspected], names: list[str], sample: int) -> list[str]:
    file, _, contents = group[0]
    if len(group) > 1 and contents.setup:
        contents = contents_of([member.file for member in group], sample * len(group) or None)
    code = code_for(file, names, contents)
    rows = [("file", "format", "compression", "records", "bytes")]
    for _, entry, _ in group:
        entry |= {"holds": contents.holds, "schema": contents.fields, "code": code}
        figures = (f"{entry['records']:,}", f"{entry['bytes']:,}")
        rows.append((entry["path"], FORMATS[file.format].title, entry["compression"] or "none", *figures))
    records, size = (sum(member.entry[key] for member in group) for key in ("records", "bytes"))
    if len(group) > 1:
        rows.append((counted(len(group), "file"), "", "", f"{records:,}", f"{size:,}"))
    partly = contents.fields and file.format != "parquet" and 0 < sample < max(m.entry["records"] for m in group)
    heading = (
        f"Holds {contents.holds}{', to judge by the first records' if partly else ''}{':' if contents.fields else '.'}"
    )
    fields = [f"  {line}" for line in table(list(contents.fields.items()))]
    return [*table(rows, right={3, 4}), "", heading, *fields, "", *code.split("\n")]
