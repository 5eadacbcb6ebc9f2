"""`mix`: members by name, in exact proportions, with no chance involved."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from feedline._operators.concatenate import shared_spec
from feedline.formats.arguments import function
from feedline.formats.columns.blocks import Array, Rows
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import Roster, checksum
from feedline.iterators.plans.kinds import Mixture
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, NamedCombiner, Node, Operator, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.quotas import Quotas
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE, MergePacer
from feedline.iterators.runtime.stream import Cursor, Output, Stream
from feedline.iterators.stages.calls import measured, paired_calls, unpair
from feedline.iterators.stages.members import open_members, take_in_turns

# Each start, with the weights that hold from there. Members of weight 0 are left out.
Schedule = list[tuple[float, dict[str, float]]]
# Sums of such fractions are exact, and so do not depend on where blocks end.
_SIZE_STEP = 2.0**-16


@node
class Mix(NamedCombiner, Mixture):
    schedule: Schedule
    size: Callable[..., Any] | None
    stop_on_empty: bool

    name = "mix"

    def settings(self) -> dict[str, Any]:
        return {"members": Roster.of(self), "sized": self.size is not None, "stop_on_empty_dataset": self.stop_on_empty}

    def details(self) -> dict[str, Any]:
        weights = self.schedule[0][1] if len(self.schedule) == 1 else self.schedule
        return {"weights": weights} | ({} if self.size is None else {"function": function_name(self.size)})

    def content_key(self) -> str:
        return repr(self.schedule)

    def adjustable(self) -> Schedule:
        return self.schedule

    def spec(self) -> Any:
        return shared_spec(self.members)

    def cardinality(self) -> int:
        read = {name for _, weights in self.schedule for name in weights}
        counts = [member.cardinality() for name, member in zip(self.names, self.members, strict=True) if name in read]
        if set(counts) == {INFINITE}:
            return INFINITE
        if self.stop_on_empty or len(self.schedule) > 1:
            return UNKNOWN
        return INFINITE if INFINITE in counts else UNKNOWN if UNKNOWN in counts else sum(counts)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _Apportioning(context, self, cursor)


@node
class _Sized(Operator):
    """A member's elements, each beside its size."""

    size: Callable[..., Any]

    name = "mix"

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.size)}

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return paired_calls(context, self, cursor, self._measure)

    def _measure(self, *arguments: Any) -> float:
        size = measured(self.size, arguments)
        if type(size) is int and size >= 0:
            return size
        if not (isinstance(size, Real) or getattr(size, "shape", None) == ()) or not 0 <= float(size) < math.inf:
            raise InvalidArgumentError(f"The size function of mix must return a number of at least 0, not {size!r:.80}")
        return round(float(size) / _SIZE_STEP) * _SIZE_STEP


class MemberCursor(NamedTuple):
    name: str
    cursor: Cursor = None
    # Since the weights in force began.
    given: float = 0
    ended: bool = False


class MixCursor(NamedTuple):
    position: int = 0
    # The size of all that was given, and of the largest element.
    total: float = 0
    largest: float = 0
    # A checksum of the weights under which the last element was given.
    weights: int = 0
    members: Sequence[Sequence[Any]] = ()


