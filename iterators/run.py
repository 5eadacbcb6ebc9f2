"""One epoch of one plan in progress: what an iterator holds between a start or restore and the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.errors import CheckpointError, Error, FailedPreconditionError, InvalidArgumentError
from feedline.iterators.checkpoints.state import Sealer, State
from feedline.iterators.plans.context import Context, Shared, pinned_seeds
from feedline.iterators.plans.fingerprint import check_fingerprint, fingerprint
from feedline.iterators.plans.nodes import INFINITE, Node, optimize, refreshed, stages, walk
from feedline.iterators.plans.random_keys import draw_entropy
from feedline.iterators.plans.specs import spec_of
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.pacing import Pacer, keep_freed_memory
from feedline.iterators.runtime.stats import Clock, Meter
from feedline.iterators.runtime.stream import Cursor, Mark, Stream

_sparing_generators = ContextVar("sparing_generators", default=False)


class Program:
    """A plan made ready to run, with what lasts from one epoch to the next."""

    def __init__(self, plan: Node, entropy: int | None = None, pinned: list[int] | None = None) -> None:
        self.plan = refreshed(plan)
        self.optimized = optimize(plan)
        clock = Clock()
        self.meters = {stage: Meter(clock) for stage in stages(self.optimized)}
        self.entropy = draw_entropy() if entropy is None else entropy
        self.pinned = pinned_seeds(plan) if pinned is None else pinned

    @cached_property
    def saved_fields(self) -> State:
        draws = any(stage.unseeded() or stage.makes_children for stage in walk(self.plan))
        return {"pipeline": fingerprint(self.plan), "seeds": [self.entropy if draws else 0, *self.pinned]}

    def renewed(self) -> Program:
        """For another epoch, in which the files may have changed."""
        program = Program(self.plan, self.entropy, self.pinned)
        program.optimized, program.meters = self.optimized, self.meters
        return program

    def context(self, epoch: int, *, serial: bool = False) -> Context:
        root = Context(Shared(self.meters, serial=serial), Scope(), epoch, self.entropy, {}, Meter())
        return root.entering(self.plan, self.pinned)


class Ready(NamedTuple):
    """Elements not yet delivered, last first, and the position and mark of their end."""

    elements: list[Any]
    stop: int
    mark: Mark


class Run:
    """Opens its plan at the first `refill`. After an interruption it opens it again, at the last element delivered."""

    _stream: Stream | None = None
    _scope: Scope | None = None

    def __init__(self, program: Program, epoch: int, cursor: Cursor = None) -> None:
        self.program, self.epoch = program, epoch
        self.ready = Ready([], 0, lambda _: cursor)
        self.closed = False
        self.sealer: Sealer | None = None
        # Called once, when more than a peek is asked for.
        self.on_second_read: Callable[[], None] | None = None
        self._failure: tuple[Exception, Any] | None = None
        self._process = os.getpid()

    @staticmethod
    def restored(plan: Node, state: State) -> Run:
        """Checks `state` against `plan`, and goes back to its place at once, so that a mismatch shows here."""
        entropy, *pinned = state["seeds"]
        program = Program(plan, entropy, pinned)
        check_fingerprint(plan, state["pipeline"], program.saved_fields["pipeline"])
        run = Run(program, state["epoch"], state["cursor"])
        try:
            run._open()
        except Exception as error:
            # Damage and lost connections are not the checkpoint's fault, and keep their types.
            if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
                raise
            raise CheckpointError(f"The pipeline failed while returning to the saved place: {error!r}") from error
        return run

    def cursor(self) -> Cursor:
        elements, stop, mark = self.ready
        return mark(stop - len(elements))

    def fields(self) -> State:
        return {"epoch": self.epoch, "cursor": self.cursor(), **self.program.saved_fields}

    def refill(self) -> list[Any]:
        """The next elements, last first. The caller pops them. Empty at the end."""
        if self.ready.elements:
            return self.ready.elements
        if self._failure is not None:
            raise self._failure[0].with_traceback(self._failure[1])
        if self.on_second_read is not None and self.ready.stop:
            announce, self.on_second_read = self.on_second_read, None
            announce()
        try:
            return self._read()
        except Cancelled:
            self._shut()
            raise FailedPreconditionError("The iterator is closed. Make a new one, or restore this one.") from None
        except Exception as error:
            self._failure = (error, error.__traceback__)
            self._shut()
            raise
        except BaseException:
            # Ctrl-C can strike between any two lines of a stage, so none of them is trusted afterwards.
            self._shut()
            raise

    def interrupt(self) -> None:
        """The part of `close` that is safe while another thread is in `refill`."""
        self.closed = True
        if self._scope is not None and self._process == os.getpid():
            self._scope.cancel()

    def close(self) -> None:
        self.interrupt()
        cursor_now, position = self.ready.mark, self.ready.stop - len(self.ready.elements)
        elements, self.ready = self.ready.elements, Ready([], position, cursor_now)
        elements.clear()
        self._shut()

    def __del__(self) -> None:
        self._shut()

    def _read(self) -> list[Any]:
        if self.closed:
            raise Cancelled
        # A forked child has none of the parent's threads, and shares its file positions.
        stream = self._stream if self._stream is not None and self._process == os.getpid() else self._open()
        chunk = stream.read(1 if self._shared.on_demand else self._pacer.start())
        if chunk is None:
            return []
        if not self._shared.on_demand:
            self._pacer.finish(chunk.block)
        elements = chunk.block.elements()
        elements.reverse()
        self.ready = Ready(elements, chunk.stop, chunk.mark)
        return elements

    def _open(self) -> Stream:
        keep_freed_memory()
        context = self.program.context(self.epoch)
        self._scope, self._shared, self._pacer, self._process = context.scope, context.shared, Pacer(), os.getpid()
        try:
            self._stream = context.open(self.program.optimized, self.cursor())
        except BaseException:
            context.scope.cancel()
            raise
        return self._stream

    def _shut(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and self._scope is not None and self._process == os.getpid():
            self._scope.cancel()
            stream.close()


def probe_spec(plan: Node) -> Any:
    """The spec of a plan that runs users' code, from its first element."""
    if _sparing_generators.get() and any(stage.on_demand for stage in walk(plan)):
        raise FailedPreconditionError(f"The spec after {plan.name} would start a generator again")
    program = Program(plan)
    context = program.context(0, serial=True)
    stream = context.open(program.optimized, None)
    try:
        chunk = stream.read(1)
    finally:
        stream.close()
    if chunk is None:
        raise FailedPreconditionError(f"The spec after {plan.name} comes from one element, and the dataset is empty")
    return spec_of(chunk.block.elements()[0], sizes_hold=False)


