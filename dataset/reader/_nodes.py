"""What the reader decorators need beyond `Dataset`'s own operators."""

from __future__ import annotations

from typing import Any

from feedline._operators.batch import Batch
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne
from feedline.iterators.plans.nodes import node
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.stream import Cursor, Relay, Stream


@node
class ListBatch(Batch):
    """Batches that are plain lists of their samples."""

    name: str = "reader.batch"

    def spec(self) -> Any:
        return probe_spec(self)

    def _batched(self, block: Block, size: int) -> Block:
        samples = block.elements()
        return ListBlock([samples[start : start + size] for start in range(0, len(samples), size)])


@node
class LaterCall(OneToOne):
    """A reader that a `chain` has called before, and that now has another order and other draws."""

    number: int

    name = "later_call"

    def settings(self) -> dict[str, Any]:
        return {"number": self.number}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Relay(context.scope, context.below("call", self.number).open(self.input, cursor))
