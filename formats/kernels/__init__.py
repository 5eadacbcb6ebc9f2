"""The kernels in use: the C ones, or their Python versions. `_native.pyi` says what each does."""

from __future__ import annotations

import importlib
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    if os.environ.get("FEEDLINE_KERNELS") != "python":
        try:
            return importlib.import_module("feedline.formats._native")
        except ImportError as error:
            warnings.warn(
                f"Feedline's C kernels are missing ({error}), so much slower Python ones will run. Install a C "
                "compiler and reinstall Feedline, or set FEEDLINE_KERNELS=python to accept this.",
                RuntimeWarning,
                stacklevel=2,
            )
    return importlib.import_module("feedline.formats.kernels.python")


if TYPE_CHECKING:
    from feedline.formats import _native as _kernels
else:
    _kernels = _load()

NATIVE = _kernels.__name__ == "feedline.formats._native"

crc32c = _kernels.crc32c
split_tfrecords = _kernels.split_tfrecords
frame_tfrecord = _kernels.frame_tfrecord
split_prefixed = _kernels.split_prefixed
split_lines = _kernels.split_lines
parse_examples = _kernels.parse_examples
parse_example_spans = _kernels.parse_example_spans
cut_spans = _kernels.cut_spans
copy_spans = _kernels.copy_spans
read_spans = _kernels.read_spans
encode_varints = _kernels.encode_varints
gather_rows = _kernels.gather_rows
pad_rows = _kernels.pad_rows
resize_image = _kernels.resize_image
mirror_image = _kernels.mirror_image
copy_cursor = _kernels.copy_cursor
permute = _kernels.permute
exchange = _kernels.exchange
