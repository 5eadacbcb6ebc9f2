"""Running a plan for one element: to learn its spec, or for `dataset[i]`."""

from __future__ import annotations

from contextlib import ExitStack, closing
from contextvars import ContextVar
from typing import Any

import numpy as np

from feedline.formats.errors import Error, FailedPreconditionError, InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Impure, Source, refreshed
from feedline.iterators.plans.nodes import (
    INFINITE,
    Node,
    Operator,
    checked_length,
    node,
    random_stages,
    rewrite,
    why_not_indexable,
)
from feedline.iterators.plans.specs import spec_of
from feedline.iterators.program import Program
from feedline.iterators.runtime.stream import Cursor, Stream

_may_probe = ContextVar("may_probe", default=True)


class NotIndexableError(InvalidArgumentError, TypeError):
    """`ds[i]` on a dataset that can only be read in order."""


def element_at(plan: Node, epoch: int, index: int) -> Any:
    if plan.random_access() is None:
        raise NotIndexableError(f"A dataset is indexed by position, and {why_not_indexable(plan)} Or iterate.")
    for stage, drawn in random_stages(plan):
        if drawn.unseeded and not drawn.unseeded.pinned:
            raise InvalidArgumentError(
                f"{stage.name} has no seed, so each iterator has another element {index}. Give it seed=."
            )
    program = Program(refreshed(plan))
    length = checked_length(plan)
    position = index + length if index < 0 and length != INFINITE else index
    if position < 0 or (length != INFINITE and position >= length):
        raise IndexError(
            f"Index {index} is outside a dataset of {'endless' if length == INFINITE else length} elements"
        )
    with ExitStack() as resources:
        return program.context(epoch, serial=True).gatherer(plan, resources)(np.array([position])).elements()[0]


def probe_spec(plan: Node) -> Any:
    """The spec of a plan that runs users' code, from its first element."""
    if not _may_probe.get():
        raise FailedPreconditionError(f"Nothing declares the spec after {plan.name}")
    program = Program(refreshed(plan))
    with closing(program.context(0, serial=True).open(program.optimized, None)) as stream:
        chunk = stream.read(1)
    if chunk is None:
        raise FailedPreconditionError(f"The spec after {plan.name} comes from one element, and the dataset is empty")
    return spec_of(chunk.block.elements()[0], sizes_hold=False)


def declared_spec(plan: Node) -> Any:
    """The spec, or None if it could be learnt only by running an element."""
    token = _may_probe.set(False)
    try:
        return plan.spec()
    except Error:
        return None
    finally:
        _may_probe.reset(token)


def spec_past_failures(stage: Operator) -> Any:
    """The spec of a stage that may pass over its input's first element, on which a function may well fail."""
    try:
        return stage.input.spec()
    except FailedPreconditionError:
        raise
    except Exception:
        return probe_spec(stage)


def spec_while_running(plan: Node, element: Any) -> Any:
    """A second start of a generator might take rows from the first, so `element` stands in for a probe of one."""
    try:
        return rewrite(plan, lambda stage: _Started(stage.signature) if isinstance(stage, Impure) else stage).spec()
    except FailedPreconditionError:
        return spec_of(element, sizes_hold=False)


@node
class _Started(Source):
    signature: Any

    name = "from_generator"

    def spec(self) -> Any:
        return probe_spec(self) if self.signature is None else self.signature

    def open(self, context: Context, cursor: Cursor) -> Stream:
        raise FailedPreconditionError("The generator is running already")
