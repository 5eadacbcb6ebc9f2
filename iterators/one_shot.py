"""The iterator that `iter(dataset)` gives."""

from __future__ import annotations

from collections.abc import Callable

from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.state import Sealer, State
from feedline.iterators.iterator import Iterator, T_co
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.placeholders import placeholders_of
from feedline.iterators.run import Program, Run


class OneShotIterator(Iterator[T_co]):
    _kind = "one-shot iterator"

    def __init__(self, plan: Node, epoch: int, on_second_read: Callable[[], None] | None = None) -> None:
        if holders := placeholders_of(plan):
            raise InvalidArgumentError(
                f"This dataset has {holders[0]}, which a one-shot iterator cannot feed. "
                "Use make_initializable_iterator()."
            )
        run = Run(Program(plan), epoch)
        run.on_second_read = on_second_read
        super().__init__(run)

    def state_dict(self) -> State:
        run = self._running()
        if run.sealer is None:
            run.sealer = Sealer(self._kind, run.fields())
        return run.sealer(run.cursor())

    def _prepare(self, fields: State) -> Callable[[], None]:
        run = Run.restored(self._running().program.plan, fields)
        return lambda: self._adopt(run)
