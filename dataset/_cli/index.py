"""`feedline index`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from feedline._cli.files import DataFile, add_file_arguments, data_file, visit_files
from feedline._cli.formats import FORMATS
from feedline._cli.output import Console, FilesBar, add_progress_argument
from feedline._sources.indexed_files import IndexedFiles
from feedline._wording import counted
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.formats.records.index_files import IndexFile

SUMMARY = "build the indexes that index=True uses, so that training need not"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--index-dir", metavar="FOLDER", help="the source's index_dir (default: your cache folder)")
    add_progress_argument(parser)
    add_file_arguments(parser)


def run(arguments: Namespace, output: Console) -> None:
    def visit(path: str, entry: dict[str, Any], _: FilesBar) -> list[str]:
        file = data_file(path, arguments)
        index = _index(file, arguments.index_dir)
        entry |= {"format": file.format, "records": index.count, "index": f"{index.path}"}
        return [f"{path}: {counted(index.count, 'record')}, indexed in {index.path}"]

    visit_files(arguments, output, visit)


def _index(file: DataFile, folder: str | None) -> IndexFile:
    if not FORMATS[file.format].takes("index"):
        advice = " To index its lines, pass --format text." * (file.format == "csv")
        raise InvalidArgumentError(
            f"{file.path} is {FORMATS[file.format].title}, and that format has no indexes.{advice}"
        )
    plan = file.dataset(index=True, index_dir=folder)._plan
    assert isinstance(plan, IndexedFiles)
    (index,) = plan.catalog.tables([file.path])
    assert isinstance(index, IndexFile)
    # Loading the offsets checks them, and builds them again if they are damaged.
    index.spans(np.arange(0), hold=True)
    if not index._read_header():
        raise FailedPreconditionError(f"The index of {file.path} could not be written. Pass a writable --index-dir.")
    return index
