"""Forked workers, which inherit their job and all that it refers to, as PyTorch's do.

A child has only the thread that forked it, so a lock that another held stays locked. Forks are therefore made by the
thread that takes the results, which is then not in the middle of anything, and a child that cannot get past the locks
that every worker needs is replaced.
"""

from __future__ import annotations

import fcntl
import gc
import os
import signal
import stat
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing import get_context, popen_fork
from multiprocessing.connection import wait
from queue import SimpleQueue

from numpy.random.mtrand import get_bit_generator

from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.transforms import Job, Result
from feedline.iterators.workers.fork_safety import ForkPolicy
from feedline.iterators.workers.messages import pack
from feedline.iterators.workers.processes import JobToSend, Worker, fresh_worker
from feedline.iterators.workers.threads import Task
from feedline.iterators.workers.worker_main import serve_inherited

# A child that has not answered in this time is taken to be stuck. Each one after it gets twice as long.
_ANSWER_SECONDS = 2.0
# Time to send what the job has put in `multiprocessing` queues.
_EXIT_SECONDS = 2.0


class Forker:
    """Launches the workers of `fork_ahead`, and then more through `run_errands`: fresh ones if the policy says so."""

    def __init__(self, scope: Scope, job: Job, policy: ForkPolicy, packed: JobToSend) -> None:
        self._scope, self._job, self._policy, self._packed = scope, job, policy, packed
        self._errands: SimpleQueue[Task[Worker]] = SimpleQueue()
        self._forked: list[_ForkedWorker] = []
        self._unclaimed: list[Worker] = []

    def fork_ahead(self, number: int) -> None:
        self._unclaimed += [self._fork() for _ in range(number)]

    def __call__(self) -> Worker:
        """For the threads that talk to the workers."""
        for attempt in count():
            worker = self._next_worker()
            if not isinstance(worker, _ForkedWorker) or worker.answers_within(_ANSWER_SECONDS * 2**attempt):
                break
            worker.stop()
        return worker

    def run_errands(self) -> None:
        """For the thread that takes the results, while it waits."""
        while not self._errands.empty():
            errand = self._errands.get()
            errand.run()
            if errand.error is not None and not isinstance(errand.error, Exception):
                raise errand.error

    def reap(self) -> None:
        """Waits a while for the workers that have been retired, and kills any that are left."""
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._forked:
            if worker.retired and worker.process.returncode is None:
                wait([worker.process.sentinel], max(0.0, deadline - time.monotonic()))
            worker.stop()

    def _next_worker(self) -> Worker:
        if self._scope.cancelled:
            raise Cancelled
        with suppress(IndexError):
            return self._unclaimed.pop()
        errand = Task(self._replacement)
        self._errands.put(errand)
        self._scope.listen(errand.finished.set)
        errand.finished.wait()
        if self._scope.cancelled:
            raise Cancelled
        if errand.error is not None:
            raise errand.error
        return errand.value

    def _replacement(self) -> Worker:
        if self._policy.allows():
            return self._fork()
        # Pickled here, while the program is not changing it.
        self._packed()
        return fresh_worker()

    def _fork(self) -> Worker:
        self._forked.append(worker := _ForkedWorker(self._job, self._policy))
        return worker


class _ForkedWorker(Worker):
    forked = True
    retired = False

    def __init__(self, job: Job, policy: ForkPolicy) -> None:
        self._policy = policy
        # What the first pickle imports is then there for every child.
        pack(None)
        super().__init__(partial(_fork, job))

    def answers_within(self, seconds: float) -> bool:
        """One that has died counts as an answer, which the first call reports."""
        with suppress(OSError, ValueError):
            if not wait([self.connection], seconds):
                return False
            self.connection.recv(1)
        return True

    def is_unfit(self, result: Result) -> bool:
        return any(self._policy.gives_up_for(error) for _, error in result.failures)

    def _rest(self) -> None:
        self.retired = True


def _fork(job: Job, connection: int, lifeline: int) -> popen_fork.Popen:
    """Through `multiprocessing`, which renews its queues and proxies in the child.

    `Process.start` would refuse in a daemon process, and either forbid the job's own children or wait for it at exit.
    """
    places, numpy_lock = _places_in_files(), get_bit_generator().lock

    def in_child() -> None:
        numpy_lock.release()
        # A collection would copy the parent's pages, and run the finalizers of its garbage a second time.
        gc.freeze()
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _reopen(places)
        serve_inherited(job, connection, lifeline)

    with numpy_lock:
        return popen_fork.Popen(get_context("fork").Process(target=in_child, daemon=False))


def _wait_for_torchs_generator() -> None:
    """It is locked while a thread draws, and that thread needs the GIL before it can draw again."""
    if (generator := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
        generator.get_state()


os.register_at_fork(before=_wait_for_torchs_generator)


def _places_in_files() -> dict[int, int]:
    """The position of each file that is open only for reading, by descriptor."""
    places = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if _is_read_only_file(descriptor):
                places[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return places


def _is_read_only_file(descriptor: int) -> bool:
    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDONLY and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _reopen(places: dict[int, int]) -> None:
    """Gives this process positions of its own. With shared ones, workers that seek and read get each other's bytes."""
    for descriptor, place in places.items():
        with suppress(OSError):
            if _is_read_only_file(descriptor):
                with open(f"/proc/self/fd/{descriptor}", "rb", 0) as own:
                    own.seek(place)
                    os.dup2(own.fileno(), descriptor, os.get_inheritable(descriptor))
