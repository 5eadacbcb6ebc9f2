"""Where a job runs when it is not on our own threads."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from functools import cached_property

from feedline.formats.columns.blocks import Block
from feedline.formats.errors import WorkerError
from feedline.iterators.plans.nodes import AUTOTUNE
from feedline.iterators.plans.parallelism import Parallelism, usable_cores
from feedline.iterators.runtime.cancellation import Scope
from feedline.iterators.runtime.transforms import Job, Result
from feedline.iterators.workers.channel import Broadcast
from feedline.iterators.workers.dispatch import Backend
from feedline.iterators.workers.messages import Parcel, load_job, pack_job, pack_task, run_task, unpack_result
from feedline.iterators.workers.processes import ProcessBackend


def open_backend(scope: Scope, job: Job, parallelism: Parallelism, stage: str) -> tuple[Backend, int]:
    """The backend, and how many tasks to give it at once."""
    calls, executor = parallelism
    if calls == AUTOTUNE:
        calls = getattr(executor, "_max_workers", None) or usable_cores()
    if executor == "process":
        packed = Broadcast(pack_job(job, stage))
        backend = ProcessBackend(scope, packed, stage)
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
