"""Feedline: fast input pipelines for training loops, with exact resume from small checkpoints.

The public API is the names in `__all__`, and those of the submodules `data_type`, `reader`, `testing`, `torch` and
`train`. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline._dataset import Dataset, group_by_window
from feedline.formats.errors import (
    CheckpointError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    WorkerError,
)
from feedline.formats.example import parse_example, parse_single_example
from feedline.formats.example_encoding import encode_example
from feedline.formats.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from feedline.formats.ragged import Ragged
from feedline.formats.raw import decode_raw
from feedline.formats.stores import RemoteFileError
from feedline.iterators.iterator import Iterator
from feedline.iterators.placeholders import placeholder
from feedline.iterators.plan import AUTOTUNE, INFINITE, UNKNOWN
from feedline.iterators.saver import Saver, latest_checkpoint, make_saveable_from_iterator
from feedline.iterators.specs import TensorShape, TensorSpec

if TYPE_CHECKING:
    from feedline import data_type, reader, testing, train
    from feedline._archives import RecordIODataset, TarDataset
    from feedline._feeder import DataFeeder, Sparse
    from feedline._file_datasets import FixedLengthRecordDataset, TextLineDataset, TFRecordDataset
    from feedline._inference import infer_features
    from feedline._loader import DataLoader, MapDataset
    from feedline._profile import profile
    from feedline._tables import CsvDataset, JsonLinesDataset, ParquetDataset, decode_csv
    from feedline.formats.images import decode_image
    from feedline.formats.sequence_example import parse_single_sequence_example
    from feedline.formats.tfrecord import TFRecordWriter

__version__ = "0.1.0.dev0"

# Imported on first use, to keep `import feedline` quick.
_SUBMODULES = ("data_type", "reader", "testing", "train", "torch")
_LAZY = {
    "profile": "_profile",
    "CsvDataset": "_tables",
    "DataFeeder": "_feeder",
    "DataLoader": "_loader",
    "FixedLengthRecordDataset": "_file_datasets",
    "JsonLinesDataset": "_tables",
    "MapDataset": "_loader",
    "ParquetDataset": "_tables",
    "RecordIODataset": "_archives",
    "Sparse": "_feeder",
    "TFRecordDataset": "_file_datasets",
    "TFRecordWriter": "formats.tfrecord",
    "TarDataset": "_archives",
    "TextLineDataset": "_file_datasets",
    "decode_csv": "_tables",
    "decode_image": "formats.images",
    "infer_features": "_inference",
    "parse_single_sequence_example": "formats.sequence_example",
}

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "CheckpointError",
    "CsvDataset",
    "DataFeeder",
    "DataLoader",
    "DataLossError",
    "Dataset",
    "Error",
    "FailedPreconditionError",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "FixedLengthRecordDataset",
    "InvalidArgumentError",
    "Iterator",
    "JsonLinesDataset",
    "MapDataset",
    "OutOfRangeError",
    "ParquetDataset",
    "Ragged",
    "RecordIODataset",
    "RemoteFileError",
    "Saver",
    "Sparse",
    "TFRecordDataset",
    "TFRecordWriter",
    "TarDataset",
    "TensorShape",
    "TensorSpec",
    "TextLineDataset",
    "VarLenFeature",
    "WorkerError",
    "data_type",
    "decode_csv",
    "decode_image",
    "decode_raw",
    "encode_example",
    "group_by_window",
    "infer_features",
    "latest_checkpoint",
    "make_saveable_from_iterator",
    "parse_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "placeholder",
    "profile",
    "reader",
    "testing",
    "train",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"feedline.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'feedline' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"feedline.{_LAZY[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(__all__)
