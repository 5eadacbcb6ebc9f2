"""One epoch of one plan in progress: what an iterator holds between a start or restore and the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.formats.errors import CheckpointError, Error, FailedPreconditionError, InvalidArgumentError
from feedline.iterators.checkpoints.comparison import check_pipeline
from feedline.iterators.checkpoints.state import RunCursor, State
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.fingerprint import FileSizes, fingerprint, saved_stages
from feedline.iterators.plans.kinds import optimize, refreshed
from feedline.iterators.plans.nodes import Node, pinned_seeds, stages, walk
from feedline.iterators.plans.random_keys import draw_entropy
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.pacing import Pacer, keep_freed_memory
from feedline.iterators.runtime.stats import Clock, Meter
from feedline.iterators.runtime.stream import Cursor, Mark, Stream


class Program:
    """A plan made ready to run, with what lasts from one epoch to the next."""

    def __init__(self, plan: Node, entropy: int | None = None, pinned: list[int] | None = None) -> None:
        self.plan = refreshed(plan)
        self.optimized = optimize(plan)
        clock = Clock()
        self.meters = {stage: Meter(clock) for stage in stages(self.optimized)}
        self.entropy = draw_entropy() if entropy is None else entropy
        self.pinned = pinned_seeds(plan) if pinned is None else pinned

    def renewed(self) -> Program:
        """For another epoch, in which the files may have changed."""
        program = Program(self.plan, self.entropy, self.pinned)
        program.optimized, program.meters = self.optimized, self.meters
        return program

    def context(self, epoch: int, *, serial: bool = False) -> Context:
        root = Context(Scope(), epoch, self.entropy, {}, self.meters, Meter(), serial)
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
        self._sizes = FileSizes(program.plan)
        self._fixed: tuple[int, State] = (-1, {})
        # Called once, when more than a peek is asked for.
        self.on_second_read: Callable[[], None] | None = None
        self._failure: tuple[Exception, Any] | None = None
        self._process = os.getpid()

    @staticmethod
    def restored(plan: Node, state: State) -> Run:
        """Checks `state` against `plan`, and goes back to its place at once, so that a mismatch shows here."""
        entropy, *pinned = state["seeds"]
        program = Program(plan, entropy, pinned)
        saved, cursor = saved_run(state, plan)
        check_pipeline(plan, saved)
        run = Run(program, state["epoch"], cursor.stream)
        try:
            run.ready = run.ready._replace(stop=run._open().position)
        except Exception as error:
            # Damage and lost connections are not the checkpoint's fault, and keep their types.
            if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
                raise
            raise CheckpointError(f"The pipeline failed while returning to the saved place: {error!r}") from error
        return run

    def cursor(self) -> RunCursor | None:
        """The place after the last element delivered."""
        elements, stop, mark = self.ready
        position = stop - len(elements)
        return None if (cursor := mark(position)) is None else RunCursor(position, cursor)

    def fixed_fields(self) -> State:
        """The rest of the state. It is the same object for as long as it holds."""
        if self._fixed[0] != (changes := self._sizes.changes):
            plan, entropy = self.program.plan, self.program.entropy
            draws = any(drawn.unseeded or drawn.for_children for stage in walk(plan) if (drawn := stage.randomness()))
            pipeline = [stage.as_lists() for stage in fingerprint(saved_stages(plan), self._sizes.by_path)]
            seeds = [entropy if draws else 0, *self.program.pinned]
            self._fixed = changes, {"epoch": self.epoch, "pipeline": pipeline, "seeds": seeds}
        return self._fixed[1]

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
        paced = not stream.on_demand
        chunk = stream.read(self._pacer.start() if paced else 1)
        if chunk is None:
            return []
        if paced:
            self._pacer.finish(chunk.block)
        elements = chunk.block.elements()
        elements.reverse()
        self.ready = Ready(elements, chunk.stop, chunk.mark)
        return elements

    def _open(self) -> Stream:
        keep_freed_memory()
        context = self.program.context(self.epoch).watched_by(self._sizes.note)
        self._scope, self._pacer, self._process = context.scope, Pacer(), os.getpid()
        try:
            self._stream = context.open(self.program.optimized, (self.cursor() or RunCursor()).stream)
        except BaseException:
            context.scope.cancel()
            raise
        return self._stream

    def _shut(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and self._scope is not None and self._process == os.getpid():
            self._scope.cancel()
            stream.close()
