"""`from_generator`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import ListBlock
from feedline.formats.columns.ragged import Ragged
from feedline.formats.columns.stacking import as_array, types_of
from feedline.formats.columns.trees import Path, branch_of, copy_arrays, describe_path, outline
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.pickling import content_checksum
from feedline.iterators.checkpoints.json_values import decode_value, encode_value
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Impure
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.specs import TensorSpec, spec_from
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.aliasing import SCALARS, Loan, secured
from feedline.iterators.runtime.borrowers import borrowing
from feedline.iterators.runtime.pacing import Pacer
from feedline.iterators.runtime.stream import Cursor, Output, PositionCursor, Stream
from feedline.iterators.runtime.transforms import not_the_end, resumable_loop

_READ_SECONDS = 0.01


@node
class FromGenerator(Impure):
    generator: Callable[..., Iterable[Any]]
    arguments: tuple[Any, ...] = ()
    signature: Any = None
    # Generators often yield one buffer again and again.
    copies: bool = True

    name = "from_generator"

    def secure(self, lent: Loan) -> None:
        # Other arguments, such as a random generator or a client, are there to be shared.
        self.arguments = tuple(secured([one]) if hasattr(type(one), "nbytes") else one for one in self.arguments)

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.generator)}

    def settings(self) -> dict[str, Any]:
        numbers = [value for value in self.arguments if isinstance(value, int | float | np.number)]
        return {"args": " ".join(map(str, numbers))} if numbers else {}

    def content_key(self) -> str:
        return repr(list(map(content_checksum, self.arguments)))

    def newer_content_key(self) -> str:
        return "" if self.signature is None else repr(self.signature)

    def spec(self) -> Any:
        return probe_spec(self) if self.signature is None else self.signature

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Pulling(context, self, cursor)


class StatefulCursor(NamedTuple):
    """For an iterator that keeps a state. Others have a `PositionCursor`."""

    position: int = 0
    state: Any = None


class _Pulling(Stream):
    on_demand = True

    def __init__(self, context: Context, plan: FromGenerator, cursor: Cursor) -> None:
        super().__init__(context.scope, 0)
        self._plan, self._pacer = plan, Pacer()
        try:
            iterator: Any = iter(_checked(plan.generator(*plan.arguments), plan))
        except StopIteration as error:
            raise not_the_end(error) from error
        self._iterator: Any = iterator
        self._stateful = hasattr(self._iterator, "state_dict") and hasattr(self._iterator, "load_state_dict")
        saved = StatefulCursor(*cursor or ())
        if self._stateful and len(cursor or ()) == len(saved):
            self.position = saved.position
            self._iterator.load_state_dict(decode_value(saved.state))
        else:
            self.replay(saved.position)

    def close(self) -> None:
        # Dropping a generator runs its `finally` blocks, unless the user has kept it to go on with.
        self._iterator = iter(())

    def _produce(self, limit: int) -> Output | None:
        plan, start = self._plan, self.position
        limit, deadline = self._pacer.start(limit), perf_counter() + _READ_SECONDS
        items: list[Any] = []
        states: list[Any] = []
        try:
            for item in resumable_loop(self._iterator):
                item = secured([copy_arrays(item)]) if plan.copies else item
                item = item if plan.signature is None else _conformed(item, plan.signature, ())
                if self._stateful:
                    states.append(self._saved_state())
                items.append(item)
                if len(items) == limit or perf_counter() > deadline:
                    break
            else:
                self._iterator = iter(())
        except Exception as error:
            error.add_note(
                f"while running from_generator({function_name(plan.generator)}) on element {start + len(items)}"
            )
            if not items:
                raise
            self._fail_next(error)
        if not items:
            return None
        block = ListBlock(items)
        if limit > 1 or self._pacer.rows == 1:
            self._pacer.finish(block)

        def mark(position: int) -> Cursor:
            state = states[position - start - 1]
            if isinstance(state, CheckpointError):
                raise state
            return StatefulCursor(position, state)

        return block, mark if self._stateful else PositionCursor

    def _saved_state(self) -> Any:
        try:
            return encode_value(self._iterator.state_dict(), "The state_dict of the generator's iterator")
        except CheckpointError as error:
            return error.with_traceback(None)


def _checked(iterable: Any, plan: FromGenerator) -> Any:
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise InvalidArgumentError(
            f"The function of from_generator({function_name(plan.generator)}) returned {iterable!r:.80}. "
            "It must yield its elements, or return something to iterate over."
        )
    return iterable


def _conformed(value: Any, spec: Any, path: Path) -> Any:
    """`value` with the dtypes that the user declared."""
    branch = branch_of(spec)
    if branch is None:
        return _conformed_leaf(value, spec, path)
    if isinstance(spec, tuple) and isinstance(value, tuple | list) and len(value) == len(spec):
        value = branch.build(value)
    if not branch.matches(branch_of(value)):
        raise InvalidArgumentError(
            f"The generator's {describe_path(path)} is {outline(value)}, but {outline(spec)} was declared"
        )
    return branch.build(
        _conformed(child, child_spec, (*path, key))
        for key, child, child_spec in zip(branch.keys, branch.children(value), branch.children(spec), strict=True)
    )


def _conformed_leaf(value: Any, spec: TensorSpec, path: Path) -> Any:
    if spec.dtype is object:
        return value
    array = as_array(_with_lists(value), path)
    if spec.shape is not None and not spec.shape.is_compatible_with(array.shape):
        raise InvalidArgumentError(
            f"The generator's {describe_path(path)} has shape {array.shape}, but {spec} was declared"
        )
    if isinstance(spec.dtype, np.dtype):
        if array.dtype.kind != "O" or not array.size:
            with np.errstate(invalid="ignore"):
                cast = array.astype(spec.dtype, copy=False)
            if cast is array or spec.dtype.kind not in "biu" or (cast == array).all():
                return cast[()]
    elif all(isinstance(item, str | bytes) for item in array.flat):
        return array.astype(object, copy=False)[()]
    raise InvalidArgumentError(f"The generator's {describe_path(path)} is {value!r:.80}, which does not fit {spec}")


def _with_lists(value: Any) -> Any:
    """`value` with a list for each other sequence that NumPy takes, such as a tuple, range, deque or `array.array`."""
    kind = type(value)
    if kind in SCALARS or isinstance(value, str | bytes | Mapping) or hasattr(kind, "__array__"):
        return value
    if isinstance(value, memoryview):
        return np.array(value)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")) or isinstance(value, Ragged):
        return value
    items = list(value)
    return items if SCALARS.issuperset(types_of(items)) else [_with_lists(item) for item in items]


def make_generator(generator: Any, types: Any, shapes: Any, arguments: tuple[Any, ...], signature: Any) -> Node:
    if not callable(generator):
        raise InvalidArgumentError(
            f"from_generator takes a function that starts an iteration, not a {type(generator).__name__}, which could "
            "be read only once. Pass the generator function without calling it, and its arguments as args=."
        )
    if signature is not None and (types is not None or shapes is not None):
        raise InvalidArgumentError("Give output_signature, or output_types and output_shapes, and not both")
    if types is None and shapes is not None:
        raise InvalidArgumentError("output_shapes needs output_types")
    declared = types if signature is None else signature
    return borrowing(FromGenerator(generator, arguments, None if declared is None else spec_from(declared, shapes)))
