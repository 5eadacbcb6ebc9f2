"""The decoders: per element in meaning, and a block at a time in execution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock, StringBlock
from feedline.formats.errors import Error
from feedline.formats.example.parsing import ExampleParser, parsed_shape
from feedline.formats.raw import RawDecoder
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.parallelism import SERIAL, Parallelism
from feedline.iterators.plans.specs import TensorSpec, with_first_axis
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Outcome, Transform
from feedline.iterators.stages.calls import Transforming
from feedline.iterators.workers.dispatch import Dispatcher


class Decoder(Protocol):
    def decode(self, block: Block) -> Outcome: ...

    def settings(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class _Decoding:
    decoder: Decoder

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        return self.decoder.decode(block.resolve())


@node
class Decode(Transforming):
    name: str
    decoder: Decoder
    result_spec: Any
    # It spends long enough outside the GIL to gain from running beside the stages around it.
    releases_gil: bool = False

    def settings(self) -> dict[str, Any]:
        return self.decoder.settings()

    def spec(self) -> Any:
        return self.result_spec

    def transform(self, context: Context, labels: Labels) -> Transform:
        return _Decoding(self.decoder)

    def dispatcher(self, context: Context, labels: Labels) -> Dispatcher:
        parallelism = Parallelism(1) if self.releases_gil and context.may_overlap(self) else SERIAL
        return Dispatcher(context, self, self.transform(context, labels), parallelism)


@dataclass(frozen=True)
class _RecordsOrBatches:
    """A decoder that also takes elements that are batches of records, as tf.data's users write `batch` first."""

    decoder: ExampleParser | RawDecoder

    def settings(self) -> dict[str, Any]:
        return self.decoder.settings()

    def decode(self, block: Block) -> Outcome:
        if isinstance(block, StringBlock) or not any(map(_is_batch, block.slice(0, 1).elements())):
            return self.decoder.decode(block)
        batches: list[Any] = []
        try:
            for records in block.elements():
                batches.append(self.decoder.decode_batch(records))
        except Error as error:
            return ListBlock(batches), error
        return ListBlock(batches), None


def _is_batch(element: Any) -> bool:
    return isinstance(element, list) or (isinstance(element, np.ndarray) and element.dtype.hasobject)


@node
class _DecodeRecordsOrBatches(Decode):
    def spec(self) -> Any:
        records = self.input.spec()
        if isinstance(records, TensorSpec) and records.shape:
            return with_first_axis(self.result_spec, records.shape[0])
        return self.result_spec


def make_parse_example(source: Node, features: Any) -> Node:
    parser = ExampleParser(features)
    spec = {name: TensorSpec(parsed_shape(feature), feature.dtype) for name, feature in features.items()}
    return _DecodeRecordsOrBatches(source, "parse_example", _RecordsOrBatches(parser), spec, releases_gil=True)


def make_decode_raw(source: Node, dtype: Any, shape: Any) -> Node:
    decoder = RawDecoder(dtype, shape)
    spec = TensorSpec((None,) if shape is None else decoder.shape, decoder.dtype)
    return _DecodeRecordsOrBatches(source, "decode_raw", _RecordsOrBatches(decoder), spec)


def make_decode_csv(plan: Node, record_defaults: Any, field_delim: Any) -> Node:
    from feedline.formats.csv.decoder import CsvDecoder

    decoder = CsvDecoder(record_defaults, field_delim)
    return Decode(plan, "decode_csv", decoder, tuple(TensorSpec((), column.dtype) for column in decoder.columns))
