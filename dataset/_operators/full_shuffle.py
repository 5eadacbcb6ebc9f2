"""`shuffle()` with no buffer: a permutation of the positions of an indexable dataset."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline._operators.shuffle import Reorder, Shuffle
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import UNKNOWN, Gather, Node, RandomAccess, checked_length, node, why_not_indexable
from feedline.iterators.plans.permutation import Permutation
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.plans.random_keys import Unseeded, seed_argument
from feedline.iterators.runtime.stream import ENDLESS, Cursor, Stream
from feedline.iterators.stages.indexed import Gathered


@node
class Permute(Reorder):
    def __post_init__(self) -> None:
        if not placeholders_of(self.input) and (self.input.random_access() is None or self.input.endless()):
            endless = "it is endless. Shuffle before repeat, or after take."
            raise InvalidArgumentError(
                "shuffle() with no buffer_size permutes the whole dataset, so that must be finite and indexable, and "
                f"{endless if self.input.random_access() else why_not_indexable(self.input)} Or give a buffer_size."
            )

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return Gathered(context, self, cursor)

    def random_access(self) -> RandomAccess | None:
        return self.input.random_access() and RandomAccess(self._gatherer, measured=[self.input])

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather = context.gatherer(self.input, resources)
        permutation = Permutation(context.key(self, "permute"), checked_length(self.input))
        return lambda positions: gather(permutation(positions))


def make_shuffle(source: Node, buffer_size: Any, seed: Any, reshuffle: bool) -> Node:
    checked_seed = seed if isinstance(seed, Unseeded) else seed_argument(seed)
    if buffer_size is None:
        return Permute(source, checked_seed, reshuffle)
    # As in tf.data, `shuffle(ds.cardinality())` buffers everything even where the length is not known.
    size = ENDLESS if integer("buffer_size", buffer_size) == UNKNOWN else integer("buffer_size", buffer_size, 1)
    return Shuffle(source, checked_seed, reshuffle, min(size, ENDLESS))
