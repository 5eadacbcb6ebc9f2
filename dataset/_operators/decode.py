"""The decoders: per element in meaning, and a block at a time in execution."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from feedline.formats.blocks import Block
from feedline.formats.example import ExampleParser
from feedline.formats.raw import RawDecoder
from feedline.iterators.calls import Calls, transform_gatherer
from feedline.iterators.context import Context
from feedline.iterators.plan import Elementwise, Gather, Node, node
from feedline.iterators.specs import TensorSpec
from feedline.iterators.stream import Cursor, Stream
from feedline.iterators.transforms import Outcome


class Decoder(Protocol):
    def decode(self, block: Block) -> Outcome: ...

    def settings(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class _Decoding:
    decoder: Decoder

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        return self.decoder.decode(block.resolve())


@node
class Decode(Elementwise):
    call: str
    decoder: Decoder
    result_spec: Any

    @property
    def name(self) -> str:
        return self.call

    def settings(self) -> dict[str, Any]:
        return self.decoder.settings()

    def spec(self) -> Any:
        return self.result_spec

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Calls(context, self, cursor, lambda _: _Decoding(self.decoder))

    def gatherer(self, context: Context, resources: ExitStack) -> Gather:
        return transform_gatherer(context, self, resources, _Decoding(self.decoder))


def make_parse_example(source: Node, features: Any) -> Node:
    parser = ExampleParser(features)
    spec = {name: TensorSpec(getattr(feature, "shape", (None,)), feature.dtype) for name, feature in features.items()}
    return Decode(source, "parse_example", parser, spec)


def make_decode_raw(source: Node, dtype: Any, shape: Any) -> Node:
    decoder = RawDecoder(dtype, shape)
    return Decode(source, "decode_raw", decoder, TensorSpec((None,) if shape is None else decoder.shape, decoder.dtype))
