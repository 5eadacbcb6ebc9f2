"""Writing a dataset to TFRecord shards."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import cycle
from typing import Any

from feedline._dataset import Dataset
from feedline._files.records import TFRecordDataset
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.example.encoding import encode_example
from feedline.formats.storage.compression import check_compression_type, usual_suffix
from feedline.formats.storage.files import (
    add_suffix,
    base_name,
    folder_of,
    list_folder,
    make_folder,
    path_text,
    remove_file,
)
from feedline.formats.storage.writing import in_temporary_folder, naming
from feedline.formats.tfrecord import TFRecordWriter
from feedline.iterators.plans.nodes import INFINITE

# macOS lets a process open 256 files, and 1,024 shards are common.
_MAX_OPEN_SHARDS = 128


def write_tfrecords(dataset: Dataset[Any], prefix: Any, num_shards: int, compression_type: str | None) -> list[str]:
    """Deals the elements to the shards in turn. No shard takes its name before the dataset has ended."""
    prefix, num_shards = path_text(prefix), integer("num_shards", num_shards, 1)
    compression_type = check_compression_type(compression_type)
    folder, stem = folder_of(prefix), base_name(prefix)
    if not stem:
        raise InvalidArgumentError(
            f"prefix must end in the start of a file's name, such as {add_suffix(prefix, 'train')}"
        )
    if dataset._plan.cardinality() == INFINITE:
        raise InvalidArgumentError("Cannot write an endless dataset; use take, or give repeat a count")
    suffix = ".tfrecord" + usual_suffix(compression_type)
    paths = [add_suffix(prefix, f"-{shard:05}-of-{num_shards:05}{suffix}") for shard in range(num_shards)]
    if folder:
        make_folder(folder)
    finished: list[str] = []
    try:
        with dataset._elements() as elements:
            write = _write_at_once if num_shards <= _MAX_OPEN_SHARDS else _write_in_groups
            write(_serialized(elements), paths, compression_type, finished)
    except BaseException:
        # Some of the shards would pass for a smaller dataset.
        for path in finished:
            with suppress(OSError):
                remove_file(path)
        raise
    _warn_of_older_shards(folder, stem, paths)
    return paths


def _serialized(elements: Iterable[Any]) -> Iterator[bytes]:
    for number, element in enumerate(elements):
        if not isinstance(element, bytes | bytearray | memoryview | Mapping):
            raise InvalidArgumentError(
                f"write_tfrecords needs bytes or dicts of features, and element {number} is {type(element).__name__}; "
                "map it to a dict first"
            )
        try:
            yield encode_example(element) if isinstance(element, Mapping) else bytes(element)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Cannot write element {number}: {error}") from None


def _write_at_once(records: Iterable[bytes], paths: list[str], compression: str | None, finished: list[str]) -> None:
    """A path that is listed several times gets as many turns."""
    with ExitStack() as stack:
        writers = {path: stack.enter_context(TFRecordWriter(path, compression)) for path in dict.fromkeys(paths)}
        for record, writer in zip(records, cycle([writers[path] for path in paths])):
            writer.write(record)
        for path, writer in writers.items():
            writer.close()
            finished.append(path)


def _write_in_groups(records: Iterable[bytes], paths: list[str], compression: str | None, finished: list[str]) -> None:
    """Deals the records to one temporary file for each group of shards, and then deals out each of those."""
    with tempfile.TemporaryDirectory(prefix="feedline-") as folder:
        spools = [os.path.join(folder, str(shard // _MAX_OPEN_SHARDS)) for shard in range(len(paths))]
        try:
            _write_at_once(records, spools, None, [])
        except OSError as error:
            if error.filename not in spools:
                raise
            with naming(paths[spools.index(error.filename)], in_temporary_folder()):
                raise
        for first in range(0, len(paths), _MAX_OPEN_SHARDS):
            with TFRecordDataset(spools[first], "", max_record_bytes=1 << 62)._elements() as group:
                _write_at_once(group, paths[first : first + _MAX_OPEN_SHARDS], compression, finished)
            remove_file(spools[first])


def _warn_of_older_shards(folder: str, stem: str, paths: list[str]) -> None:
    shard, ours = re.compile(re.escape(stem) + r"-\d+-of-\d+\.tfrecord"), set(map(base_name, paths))
    if older := [
        name
        for name in list_folder(folder or ".")
        if shard.match(name) and name not in ours and not name.endswith((".index", ".idx"))
    ]:
        warnings.warn(
            f"Shards of an earlier write, such as {older[0]}, lie beside the new ones. A glob or the folder would read "
            "both; remove them.",
            stacklevel=4,
        )