def spec_while_running(plan: Node, element: Any) -> Any:
    """A second start of a generator might take rows from the first, so `element` stands in for a probe of one."""
    before = _sparing_generators.set(True)
    try:
        return plan.spec()
    except FailedPreconditionError:
        return spec_of(element, sizes_hold=False)
    finally:
        _sparing_generators.reset(before)


def spec_past_failures(stage: Node) -> Any:
    """The spec of a stage that may pass over its input's first element, on which a function may well fail."""
    try:
        return stage.inputs[0].spec()
    except FailedPreconditionError:
        raise
    except Exception:
        return probe_spec(stage)


def element_at(plan: Node, epoch: int, index: int) -> Any:
    if not plan.indexable():
        culprit = next(stage for stage in stages(plan) if not stage.indexable())
        raise NotIndexableError(
            f"This dataset has no random access, because of {culprit.name}. Open files with index=True, and shuffle "
            "with no buffer_size; or iterate."
        )
    for stage in stages(plan):
        if (seed := stage.unseeded()) and not seed.pinned:
            raise InvalidArgumentError(
                f"{stage.name} has no seed, so each iterator has another element {index}. Give it seed=."
            )
    program = Program(plan)
    length = plan.cardinality()
    position = index + length if index < 0 and length != INFINITE else index
    if position < 0 or (length != INFINITE and position >= length):
        raise IndexError(
            f"Index {index} is outside a dataset of {'endless' if length == INFINITE else length} elements"
        )
    with ExitStack() as resources:
        return program.context(epoch, serial=True).gatherer(plan, resources)(np.array([position])).elements()[0]


class NotIndexableError(InvalidArgumentError, TypeError):
    """`ds[i]` on a dataset that can only be read in order."""
