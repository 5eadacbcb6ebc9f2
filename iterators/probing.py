"""Running a plan for one element, to learn its spec."""

from __future__ import annotations

from contextlib import closing
from contextvars import ContextVar
from typing import Any

from feedline.formats.errors import Error, FailedPreconditionError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Impure, Source, refreshed
from feedline.iterators.plans.nodes import Node, Operator, node, rewrite
from feedline.iterators.plans.specs import spec_of
from feedline.iterators.program import Program
from feedline.iterators.runtime.stream import Cursor, Stream

_may_probe = ContextVar("may_probe", default=True)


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
