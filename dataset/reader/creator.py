"""Readers of arrays and files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._dataset import Dataset
from feedline._files.records import RecordIODataset, TextLineDataset
from feedline.formats.arguments import function
from feedline.formats.storage.patterns import split_patterns
from feedline.reader._cloud import cloud_reader
from feedline.reader._conversion import Reader, reader_of
from feedline.reader._decorators import with_buffer
from feedline.reader._unpickle import load_sample

__all__ = ["cloud_reader", "np_array", "recordio", "text_file"]


def np_array(x: Any) -> Reader[Any]:
    """The slices of an array's first axis. An array with no axes is one sample.

    >>> [row.tolist() for row in fl.reader.creator.np_array(np.eye(2))()]
    [[1.0, 0.0], [0.0, 1.0]]
    """
    array = np.asanyarray(x)
    return reader_of(Dataset.from_tensor_slices(array) if array.ndim else Dataset.from_tensors(array))


def text_file(path: Any, *, encoding: str | None = "utf-8") -> Reader[Any]:
    """The lines of a file without their line ends, as `str`, or as `bytes` with `encoding=None`."""
    return reader_of(TextLineDataset(path, encoding=encoding))


def recordio(paths: Any, buf_size: int = 100, *, decode: Callable[[bytes], Any] | None = load_sample) -> Reader[Any]:
    """The samples in RecordIO files. `paths` is a list, or a string with commas between the patterns.

    Records are unpickled, plain data and NumPy arrays only. `decode` takes another function, or `None` for the bytes.
    """
    records = RecordIODataset(split_patterns(paths))
    samples = records if decode is None else records.map(function("decode", decode))
    return reader_of(with_buffer(samples, "buf_size", buf_size))
