"""What users ask of workers, and what the machine allows."""

from __future__ import annotations

import math
import os
from functools import cache
from typing import Any, NamedTuple

from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import AUTOTUNE

# What one stage may hold in a buffer, or in flight for each of its workers, when it chooses for itself.
BYTE_BUDGET = 128 << 20

_EXECUTORS = ("thread", "process", "ray")


class Parallelism(NamedTuple):
    """`calls` is a count or `AUTOTUNE`; 0 runs in the caller."""

    calls: int
    executor: Any = "thread"

    def __bool__(self) -> bool:
        return self.calls != 0

    def __reduce__(self) -> Any:
        if not isinstance(self.executor, str):
            raise InvalidArgumentError(
                f"A dataset that holds a live {type(self.executor).__name__} cannot be pickled. "
                'Use executor="thread" or "process", or build the dataset where it runs.'
            )
        return (Parallelism, tuple(self))

    def details(self) -> dict[str, Any]:
        if not self:
            return {}
        executor = self.executor if isinstance(self.executor, str) else type(self.executor).__name__
        return {"num_parallel_calls": "AUTOTUNE" if self.calls == AUTOTUNE else self.calls, "executor": executor}


SERIAL = Parallelism(0)


def parallelism(calls: int | None, executor: Any = "thread", name: str = "num_parallel_calls") -> Parallelism:
    if executor not in _EXECUTORS if isinstance(executor, str) else not callable(getattr(executor, "submit", None)):
        raise InvalidArgumentError(
            f"executor must be one of {_EXECUTORS} or a concurrent.futures.Executor, not {executor!r}"
        )
    return SERIAL if calls is None else Parallelism(count_or_autotune(name, calls), executor)


def count_or_autotune(name: str, value: int) -> int:
    count = integer(name, value)
    if count < AUTOTUNE:
        raise InvalidArgumentError(f"{name} must be a count or fl.AUTOTUNE, not {count}")
    return count


def usable_cores() -> int:
    """The cores that this process may run on, up to its part of those that a machine's ranks share."""
    own = _cores_of(0)
    ranks = int(text) if (text := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal() else 1
    # The launcher has them all, even where it has bound each rank to some.
    shared = max(own, _cores_of(os.getppid())) if ranks > 1 else own
    return max(1, min(own, math.ceil(min(shared, cgroup_quota() or math.inf) / max(ranks, 1))))


def _cores_of(process: int) -> int:
    try:
        return len(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return os.cpu_count() or 1


@cache
def cgroup_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> float | None:
    """The tightest CPU quota, in cores, on this process's control group or any above it."""
    folders = {root, f"{root}/cpu"}
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        base = root if not controllers else f"{root}/cpu" if "cpu" in controllers.split(",") else None
        while base is not None and group.strip("/"):
            folders.add(base + group)
            group = os.path.dirname(group)
    quotas = []
    for folder in folders:
        words = _text(f"{folder}/cpu.max").split() or [_text(f"{folder}/cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(word.strip().isdigit() for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _text(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""
