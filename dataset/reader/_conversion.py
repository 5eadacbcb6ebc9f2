"""Readers as datasets, and datasets as readers. Decorators go there and back, so a stack of them is one plan.

A dataset is a value, but a reader counts its calls. Restores must bring that count back too, or the epochs after the
restored one would have the wrong order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from feedline._dataset import Dataset, _dataset
from feedline._sources.generator import FromGenerator
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.iterator import Iterator
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Randomness, node, random_stages
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.run import Run
from feedline.iterators.runtime.stream import Cursor, Output, Relay, Stream

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
AnyReader = Callable[[], Iterable[T]]


def dataset_of(reader: AnyReader[T]) -> Dataset[T]:
    if isinstance(reader, Reader):
        return reader.dataset
    if not callable(reader):
        advice = "Use its as_reader()." if isinstance(reader, Dataset) else "Pass the function without calling it."
        raise InvalidArgumentError(
            f"A reader is a function of no arguments that starts a pass, not a {type(reader).__name__}. {advice}"
        )
    return _dataset(_PlainReader(reader, copies=False))


def reader_of(dataset: Dataset[T], *decorated: AnyReader[Any]) -> Reader[T]:
    """A call of the result also counts as a call of the readers that it `decorated`."""
    inherited = [count for reader in decorated if isinstance(reader, Reader) for count in reader._counts]
    own = _Count()
    return Reader(dataset, own, [own, *inherited] if random_stages(dataset._plan) else [])


@dataclass(eq=False)
class _Count:
    calls: int = 0


class Reader(Generic[T_co]):
    """Each call starts the next epoch of a dataset."""

    def __init__(self, dataset: Dataset[T_co], own: _Count, counts: list[_Count]) -> None:
        self.dataset = dataset
        # `_counts` are shared with decorators, so that one applied anew in each epoch does not repeat an order.
        self._own, self._counts = own, counts
        self._seeds: tuple[int | None, list[int] | None] = (None, None)

    def __call__(self) -> Iterator[T_co]:
        plan, first = self.dataset._plan, self.dataset._epoch or 0
        if (caller := _caller.get()) is not None:
            entropy, epoch = caller.start(self)
            return _Pass(start_run(plan, first + epoch, entropy), lambda run: None)
        calls = max(count.calls for count in (self._own, *self._counts))
        return _Pass(start_run(plan, first + calls, *self._seeds), self._follow)

    def __repr__(self) -> str:
        return f"<reader of {self.dataset!r}>"

    def _follow(self, run: Run) -> None:
        self._seeds = (run.program.entropy, run.program.pinned)
        for count in (self._own, *self._counts):
            count.calls = run.epoch + 1 - (self.dataset._epoch or 0)


class _Pass(OneShotIterator[T_co]):
    """Tells its reader of each epoch that it starts or is restored to."""

    def __init__(self, run: Run, on_start: Callable[[Run], None]) -> None:
        super().__init__()
        self._on_start = on_start
        self._adopt(run)

    def _adopt(self, run: Run | None) -> None:
        super()._adopt(run)
        if run is not None:
            self._on_start(run)


@node
class _PlainReader(FromGenerator):
    """A user's own reader. A restore replays it, so the readers that it calls must start as they did before."""

    name = "from_reader"

    def randomness(self) -> Randomness:
        return Randomness(0, for_children=True)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        caller = _Caller(context)
        return _Calling(context, caller, caller.run(super().open, context, cursor))


class _Caller:
    """Gives the readers that a plain reader calls their seeds and epochs, from its own."""

    def __init__(self, context: Context) -> None:
        self._entropy, self._epoch, self._path = context.entropy, context.epoch, context.path
        self._total = 0
        self._called: WeakKeyDictionary[Reader[Any], int] = WeakKeyDictionary()

    def start(self, reader: Reader[Any]) -> tuple[int, int]:
        earlier = self._called.get(reader, 0)
        self._called[reader] = earlier + 1
        self._total += 1
        epoch = _json_safe(derive_key(self._epoch, self._path, earlier)) if earlier or self._path else self._epoch
        return _json_safe(derive_key(self._entropy, "reader", self._total)), epoch

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        token = _caller.set(self)
        try:
            return function(*arguments)
        finally:
            _caller.reset(token)


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


class _Calling(Relay):
    def __init__(self, context: Context, caller: _Caller, upstream: Stream) -> None:
        super().__init__(context.scope, upstream)
        self._caller = caller

    def _produce(self, limit: int) -> Output | None:
        chunk = self._caller.run(self._upstream.read, limit)
        return chunk and (chunk.block, chunk.mark)


def _json_safe(key: int) -> int:
    """48 bits, which every JSON parser keeps exactly."""
    return key >> 16
