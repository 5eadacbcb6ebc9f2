"""One epoch of one plan in progress: what an iterator holds between a start or restore and the next."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from feedline.formats.errors import CheckpointError, Error, FailedPreconditionError, InvalidArgumentError
from feedline.iterators.checkpoints.comparison import check_pipeline
from feedline.iterators.checkpoints.state import RunCursor, State
from feedline.iterators.checkpoints.version1 import saved_run
from feedline.iterators.plans.fingerprint import FileSizes, fingerprint, saved_stages
from feedline.iterators.plans.kinds import refreshed
from feedline.iterators.plans.nodes import Node, walk
from feedline.iterators.plans.revisions import Revisions
from feedline.iterators.program import Program
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.interrupts import Registry, resend_ignored_interrupts
from feedline.iterators.runtime.pacing import MAX_ROWS, Pacer, keep_freed_memory
from feedline.iterators.runtime.stream import Cursor, Mark, Stream


class Ready(NamedTuple):
    """The elements of a chunk that are not yet delivered, last first. It is replaced whole, so a save sees no half."""

    elements: list[Any]
    start: int
    stop: int
    mark: Mark
    # A chunk's own mark holds only after its first element.
    mark_before: Mark

    @staticmethod
    def at(position: int, mark: Mark) -> Ready:
        return Ready([], position, position, mark, mark)

    def place(self) -> tuple[int, Mark]:
        position = self.stop - len(self.elements)
        return position, self.mark_before if position == self.start else self.mark


class Run:
    """Opens its plan at the first `refill`. After an interruption it opens it again, at the last element delivered."""

    _stream: Stream | None = None
    _scope: Scope | None = None

    def __init__(self, program: Program, epoch: int, cursor: Cursor = None) -> None:
        self.program, self.epoch = program, epoch
        self.ready = Ready.at(0, lambda _: cursor)
        self._revisions = Revisions()
        self.closed = self.ended = False
        self._sizes = FileSizes(program.plan)
        self._fixed: tuple[int, State] = (-1, {})
        # Called once, when more than a peek is asked for.
        self.on_second_read: Callable[[], None] | None = None
        self._failure: tuple[Exception, Any] | None = None
        _runs.add(self)

    @staticmethod
    def restored(plan: Node, state: State) -> Run:
        """Checks `state` against `plan`, and goes back to its place at once, so that a mismatch shows here."""
        entropy, *pinned = state["seeds"]
        program = Program(plan, entropy, pinned)
        saved, cursor = saved_run(state, plan)
        check_pipeline(plan, saved)
        run = Run(program, state["epoch"], cursor.stream)
        run.ended = cursor.ended
        try:
            run._return_to(cursor, state.get("ranks", ()))
        except Exception as error:
            # Damage and lost connections are not the checkpoint's fault, and keep their types.
            if isinstance(error, Error) and not isinstance(error, InvalidArgumentError):
                raise
            raise CheckpointError(f"The pipeline failed while returning to the saved place: {error!r}") from error
        return run

    def _return_to(self, cursor: RunCursor, ranks: Sequence[State]) -> None:
        self._revisions = Revisions(cursor.revisions)
        try:
            position = self._open().position
        except (Exception, Cancelled):
            if self._revisions.restored():
                raise
        if not self._revisions.restored():
            self._shut()
            self._revisions = self.program.revised(self.epoch, cursor, ranks)
            position = self._open().position
        self.ready = Ready.at(position, self.ready.mark)

    def cursor(self) -> RunCursor | None:
        """The place after the last element delivered. Any thread may ask, and so may a signal handler."""
        # Read first, or an earlier position could be saved as the end.
        ready, ended = None, self.ended
        # `close` empties a chunk after it has put another in its place.
        while ready is not self.ready:
            position, mark = (ready := self.ready).place()
        return self.cursor_at(position, mark, ended)

    def cursor_at(self, position: int, mark: Mark, ended: bool) -> RunCursor | None:
        if (cursor := mark(position)) is None and not ended:
            return None
        return RunCursor(position, cursor, self._revisions.saved(), ended)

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
        if self._scope is not None:
            self._scope.cancel()

    def close(self) -> None:
        self.interrupt()
        elements, self.ready = self.ready.elements, Ready.at(*self.ready.place())
        elements.clear()
        self._shut()

    def __del__(self) -> None:
        self._shut()

    def _read(self) -> list[Any]:
        if self.closed:
            raise Cancelled
        stream = self._stream or self._open()
        most = stream.at_hand() if stream.on_demand else MAX_ROWS
        chunk = stream.read(self._pacer.start(most) if most else 1)
        self.ended = chunk is None
        if chunk is None:
            return []
        if most:
            self._pacer.finish(chunk.block)
        elements = chunk.block.elements()
        elements.reverse()
        self.ready = Ready(elements, chunk.start, chunk.stop, chunk.mark, self.ready.mark)
        return elements

    def _open(self) -> Stream:
        keep_freed_memory()
        resend_ignored_interrupts()
        refreshed(self.program.plan)
        context = self.program.context(self.epoch, self._revisions).measured_by(self._sizes)
        self._scope, self._pacer = context.scope, Pacer()
        try:
            self._stream = context.open(self.program.optimized, (self.cursor() or RunCursor()).stream)
        except BaseException:
            context.scope.cancel()
            raise
        return self._stream

    def _shut(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and self._scope is not None:
            self._scope.cancel()
            stream.close()


_runs: Registry[Run] = Registry()
# Closing these would run users' `finally` blocks, and write out buffers, a second time.
_parents_streams: list[Stream | None] = []


def _leave_streams_to_the_parent() -> None:
    """A forked child has none of their threads, and shares their files' positions. It opens its own."""
    for run in _runs:
        _parents_streams.append(run._stream)
        run._stream = run._scope = None


os.register_at_fork(after_in_child=_leave_streams_to_the_parent)
