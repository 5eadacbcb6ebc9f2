"""Where a job runs when it is not on our own threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from feedline.formats.arguments import require
from feedline.formats.columns.blocks import Block
from feedline.formats.errors import FailedPreconditionError, WorkerError
from feedline.iterators.plans.nodes import AUTOTUNE
from feedline.iterators.plans.parallelism import Parallelism, usable_cores
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.commons import Commons
from feedline.iterators.runtime.transforms import Job, Result
from feedline.iterators.workers.channel import Broadcast, PackedJob
from feedline.iterators.workers.dispatch import Backend
from feedline.iterators.workers.messages import Parcel, load_job, pack_job, pack_task, run_task, unpack_result
from feedline.iterators.workers.processes import ProcessBackend, SharedProcesses

# Tasks hold no stream state, so Ray may run one again wherever a worker or a node is lost.
_RAY_RETRIES = 3
_MAX_AUTOMATIC_RAY_TASKS = 256


def open_backend(
    scope: Scope, job: Job, parallelism: Parallelism, stage: str, commons: Commons | None
) -> tuple[Backend, int]:
    """The backend, and how many tasks to give it at once. Lanes with one `scope` share its processes."""
    calls, executor = parallelism
    if executor == "ray":
        executor = _RayExecutor(scope, stage)
    if calls == AUTOTUNE:
        calls = getattr(executor, "_max_workers", None) or usable_cores()
    if executor == "process" and commons is not None:
        processes = commons.get(scope, lambda: SharedProcesses(scope, stage, commons.lanes))
        return processes.backend_for(PackedJob(job, stage)), calls
    if executor == "process":
        packed = Broadcast(PackedJob(job, stage))
        backend = ProcessBackend(scope, lambda: packed, stage)
        scope.listen(packed.close)
        return backend, calls
    return ExecutorBackend(executor, job, stage), calls


class ExecutorBackend:
    """A user's `Executor`, which stays theirs to shut down."""

    def __init__(self, executor: Executor, job: Job, stage: str) -> None:
        self._executor, self._job, self._stage = executor, job, stage
        self._token = os.urandom(16)

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        try:
            if isinstance(self._executor, ThreadPoolExecutor):
                return self._executor.submit(self._job.run, block, labels).result()
            task = pack_task(block, labels, self._stage).in_band()
            # The function goes only to a worker that says it lacks it.
            reply = self._executor.submit(_run_known, self._token, None, task).result()
            reply = reply or self._executor.submit(_run_known, self._token, self._packed_job, task).result()
        except BrokenExecutor as error:
            raise WorkerError(
                f"A worker of the executor of {self._stage} died. Restore the last checkpoint with a new executor."
            ) from error
        assert reply is not None
        return unpack_result(reply, self._stage)

    @cached_property
    def _packed_job(self) -> Parcel:
        return pack_job(self._job, self._stage).in_band()


_JOBS_KEPT = 8
_known_jobs: dict[bytes, Job] = {}


def _run_known(token: bytes, packed_job: Parcel | None, task: Parcel) -> Parcel | None:
    job = _known_jobs.get(token)
    if job is None:
        if packed_job is None:
            return None
        for stale in list(_known_jobs)[:-_JOBS_KEPT]:
            _known_jobs.pop(stale, None)
        job = _known_jobs[token] = load_job(packed_job)
    return run_task(job, task).in_band()


class _RayExecutor(Executor):
    """The program's Ray cluster. Scheduling, transport and retries are Ray's.

    Each calling thread waits for its own task, so the number of threads bounds the work in flight.
    """

    def __init__(self, scope: Scope, stage: str) -> None:
        self._ray, self._stage = require("ray", "ray"), stage
        if not self._ray.is_initialized():
            raise FailedPreconditionError(
                f"{stage} runs on the program's Ray cluster. Call ray.init() before iterating."
            )
        self._max_workers = max(1, min(int(self._ray.cluster_resources().get("CPU", 1)), _MAX_AUTOMATIC_RAY_TASKS))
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
    return ray.remote(num_cpus=1, max_retries=_RAY_RETRIES, scheduling_strategy="SPREAD", name="feedline")(_call)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    os.environ["FEEDLINE_WORKER"] = "1"
    return function(*arguments, **keywords)
