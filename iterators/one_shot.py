"""The iterator that `iter(dataset)` gives."""

from __future__ import annotations

from collections.abc import Callable

from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.state import Sealer, State
from feedline.iterators.iterator import Iterator, T_co
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.program import Program
from feedline.iterators.run import Run


class OneShotIterator(Iterator[T_co]):
    _kind = "one-shot iterator"
    _sealer: Sealer | None = None

    def state_dict(self) -> State:
        run, sealer = self._running(), self._sealer
        cursor = run.cursor()
        if sealer is None or sealer.fields is not run.fixed_fields():
            sealer = self._sealer = Sealer(self._kind, run.fixed_fields())
        return sealer(cursor)

    def _bookmark(self) -> Callable[[], State]:
        """Gives the present `state_dict()` at any later time, and until then costs next to nothing."""
        run = self._running()
        place, ended = run.ready.place(), run.ended
        return lambda: Sealer(self._kind, run.fixed_fields())(run.cursor_at(*place, ended))

    def _prepare(self, fields: State) -> Callable[[], None]:
        run = Run.restored(self._running().program.plan, fields)
        return lambda: self._adopt(run)


def start_run(plan: Node, epoch: int, entropy: int | None = None, pinned: list[int] | None = None) -> Run:
    if holders := placeholders_of(plan):
        raise InvalidArgumentError(
            f"This dataset has {holders[0]}, which a one-shot iterator cannot feed. Use make_initializable_iterator()."
        )
    return Run(Program(plan, entropy, pinned), epoch)
