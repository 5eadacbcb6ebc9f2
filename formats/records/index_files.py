"""Where each record of a file starts: found once by a scan, and kept in an index file.

    magic, version (u32), header size (u32) | header (JSON) | offsets (u64, one more than the records)

The header holds the data file's size and time of change, the record count and the offsets' CRC32C. Numbers are
little-endian. An index that is stale, damaged or of a newer version is built again.
"""

from __future__ import annotations

import json
import logging
import os
import struct
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import numpy as np

from feedline.formats import kernels
from feedline.formats.columns.blocks import Rows
from feedline.formats.errors import DataLossError, RemoteFileError
from feedline.formats.storage.files import atomic_write, base_name, file_version, join_path, make_folder, open_file

VERSION = 1
_MAGIC = b"Feedline index\n\0"
_PREFIX = struct.Struct("<16sII")
_LONGEST_HEADER = 1 << 16
# A `DataLossError` here says that another process replaced a remote index while it was being read.
_OUT_OF_REACH = (OSError, RemoteFileError, DataLossError)


def default_folder() -> str:
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline", "indexes")


class IndexFile:
    """The index of one data file as it is now. `settings` are the options that decide what a record is."""

    def __init__(self, path: str, settings: Any, folder: str | None, find_offsets: Callable[[str], Rows]) -> None:
        self.version = file_version(path)
        self._data_path, self._find_offsets = path, find_offsets
        self._folder = default_folder() if folder is None else folder
        name = sha256(json.dumps([self.version[0], settings], sort_keys=True).encode()).hexdigest()[:24]
        self.path = join_path(self._folder, f"{base_name(path)[:80]}-{name}.index")
        self._offsets: Rows | None = None
        if not self._read_header():
            self._build()

    def spans(self, rows: Rows, hold: bool) -> tuple[Rows, Rows]:
        if self._offsets is None and hold:
            self._offsets = self._load()
        if self._offsets is None:
            starts, ends = self._entries_on_disk(rows).T
        else:
            starts, ends = self._offsets[rows], self._offsets[rows + 1]
        return starts, ends - starts

    def _load(self) -> Rows:
        try:
            with open_file(self.path) as file:
                file.seek(self._start)
                data = file.read()
        except _OUT_OF_REACH:
            data = b""
        if len(data) == 8 * (self.count + 1) and kernels.crc32c(data) == self._checksum:
            return np.frombuffer(data, "<i8")
        return self._build()

    def _entries_on_disk(self, rows: Rows) -> Rows:
        entries = []
        with open_file(self.path) as file:
            for row in rows.tolist():
                file.seek(self._start + 8 * row)
                entries.append(file.read(16))
        return np.frombuffer(b"".join(entries), "<i8").reshape(-1, 2)

    def _read_header(self) -> bool:
        try:
            with open_file(self.path) as file:
                magic, version, size = _PREFIX.unpack(file.read(_PREFIX.size))
                if (magic, version) != (_MAGIC, VERSION) or size > _LONGEST_HEADER:
                    return False
                header = json.loads(file.read(size))
                self._adopt(header, size)
                whole = file.seek(0, os.SEEK_END) == self._start + 8 * (self.count + 1)
                return bool(whole and header["file"] == list(self.version[1:]))
        except (*_OUT_OF_REACH, struct.error, ValueError, LookupError, TypeError):
            return False

    def _adopt(self, header: dict[str, Any], size: int) -> None:
        self.count: int = header["count"]
        self._checksum, self._start = header["crc32c"], _PREFIX.size + size

    def _build(self) -> Rows:
        """Ranks that build at once write the same bytes, each under a name of its own until it is whole."""
        offsets = self._find_offsets(self._data_path)
        data = offsets.astype("<i8").tobytes()
        header = {"file": self.version[1:], "count": len(offsets) - 1, "crc32c": kernels.crc32c(data)}
        text = json.dumps(header).encode()
        self._adopt(header, len(text))
        try:
            make_folder(self._folder)
            with atomic_write(self.path) as file:
                file.write(_PREFIX.pack(_MAGIC, VERSION, len(text)) + text)
                file.write(data)
        except _OUT_OF_REACH as error:
            self._offsets = offsets
            logging.getLogger("feedline").warning(
                "The index of %s could not be kept (%s), so each run will build it. Pass a writable index_dir.",
                self._data_path,
                error,
            )
        return offsets
