"""`scan`. Its checkpoints hold the state."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock, StructBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.trees import copy_values, is_tensor
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.pickling import content_checksum, is_library_data
from feedline.iterators.checkpoints.json_values import decode_value, encode_value, with_types_of
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne, SavesValues
from feedline.iterators.plans.nodes import node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.aliasing import secured
from feedline.iterators.runtime.borrowers import new_borrowers
from feedline.iterators.runtime.stream import Cursor, Output, Relay, Stream
from feedline.iterators.runtime.transforms import Outcome, not_the_end, within_budget
from feedline.iterators.stages.calls import PAIR, Calls, unpair
from feedline.iterators.workers.dispatch import Dispatcher


@node
class Scan(SavesValues, OneToOne):
    initial_state: Any
    function: Callable[..., Any]

    name = "scan"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.function)}

    def content_key(self) -> str:
        return repr(self.initial_state) + "".join(
            f" #{content_checksum(part)}" for part in _abridged(self.initial_state)
        )

    def spec(self) -> Any:
        return probe_spec(self)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        saved, state = ScanCursor(*cursor or ()), self.initial_state
        stepper = _Stepper(self.function, state if cursor is None else with_types_of(state, decode_value(saved.state)))
        return _Scanning(context.scope, Calls(context, self, saved.input, lambda _: Dispatcher(context, self, stepper)))


def _abridged(state: Any) -> Iterator[Any]:
    """The arrays in `state` of which `repr` leaves out values or digits."""
    if isinstance(state, np.ndarray):
        shown = repr(state)
        with np.printoptions(floatmode="unique"):
            if "..." in shown or shown != repr(state) or state.dtype.kind == "O":
                yield state
    elif is_library_data(state) or isinstance(state, Ragged):
        # Tensors are shown to four places.
        if "..." in repr(state) or not is_tensor(state) or not bool((state.double() * 16 % 1 == 0).all()):
            yield state
    elif isinstance(state, Mapping | tuple | list | deque):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from _abridged(part)
    elif is_dataclass(state):
        yield from _abridged([getattr(state, field.name) for field in fields(state)])


class ScanCursor(NamedTuple):
    input: Cursor = None
    state: Any = None


class _Stepper:
    """Gives the state after each element, and the output. The function gets a copy, which it may change in place."""

    def __init__(self, function: Callable[..., Any], state: Any) -> None:
        self._function, self._state = function, state

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        outputs: list[Any] = []
        states, failure = [], None
        try:
            with new_borrowers() as borrowers:
                for element in within_budget(block.elements(), outputs):
                    result = self._function(copy_values(self._state), element)
                    if not isinstance(result, tuple | list) or len(result) != 2:
                        raise InvalidArgumentError(f"scan_func must return (new_state, output), not {result!r:.80}")
                    # The function may keep either result, and write over it at its next call.
                    self._state = copy_values(result[0])
                    box, result = [result[1]], None
                    borrowers.secure()
                    outputs.append(secured(box))
                    states.append(self._state)
        except Exception as error:
            failure = not_the_end(error)
        return StructBlock(PAIR, [ListBlock(states), ListBlock(outputs)]), failure


class _Scanning(Relay):
    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        if chunk is None:
            return None
        state_block, outputs = unpair(chunk.block)
        states, start, mark = state_block.elements(), chunk.start, chunk.mark
        return outputs.located(chunk.block.origins), lambda at: ScanCursor(
            mark(at), encode_value(states[at - start - 1], "The state of scan")
        )
