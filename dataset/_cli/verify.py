"""`feedline verify`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from feedline._cli.files import DataFile, ScanResult, add_file_arguments, data_file, visit_files
from feedline._cli.formats import FORMATS
from feedline._cli.output import BAD_DATA, Console, FilesBar, add_progress_argument
from feedline._wording import counted
from feedline.formats.records.format import Records

SUMMARY = "read every record, check every checksum, and name each damaged record"


def add_arguments(parser: ArgumentParser) -> None:
    add_progress_argument(parser)
    add_file_arguments(parser)


def run(arguments: Namespace, output: Console) -> None:
    def visit(path: str, entry: dict[str, Any], bar: FilesBar) -> list[str]:
        entry["ok"] = False
        file = data_file(path, arguments)
        scan = _scan(file, bar)
        entry |= {"ok": not scan.problems, "format": file.format, "records": scan.records, "problems": scan.problems}
        verdict = f"DAMAGED, {counted(len(scan.problems), 'problem')}" if scan.problems else "ok"
        summary = f"{path}: {verdict}, {counted(scan.records, 'good record')} ({FORMATS[file.format].title})"
        return [*[problem["message"] for problem in scan.problems], summary]

    visit_files(arguments, output, visit)
    entries = output.document["files"]
    failed, records = sum(not entry["ok"] for entry in entries), sum(entry.get("records", 0) for entry in entries)
    output.document |= {"records": records, "failed_files": failed}
    output.status = BAD_DATA if failed else output.status
    if len(entries) > 1:
        output.lines([f"{counted(len(entries), 'file')}, {counted(records, 'good record')}, {failed or 'none'} failed"])


def _scan(file: DataFile, bar: FilesBar) -> ScanResult:
    # Offsets count decompressed bytes, so in a compressed file only the count of records moves.
    offset_at = 2 if file.format == "jsonl" else 1

    def on_records(records: Records) -> None:
        place = records.place_after(len(records.block) - 1)
        bar.reach(0 if file.compression or len(place) <= offset_at else place[offset_at], f"record {place[0]:,}")

    return file.scan(on_records)
