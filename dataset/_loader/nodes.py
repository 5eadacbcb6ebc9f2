"""The nodes that a loader's epoch is built from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline._loader.fetch import Fetch
from feedline._loader.ledger import Ledger
from feedline._loader.own_state import for_copies, split_cursor
from feedline._operators.batch import Lists
from feedline._operators.map import Map
from feedline._sources.lanes import Lanes
from feedline._sources.sequence import FromSequence
from feedline.formats.columns.blocks import ArrayBlock, Block, ListBlock
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Operator, node
from feedline.iterators.plans.parallelism import Parallelism
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.stream import Cursor, InBulk, Output, Relay, Stream
from feedline.iterators.runtime.transforms import not_the_end
from feedline.iterators.stages.calls import Calls
from feedline.iterators.workers.round_robin import Crew, Dealer


def seeded_iterator(plan: Node, epoch: int, seed: int) -> OneShotIterator[Any]:
    """Its unseeded stages draw from `seed`, so that one number decides every epoch."""
    return OneShotIterator(start_run(plan, epoch, derive_key(seed, "unseeded stages") >> 16))


@node
class IndexLists(Lists):
    """Lists of Python ints, or with `single`, the ints alone. Many are made at once, however few are asked for."""

    single: bool = False

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return InBulk(context.scope, super().open(context, cursor))

    def _batched(self, block: Block, size: int) -> Block:
        return ListBlock(self._elements(block)) if self.single else super()._batched(block, size)

    def _elements(self, block: Block) -> list[Any]:
        assert isinstance(block, ArrayBlock)
        indices: list[int] = block.array.tolist()
        return indices


@node
class Load(Operator):
    """Turns each of its input's elements into a batch, in the caller or by a crew of worker processes."""

    fetch: Fetch
    crew: Crew | None
    ledger: Ledger
    # What a checkpoint must agree on, beyond the stages upstream.
    arguments: dict[str, Any]

    name = "DataLoader"
    resizable = ()

    def settings(self) -> dict[str, Any]:
        return self.arguments

    def open(self, context: Context, cursor: Cursor) -> Stream:
        crew, (inner, notes) = self.crew, split_cursor(cursor)
        notes = for_copies(notes, 1 if crew is None else crew.size)
        stream = _OnDemand(context, self, inner) if crew is None else _FromCrew(context, self, inner, crew)
        if crew is not None and notes:
            # Workers that have outlived an interruption are past this place.
            crew.stop()
        self.fetch.go_to(context.epoch, stream.position, notes)
        self.ledger.go_to(cursor, notes)
        return stream


class _FromCrew(Calls):
    def __init__(self, context: Context, stage: Load, cursor: Cursor, crew: Crew) -> None:
        requesting = dataclasses.replace(stage, input=_Requests(stage.input))
        super().__init__(context, requesting, cursor, lambda _: Dealer(context.scope, crew))
        self._ledger = stage.ledger

    def _produce(self, limit: int) -> Output | None:
        output = super()._produce(limit)
        return output and self._ledger.record(output[0].elements(), self.position, output[1])


class _OnDemand(Stream):
    """Loads no batch before it is asked for, so that its random draws fall between the same two training steps."""

    on_demand = True

    def __init__(self, context: Context, stage: Load, cursor: Cursor) -> None:
        upstream = context.open(stage.input, cursor)
        super().__init__(context.scope, upstream.position)
        self._upstream, self._fetch, self._epoch = self._own(upstream), stage.fetch.one, context.epoch
        self._ledger = stage.ledger

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(1)
        if chunk is None:
            return None
        try:
            batch = self._fetch(self._epoch, chunk.start, chunk.block.elements()[0])
        except Exception as error:
            failure = not_the_end(error)
            failure.add_note(f"while running DataLoader() on element {chunk.start}")
            raise failure from failure.__cause__
        return self._ledger.record([batch], chunk.start, chunk.mark)


class _Requests(Operator):
    """Pairs each element with the epoch."""

    def open(self, context: Context, cursor: Cursor) -> Stream:
        return _WithEpoch(context, context.open(self.input, cursor))


class _WithEpoch(Relay):
    def __init__(self, context: Context, upstream: Stream) -> None:
        super().__init__(context.scope, upstream)
        self._epoch = context.epoch

    def _produce(self, limit: int) -> Output | None:
        chunk = self._upstream.read(limit)
        return chunk and (ListBlock([(self._epoch, what) for what in chunk.block.elements()]), chunk.mark)


def without_last_maps(plan: Node) -> tuple[Node, list[Callable[..., Any]]]:
    """The plan before its last plain maps, and their functions in order. A loader runs those with each batch."""
    functions: list[Callable[..., Any]] = []
    while isinstance(plan, Map) and type(plan) in (Map, FromSequence) and not plan.parallelism:
        functions.insert(0, plan.function)
        plan = plan.input
    return plan, functions


def with_workers(plan: Node, count: int) -> Node:
    """Gives `count` processes to the last map on each branch of the plan, unless it has workers of its own."""
    if isinstance(plan, Lanes):
        return dataclasses.replace(plan, adjust=partial(with_workers, count=count))
    if isinstance(plan, Map):
        return plan if plan.parallelism else dataclasses.replace(plan, parallelism=Parallelism(count, "process"))
    return plan.with_inputs([with_workers(source, count) for source in plan.inputs]) if plan.inputs else plan
