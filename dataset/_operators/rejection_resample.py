"""`rejection_resample`. A class is kept in proportion to its target over its share; the one most wanted, always."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import function, integer, real_number
from feedline.formats.columns.blocks import Array, ArrayBlock, Block, Rows, tree_block
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import shards_in
from feedline.iterators.plans.nodes import Node, Operator, Randomness, node
from feedline.iterators.plans.permutation import uniforms
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.random_keys import Seed, seed_argument
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.runtime.stream import Chunk, Cursor, Output, Relay, Stream
from feedline.iterators.stages.calls import paired_calls, unpair
from feedline.iterators.stages.selecting import Selecting

# An estimate begins as if it had seen so many of each class, as tf.data's does.
_FIRST_COUNT = 10


@node
class RejectionResample(Operator):
    class_func: Callable[..., Any]
    target: tuple[float, ...]
    initial: tuple[float, ...] | None
    seed: Seed

    name = "rejection_resample"

    def settings(self) -> dict[str, Any]:
        return {"target_dist": str(self.target), "initial_dist": str(self.initial), "seed": self.seed}

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.class_func)}

    def randomness(self) -> Randomness:
        # What is dropped moves the positions of the rest.
        return Randomness(self.seed, reorders=True)

    def spec(self) -> Any:
        return TensorSpec((), np.int64), self.input.spec()

    def open(self, context: Context, cursor: Cursor) -> Stream:
        key = context.key(self, "rejection_resample", shards_in(self))

        def choose(chunk: Chunk) -> tuple[Block, Rows]:
            pairs, chances = unpair(chunk.block)
            return pairs, np.flatnonzero(uniforms(key, np.arange(chunk.start, chunk.stop)) < chances.columns()[0])

        return Selecting(context, cursor, lambda at: _Chances(context, self, at), choose)

    def class_of(self, *arguments: Any) -> int:
        number = integer("The result of class_func", self.class_func(*arguments), 0)
        if number >= len(self.target):
            raise InvalidArgumentError(f"class_func returned {number}, but target_dist has {len(self.target)} classes")
        return number


class ChancesCursor(NamedTuple):
    input: Cursor = None
    # Of each class so far, if their shares are estimated.
    counts: list[int] | None = None


class _Chances(Relay):
    """Each `(class, element)` beside its chance of being kept."""

    def __init__(self, context: Context, stage: RejectionResample, cursor: Cursor) -> None:
        saved = ChancesCursor(*cursor or ())
        super().__init__(context.scope, paired_calls(context, stage, saved.input, stage.class_of))
        self._target, self._initial = np.array(stage.target), stage.initial
        self._counts = np.array(saved.counts or [0] * len(stage.target))

    def _produce(self, limit: int) -> Output | None:
        if (chunk := self._upstream.read(limit)) is None:
            return None
        elements, results = unpair(chunk.block)
        classes, before, start, upstream_mark = np.array(results.elements()), self._counts, chunk.start, chunk.mark
        if self._initial is None:
            chances = _estimated_chances(self._target, before + _FIRST_COUNT, classes)
        else:
            wanted = self._target / np.where(self._target, self._initial, 1)
            chances = wanted[classes] / wanted.max()
        self._counts, is_estimated = before + np.bincount(classes, minlength=len(before)), self._initial is None

        def mark(position: int) -> Cursor:
            counts = before + np.bincount(classes[: position - start], minlength=len(before))
            return ChancesCursor(upstream_mark(position), counts.tolist() if is_estimated else None)

        return tree_block(((ArrayBlock(classes), elements), ArrayBlock(chances))), mark


def _estimated_chances(target: Array, counts: Array, classes: Rows) -> Array:
    """Each element's chance, by the counts up to and with it. It adds to `counts`."""
    wanted, chances = target / counts, np.empty(len(classes))
    most = wanted.argmax()
    for row, number in enumerate(classes.tolist()):
        counts[number] += 1
        wanted[number] = target[number] / counts[number]
        if number == most:
            most = wanted.argmax()
        chances[row] = wanted[number] / wanted[most]
    return chances


def _distribution(name: str, shares: Any) -> tuple[float, ...]:
    numbers = tuple(float(real_number(name, share, 0)) for share in shares) if isinstance(shares, Iterable) else ()
    if not 0 < sum(numbers) < np.inf or isinstance(shares, dict):
        raise InvalidArgumentError(f"{name} must be a list of each class's share, not all 0, and it is {shares!r:.80}")
    return numbers


def make_rejection_resample(source: Node, class_func: Any, target_dist: Any, initial_dist: Any, seed: Any) -> Node:
    target = _distribution("target_dist", target_dist)
    initial = None if initial_dist is None else _distribution("initial_dist", initial_dist)
    if initial is not None and len(initial) != len(target):
        raise InvalidArgumentError(f"target_dist has {len(target)} classes, but initial_dist has {len(initial)}")
    if absent := [number for number, share in enumerate(initial or ()) if target[number] and not share]:
        raise InvalidArgumentError(f"Class {absent[0]} has no share in initial_dist, so give it none in target_dist")
    warn_if_shards_go_uneven(source, "rejection_resample")
    return RejectionResample(source, function("class_func", class_func), target, initial, seed_argument(seed))
