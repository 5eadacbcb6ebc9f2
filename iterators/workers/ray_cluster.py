"""`executor="ray"`: the program's Ray cluster, seen as an `Executor`. Scheduling, transport and retries are Ray's."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import cache
from typing import Any

from feedline.formats.arguments import require
from feedline.formats.errors import FailedPreconditionError, WorkerError
from feedline.iterators.plans.nodes import AUTOTUNE
from feedline.iterators.plans.parallelism import Parallelism
from feedline.iterators.runtime.cancellation import Scope

# Tasks hold no stream state, so Ray may run one again wherever a worker or a node is lost.
_RETRIES = 3
_MAX_AUTOMATIC_TASKS = 256


def on_ray(scope: Scope, parallelism: Parallelism, stage: str) -> Parallelism:
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise FailedPreconditionError(f"{stage} runs on the program's Ray cluster. Call ray.init() before iterating.")
    cores = max(1, min(int(ray.cluster_resources().get("CPU", 1)), _MAX_AUTOMATIC_TASKS))
    return Parallelism(cores if parallelism.calls == AUTOTUNE else parallelism.calls, _RayExecutor(ray, scope, stage))


class _RayExecutor(Executor):
    """Each calling thread waits for its own task, so the number of threads bounds the work in flight."""

    def __init__(self, ray: Any, scope: Scope, stage: str) -> None:
        self._ray, self._stage = ray, stage
        self._running: set[Any] = set()
        scope.listen(self._cancel)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        reference = _remote_call(self._ray).remote(function, arguments, keywords)
        self._running.add(reference)
        try:
            future.set_result(self._ray.get(reference))
        except self._ray.exceptions.RayError as error:
            raise WorkerError(
                f"Ray could not run a task of {self._stage}: {type(error).__name__}. Every node needs Feedline and the "
                "function's modules installed, and enough memory. The last checkpoint still resumes."
            ) from error
        finally:
            self._running.discard(reference)
        return future

    def _cancel(self) -> None:
        for reference in list(self._running) if self._ray.is_initialized() else ():
            with suppress(Exception):
                self._ray.cancel(reference)


@cache
def _remote_call(ray: Any) -> Any:
    # By default, short tasks queue up for the worker that ran the last one while other nodes stay idle.
    return ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD", name="feedline")(_call)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    os.environ["FEEDLINE_WORKER"] = "1"
    return function(*arguments, **keywords)
