"""`ignore_errors`. It catches nothing itself: it lets each function upstream drop its own failures."""

from __future__ import annotations

from typing import Any

from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, Operator, node
from feedline.iterators.probing import spec_past_failures
from feedline.iterators.runtime.stream import Cursor, Relay, Stream
from feedline.iterators.runtime.transforms import Tolerance


@node
class IgnoreErrors(Operator):
    tolerance: Tolerance

    name = "ignore_errors"

    def settings(self) -> dict[str, Any]:
        return {"exceptions": "|".join(sorted(kind.__name__ for kind in self.tolerance.exceptions))}

    def details(self) -> dict[str, Any]:
        return {"max_errors": self.tolerance.max_errors}

    def spec(self) -> Any:
        return spec_past_failures(self)

    def cardinality(self) -> int:
        return count if (count := self.input.cardinality()) in (0, INFINITE) else UNKNOWN

    def open(self, context: Context, cursor: Cursor) -> Stream:
        tolerant = context._replace(tolerances=(*context.tolerances, self.tolerance))
        return Relay(context.scope, tolerant.open(self.input, cursor))


def make_ignore_errors(source: Node, max_errors: Any, exceptions: Any, log_warning: Any) -> Node:
    kinds = tuple(exceptions) if isinstance(exceptions, tuple | list) else (exceptions,)
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidArgumentError(f"exceptions must be an exception class or a tuple of them, not {exceptions!r}")
    warn_if_shards_go_uneven(source, "ignore_errors")
    limit = None if max_errors is None else integer("max_errors", max_errors, 0)
    return IgnoreErrors(source, Tolerance(kinds, limit, bool(log_warning)))
