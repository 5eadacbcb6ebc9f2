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
    """Reads the rows of an array.

    Args:
        x: The array. One with no axes is a single sample.

    Returns:
        A reader of the slices of its first axis.

    >>> [row.tolist() for row in fl.reader.creator.np_array(np.eye(2))()]
    [[1.0, 0.0], [0.0, 1.0]]
    """
    array = np.asanyarray(x)
    return reader_of(Dataset.from_tensor_slices(array) if array.ndim else Dataset.from_tensors(array))


def text_file(path: Any, *, encoding: str | None = "utf-8") -> Reader[Any]:
    """Reads the lines of a text file.

    Args:
        path: The file.
        encoding: Its encoding, or `None` for `bytes`.

    Returns:
        A reader of the lines, without their ends.
    """
    return reader_of(TextLineDataset(path, encoding=encoding))


def recordio(paths: Any, buf_size: int = 100, *, decode: Callable[[bytes], Any] | None = load_sample) -> Reader[Any]:
    """Reads the samples in RecordIO files.

    Args:
        paths: A list of paths, or a string with commas between patterns.
        buf_size: How many samples to read ahead.
        decode: A function of a record's bytes, or `None` for the bytes themselves. By default records are unpickled,
            but only plain data and NumPy arrays. For files that you trust, pass `pickle.loads`.

    Returns:
        A reader of the samples.

    Raises:
        InvalidArgumentError: While reading, if a record is a pickle that could run code.
        DataLossError: While reading, if a file is damaged.
    """
    records = RecordIODataset(split_patterns(paths))
    samples = records if decode is None else records.map(function("decode", decode))
    return reader_of(with_buffer(samples, "buf_size", buf_size))
