"""Feedline: fast input pipelines for training loops, with exact resume from small checkpoints.

The public API is the names in `__all__`, and those of the submodules `data_type`, `reader`, `testing`, `torch` and
`train`. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from feedline._dataset import Dataset, group_by_window
from feedline.formats.columns.ragged import Ragged
from feedline.formats.errors import (
    CheckpointError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    RemoteFileError,
    WorkerError,
)
from feedline.formats.example.encoding import encode_example
from feedline.formats.example.features import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature
from feedline.formats.example.parsing import parse_example, parse_single_example
from feedline.formats.raw import decode_raw
from feedline.iterators.iterator import Iterator
from feedline.iterators.plans.nodes import AUTOTUNE, INFINITE, UNKNOWN
from feedline.iterators.plans.placeholders import placeholder
from feedline.iterators.plans.specs import TensorShape, TensorSpec
from feedline.iterators.saver import Saver, latest_checkpoint, make_saveable_from_iterator

if TYPE_CHECKING:
    from feedline._feeder import DataFeeder
    from feedline._files.infer_features import infer_features
    from feedline._files.records import (
        FixedLengthRecordDataset,
        RecordIODataset,
        TarDataset,
        TextLineDataset,
        TFRecordDataset,
    )
    from feedline._files.tables import CsvDataset, JsonLinesDataset, ParquetDataset, decode_csv
    from feedline._loader.loader import DataLoader, MapDataset
    from feedline._profile import profile
    from feedline.formats.columns.sparse import Sparse
    from feedline.formats.example.sequences import parse_single_sequence_example
    from feedline.formats.images import decode_image

__version__ = "0.1.0.dev0"

# Imported on first use, to keep `import feedline` quick.
_SUBMODULES = ("data_type", "reader", "testing", "train", "torch")
_LAZY = {
    "profile": "_profile",
    "CsvDataset": "_files.tables",
    "DataFeeder": "_feeder",
    "DataLoader": "_loader.loader",
    "FixedLengthRecordDataset": "_files.records",
    "JsonLinesDataset": "_files.tables",
    "MapDataset": "_loader.loader",
    "ParquetDataset": "_files.tables",
    "RecordIODataset": "_files.records",
    "Sparse": "_feeder",
    "TFRecordDataset": "_files.records",
    "TFRecordWriter": "formats.tfrecord",
    "TarDataset": "_files.records",
    "TextLineDataset": "_files.records",
    "decode_csv": "_files.tables",
    "decode_image": "formats.images",
    "infer_features": "_files.infer_features",
    "parse_single_sequence_example": "formats.example.sequences",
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