class _Apportioning(Stream):
    def __init__(self, context: Context, stage: Mix, cursor: Cursor) -> None:
        saved = MixCursor(*cursor or ())
        super().__init__(context.scope, saved.position)
        self._stage, self._meter = stage, context.meter
        self._pacer = MergePacer(len(stage.members), context.byte_budget // 4)
        self._timeline, self._phase = context.timeline(stage, saved.position), context.lane[0] if context.lane else 0
        by_name = {member[0]: MemberCursor(*member) for member in saved.members}
        places = [by_name.get(name) or MemberCursor(name) for name in stage.names]
        self._over = {name for name, member in by_name.items() if member.ended}
        self._total, self._largest, self._checksum = saved.total, saved.largest, saved.weights
        self._given: list[float] = [place.given for place in places]
        members = stage.members
        if stage.size is not None:
            members, context = tuple(_Sized(member, stage.size) for member in members), context._replace(sparse=None)
        self._readers = list(map(self._own_input, open_members(context, members, [one.cursor for one in places])))
        # For each member, the sizes of the rows that its reader holds.
        self._sizes: list[deque[float]] = [deque() for _ in members]
        self._apportion()

    def _apportion(self) -> None:
        """Takes up the weights that hold here. Shares are counted anew if they are not those that held before."""
        self._until, value = self._timeline.at(self.position)
        schedule: Schedule = json.loads(value)
        step = bisect_right([start for start, _ in schedule], self._total)
        self._next_start = schedule[step][0] if step < len(schedule) else math.inf
        weights = {name: weight for name, weight in schedule[step - 1][1].items() if name not in self._over}
        if removed := sorted(weights.keys() - set(self._stage.names)):
            raise CheckpointError(
                f"The checkpoint still reads {removed[0]!r}, which is no longer in mix. Keep it with the weight 0; it "
                "can be removed once a checkpoint has been saved after the buffers have let go of it."
            )
        in_order, whole = [weights.get(name, 0) for name in self._stage.names], sum(weights.values()) or 1
        self._shares, self._quotas = [weight / whole for weight in in_order], None
        if (found := checksum(repr(weights))) != self._checksum:
            self._checksum, self._given = found, [0] * len(self._given)
        if weights:
            self._quotas = Quotas(in_order, self._given, self._largest, self._phase)

    def _produce(self, limit: int) -> Output | None:
        while True:
            if self.position >= self._until or self._total >= self._next_start:
                self._apportion()
            if self._quotas is None:
                break
            wanted = self._pacer.start_for(limit, on_demand=self.on_demand)
            owners, sizes = self._schedule(self._quotas, min(wanted, self._until - self.position))
            if owners:
                return self._merged(np.array(owners), np.array(sizes, np.float64), self._quotas)
            name = self._stage.names[member := self._quotas.turn()]
            if not self._readers[member].position:
                raise InvalidArgumentError(
                    f"The member {name!r} of mix has a weight and no elements. Give it the weight 0; or, if a shard or "
                    "a lane's share has left it none, use fewer of those or more data."
                )
            if self._stage.stop_on_empty:
                break
            self._over.add(name)
            self._apportion()
        self._timeline.ended = True
        return None

    def _schedule(self, quotas: Quotas, limit: int) -> tuple[list[int], list[float]]:
        """Whose turn each row is, and its size, up to a change of weights or a member that has ended or failed."""
        owners: list[int] = []
        sizes: list[float] = []
        at_hand, room, self._bytes_read = self._sizes, self._next_start - self._total, 0
        try:
            for left in range(limit, 0, -1):
                member = quotas.turn()
                if room <= 0 or (owners and self._bytes_read > MOST_BYTES_AT_ONCE):
                    break
                if not (at_hand[member] or self._read(member, left)):
                    break
                quotas.charge(member, size := at_hand[member].popleft())
                owners.append(member)
                sizes.append(size)
                room -= size
        except Exception:
            # The member raises it again at its next turn.
            if not owners:
                raise
        return owners, sizes

    def _read(self, member: int, left: int) -> bool:
        reader = self._readers[member]
        count = reader.read_more(
            1 if reader.on_demand else reader.worth_reading(math.ceil(left * self._shares[member]))
        )
        if count:
            self._bytes_read += reader.newest.nbytes()
            self._sizes[member] += unpair(reader.newest)[1].elements() if self._stage.size else [1] * count
        return bool(count)

    def _merged(self, owners: Rows, sizes: Array, quotas: Quotas) -> Output:
        block, cursors = take_in_turns(self._readers, owners)
        block = unpair(block)[0] if self._stage.size else block
        self._pacer.finish(block)
        names, over, weights = self._stage.names, self._over.copy(), self._checksum
        start, total, largest, given = self.position, self._total, self._largest, self._given
        self._given, self._largest, self._total = quotas.given.copy(), quotas.largest, total + float(sizes.sum())
        self._timeline.reached = start + len(owners)
        counts = np.bincount(owners, minlength=len(names)).tolist()
        for name, count, before, after in zip(names, counts, given, self._given, strict=True):
            self._meter.counts["members", name, "elements"] += count
            self._meter.counts["members", name, "size"] += _plain(after - before)

        def mark(position: int) -> Cursor:
            used = sizes[: position - start]
            amounts = map(_plain, np.bincount(owners[: len(used)], used, len(names)) + given)
            members = list(map(MemberCursor, names, cursors(len(used)), amounts, [name in over for name in names]))
            return MixCursor(position, _plain(total + used.sum()), _plain(max(largest, used.max())), weights, members)

        return block, mark


def _plain(size: float) -> Any:
    return int(size) if size == int(size) else float(size)


def make_mix(members: Mapping[str, Node], weights: Any, size: Any, stop_on_empty: Any) -> Node:
    names = tuple(sorted(members))
    if weights is None or isinstance(weights, Mapping):
        schedule: Schedule = [(0, _checked_weights(dict.fromkeys(names, 1) if weights is None else weights, names))]
    else:
        try:
            schedule = [(_plain(float(start)), _checked_weights(then, names)) for start, then in weights]
        except (TypeError, OverflowError, ValueError) as error:
            if isinstance(error, InvalidArgumentError):
                raise
            raise InvalidArgumentError(
                f"weights must be a dict by name, or a schedule such as [(0, weights), (90, weights)]: {weights!r:.200}"
            ) from None
        starts = [start for start, _ in schedule]
        if starts[:1] != [0] or any(early >= late for early, late in pairwise(starts)):
            raise InvalidArgumentError(f"The starts of a schedule must begin at 0 and rise, and {starts} do not")
    size = None if size is None else function("size", size)
    return Mix(tuple(members[name] for name in names), names, schedule, size, bool(stop_on_empty))


def _checked_weights(weights: Any, names: tuple[str, ...]) -> dict[str, float]:
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        found = list(weights) if isinstance(weights, Mapping) else weights
        raise InvalidArgumentError(
            f"weights must be a dict with the datasets' names, {list(names)}, not {found!r:.200}"
        )
    if not all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights.values()) or not any(
        weights.values()
    ):
        raise InvalidArgumentError(f"weights must be numbers, none negative and not all 0: {weights!r:.200}")
    return {name: float(weights[name]) for name in names if weights[name]}
