"""`sample_from_datasets` and `choose_from_datasets`: each element comes from the member that a choice names."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline._operators.concatenate import shared_spec
from feedline._operators.order_checks import warn
from feedline.formats.columns.blocks import Rows
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Mixture, shards_in
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Combiner, Node, Randomness, node
from feedline.iterators.plans.permutation import uniforms
from feedline.iterators.plans.random_keys import Seed, seed_argument
from feedline.iterators.plans.revisions import Timeline
from feedline.iterators.runtime.buffering import Trail
from feedline.iterators.runtime.pacing import MergePacer
from feedline.iterators.runtime.stream import Cursor, Input, Mark, Output, Stream
from feedline.iterators.stages.members import cursor_by_position, open_members, take_in_turns


class _Chooser(Input, Protocol):
    """A series of choices. `position` counts those that were used."""

    position: int

    def peek(self, count: int, alive: Any) -> Rows:
        """Up to `count` choices from `position` on. None are left if it is empty."""

    def use(self, count: int) -> Mark: ...

    def end(self) -> None:
        """Told that the mixture has ended."""


@node
class Sample(Mixture):
    weights: tuple[float, ...]
    seed: Seed
    stop_on_empty: bool

    name = "sample_from_datasets"

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"seed": self.seed, "stop_on_empty_dataset": self.stop_on_empty}

    def details(self) -> dict[str, Any]:
        return {"weights": list(self.weights)}

    def content_key(self) -> str:
        return repr(self.weights)

    def adjustable(self) -> tuple[float, ...]:
        return self.weights

    def randomness(self) -> Randomness:
        return Randomness(self.seed, reorders=True)

    def spec(self) -> Any:
        return shared_spec(self.members)

    def cardinality(self) -> int:
        counts = [member.cardinality() for member, weight in zip(self.members, self.weights, strict=True) if weight]
        if self.stop_on_empty:
            return INFINITE if set(counts) == {INFINITE} else UNKNOWN
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        chooser = _Weighted(
            context.key(self, "sample"), context.timeline(self, MixingCursor(*cursor or ()).chooser or 0)
        )
        return _Mixing(context, self.members, cursor, chooser, self.stop_on_empty)


class _Weighted:
    on_demand = False

    def __init__(self, key: int, timeline: Timeline) -> None:
        self._key, self._timeline, self.position = key, timeline, timeline.first
        self._until = 0

    def peek(self, count: int, alive: Any) -> Rows:
        if self.position >= self._until:
            self._until, weights = self._timeline.at(self.position)
            self._weights = np.array(json.loads(weights))
        count, candidates = min(count, self._until - self.position), np.flatnonzero(self._weights * alive)
        if not len(candidates):
            return candidates
        edges = np.cumsum(self._weights[candidates])
        points = uniforms(self._key, np.arange(self.position, self.position + count)) * edges[-1]
        choices: Rows = candidates[np.searchsorted(edges[:-1], points, "right")]
        return choices

    def use(self, count: int) -> Mark:
        self.position = self._timeline.reached = self.position + count
        return int

    def end(self) -> None:
        self._timeline.ended = True

    def close(self) -> None:
        pass


@node
class Choose(Combiner):
    """The last member gives the choices."""

    stop_on_empty: bool

    name = "choose_from_datasets"

    def settings(self) -> dict[str, Any]:
        return {"datasets": len(self.members) - 1, "stop_on_empty_dataset": self.stop_on_empty}

    def spec(self) -> Any:
        return shared_spec(self.members[:-1])

    def open(self, context: Context, cursor: Cursor) -> Stream:
        at = MixingCursor(*cursor or ()).chooser
        chooser = _Listed(context.open(self.members[-1], at), at)
        return _Mixing(context, self.members[:-1], cursor, chooser, self.stop_on_empty)


class _Listed:
    def __init__(self, stream: Stream, cursor: Cursor) -> None:
        self._stream, self.position = stream, stream.position
        self._trail = Trail(stream.position, cursor)
        self._waiting: list[Any] = []

    @property
    def on_demand(self) -> bool:
        return self._stream.on_demand

    def peek(self, count: int, alive: Any) -> Rows:
        if not self._waiting and alive.any() and (chunk := self._stream.read(count)):
            self._waiting = [item[()] if isinstance(item, np.ndarray) else item for item in chunk.block.elements()]
            self._trail.add(chunk.stop, chunk.mark)
        choices, members = self._waiting[:count] if alive.any() else [], len(alive)
        valid = [isinstance(choice, int | np.integer) and 0 <= choice < members for choice in choices]
        if valid and not valid[0]:
            raise InvalidArgumentError(
                f"Element {self.position} of choice_dataset is {choices[0]!r}, and must be an integer below {members}"
            )
        return np.array(choices[: [*valid, False].index(False)], np.int64)

    def use(self, count: int) -> Mark:
        mark = self._trail.since(self.position)
        self.position += count
        del self._waiting[:count]
        return mark

    def end(self) -> None:
        pass

    def close(self) -> None:
        self._stream.close()


class MixingCursor(NamedTuple):
    position: int = 0
    chooser: Cursor = None
    members: Sequence[Cursor] = ()
    # The members that were found to have ended.
    ended: Sequence[int] = ()
    # Whether indexable members were read by position. Version 1 never did so.
    by_position: bool = False


class _Mixing(Stream):
    def __init__(
        self, context: Context, members: Sequence[Node], cursor: Cursor, chooser: _Chooser, stop_on_empty: bool
    ) -> None:
        position, _, cursors, ended, by_position = MixingCursor(*cursor or ())
        super().__init__(context.scope, position)
        self._chooser, self._stop_on_empty = self._own_input(chooser), stop_on_empty
        self._pacer = MergePacer(len(members), context.byte_budget // 4)
        self._members, self._by_position = members, context.sparse is not None
        if cursors and self._by_position and not by_position:
            cursors = list(map(partial(cursor_by_position, context), members, cursors))
        self._readers = list(map(self._own_input, open_members(context, members, cursors or [None] * len(members))))
        self._alive = np.ones(len(members), bool)
        self._alive[list(ended)] = False

    def _produce(self, limit: int) -> Output | None:
        chooser, readers = self._chooser, self._readers
        while len(choices := chooser.peek(self._pacer.start_for(limit, on_demand=self.on_demand), self._alive)):
            turns = np.flatnonzero(self._alive[choices])
            if not len(turns):
                chooser.use(len(choices))
            elif readers[choices[turns[0]]].fill(1):
                return self._merged(choices[turns], turns)
            else:
                self._check_not_empty(int(choices[turns[0]]))
                if self._stop_on_empty:
                    break
                self._alive[choices[turns[0]]] = False
                chooser.use(int(turns[0]) + 1)
        chooser.end()
        return None

    def _check_not_empty(self, number: int) -> None:
        is_sharded = any(count > 1 for count, _ in shards_in(self._members[number]))
        if isinstance(self._chooser, _Weighted) and is_sharded and not self._readers[number].position:
            warn(
                f"Dataset {number} of a mixture is empty on this rank, whose shard has nothing, so this rank trains "
                "on other proportions. Shard its records and not its files, or use Dataset.from_lanes with lane.share."
            )

    def _merged(self, owners: Rows, turns: Rows) -> Output:
        """As many of the chosen elements as there are, up to the first member that has ended or failed."""
        counts = np.bincount(owners)
        for number in np.flatnonzero(counts).tolist():
            if (available := self._readers[number].fill(wanted := int(counts[number]), needed=0)) < wanted:
                owners = owners[: np.flatnonzero(owners == number)[available]]
                counts = np.bincount(owners, minlength=len(counts))
        start, first_choice, ended = self.position, self._chooser.position, np.flatnonzero(~self._alive).tolist()
        choice_mark = self._chooser.use(int(turns[len(owners) - 1]) + 1)
        (block, cursors), by_position = take_in_turns(self._readers, owners), self._by_position
        self._pacer.finish(block)

        def mark(position: int) -> Cursor:
            choices = first_choice + int(turns[position - start - 1]) + 1
            return MixingCursor(position, choice_mark(choices), cursors(position - start), ended, by_position)

        return block, mark


def make_sample(members: tuple[Node, ...], weights: Any, seed: Any, stop_on_empty: Any) -> Node:
    given = [1.0] * len(members) if weights is None else weights
    try:
        shares = tuple(map(float, given)) if isinstance(given, Iterable) and not hasattr(given, "_plan") else ()
    except (TypeError, ValueError):
        shares = ()
    if len(shares) != len(members) or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise InvalidArgumentError(
            f"weights must be {len(members)} numbers, one for each dataset, none negative and not all 0: {weights!r}"
        )
    return Sample(members, shares, seed_argument(seed), bool(stop_on_empty))
