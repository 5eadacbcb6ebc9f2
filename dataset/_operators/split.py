"""`split`: each element belongs to the part in whose interval its hash falls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from feedline._operators.filter import keep_where
from feedline._operators.order_checks import refuse_varying_order
from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import Block, Rows
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.iterators.checkpoints.json_values import encode_value, identity_of
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import UNKNOWN, Gather, Node, Operator, RandomAccess, count_upstream, node
from feedline.iterators.plans.permutation import uniforms
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.stream import Chunk, Cursor, Stream
from feedline.iterators.stages.indexed import Gathered
from feedline.iterators.stages.selecting import Selecting

# Random access counts the members of each stretch of this many positions, and keeps only the counts.
_STRETCH = 256


@node
class Split(Operator):
    interval: tuple[float, float]
    seed: int
    key: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if self.key is None:
            refuse_varying_order(self.input)

    name = "split"

    def settings(self) -> dict[str, Any]:
        return {"interval": self.interval, "seed": self.seed, "by": "position" if self.key is None else "key"}

    def details(self) -> dict[str, Any]:
        return {} if self.key is None else {"function": function_name(self.key)}

    def cardinality(self) -> int:
        return int(self._members_before[-1]) if self.random_access() else UNKNOWN

    def open(self, context: Context, cursor: Cursor) -> Stream:
        if self.key is not None:
            return keep_where(context, self, cursor, self._has_key)
        # Under `ignore_errors` too: a part that is shuffled by position must have the same members as one that is not.
        if self.random_access():
            return Gathered(context, self, cursor)

        def choose(chunk: Chunk) -> tuple[Block, Rows]:
            return chunk.block, np.flatnonzero(
                _is_member(self._hash_key, self.interval, np.arange(chunk.start, chunk.stop))
            )

        guarded = context._replace(guards=(*context.guards, refuse_varying_order))
        return Selecting(context, cursor, lambda at: guarded.open(self.input, at), choose)

    def random_access(self) -> RandomAccess | None:
        indexable = self.key is None and self.input.random_access() and not self.input.endless()
        return RandomAccess(self._gatherer) if indexable else None

    def _gatherer(self, context: Context, resources: ExitStack) -> Gather:
        gather, before = context.gatherer(self.input, resources), self._members_before

        def gather_members(positions: Rows) -> Block:
            stretches, which = np.unique(np.searchsorted(before, positions, "right") - 1, return_inverse=True)
            candidates = (stretches[:, None] * _STRETCH + np.arange(_STRETCH)).ravel()
            members = candidates[_is_member(self._hash_key, self.interval, candidates)]
            firsts = np.searchsorted(members, stretches * _STRETCH) - before[stretches]
            return gather(members[firsts[which] + positions])

        return gather_members

    @property
    def _members_before(self) -> Rows:
        return _count_members(self._hash_key, self.interval, self.input.cardinality())

    @cached_property
    def _hash_key(self) -> int:
        """Splitting a part again with the same seed must not reuse the draws that chose it."""
        return derive_key(self.seed, "split", count_upstream(self))

    def _has_key(self, *arguments: Any) -> bool:
        assert self.key is not None
        key = self.key(*arguments)
        try:
            encoded = ascii(encode_value(identity_of(key), "The key"))
        except CheckpointError:
            raise InvalidArgumentError(
                f"The key of split must be a number, a string, bytes or a tuple of them, not {key!r:.80}. Use str(key)."
            ) from None
        return self.interval[0] <= (derive_key(self._hash_key, encoded) >> 11) * 2.0**-53 < self.interval[1]


def _is_member(key: int, interval: tuple[float, float], positions: Rows) -> Any:
    places = uniforms(key, positions)
    return (places >= interval[0]) & (places < interval[1])


@lru_cache(16)
def _count_members(key: int, interval: tuple[float, float], length: int) -> Rows:
    counts = [np.zeros(1, np.int64)]
    for start in range(0, length, 64 * _STRETCH):
        members = _is_member(key, interval, np.arange(start, min(start + 64 * _STRETCH, length)))
        counts.append(np.add.reduceat(members, np.arange(0, len(members), _STRETCH), dtype=np.int64))
    return np.cumsum(np.concatenate(counts))


def intervals_of(fractions: Any) -> list[tuple[float, float]]:
    try:
        shares = [float(share) for share in fractions] if isinstance(fractions, Iterable) else []
    except (TypeError, ValueError):
        shares = []
    if not shares or min(shares) < 0 or not math.isclose(math.fsum(shares), 1, abs_tol=1e-6):
        raise InvalidArgumentError(f"fractions must be shares that add up to 1, such as [0.9, 0.1], not {fractions!r}")
    edges = [min(edge, 1.0) for edge in accumulate(shares[:-1], initial=0.0)]
    return list(pairwise([*edges, 1.0]))


def make_split(source: Node, interval: tuple[float, float], seed: Any, key: Callable[..., Any] | None) -> Node:
    return Split(source, interval, integer("seed", seed), key)
