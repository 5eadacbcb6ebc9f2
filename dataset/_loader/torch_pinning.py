"""`pin_memory=True`: batches in page-locked memory, which a device can read without a further copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.formats.columns.blocks import Block, ListBlock
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Transparent
from feedline.iterators.plans.nodes import node
from feedline.iterators.plans.parallelism import Parallelism
from feedline.iterators.runtime.stream import Cursor, Output, Relay, Stream
from feedline.iterators.runtime.transforms import Outcome
from feedline.iterators.stages.calls import Calls
from feedline.iterators.workers.dispatch import Dispatcher


def can_pin() -> bool:
    if not hasattr(torch, "accelerator"):
        return torch.cuda.is_available()
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device is not None and device.type != "mps"


@node
class Pinning(Transparent):
    """Copies batches to pinned memory: on a thread of its own if workers make them, and otherwise in the caller."""

    threaded: bool

    name = "pin_memory"

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if not self.threaded:
            return _PinningHere(context.scope, context.open(self.input, cursor))
        # The current device is a property of the thread, and pinning on another would start a context there.
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        pin = partial(_pin_block, device)
        return Calls(context, self, cursor, lambda _: Dispatcher(context, self, pin, Parallelism(1)))


class _PinningHere(Relay):
    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(1)
        return chunk and (ListBlock(list(map(pin_memory, chunk.block.elements()))), chunk.mark)


def _pin_block(device: int | None, block: Block, labels: Sequence[int]) -> Outcome:
    if device is not None:
        torch.cuda.set_device(device)
    return ListBlock(list(map(pin_memory, block.elements()))), None
