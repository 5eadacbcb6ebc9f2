"""Worker processes, each on its own socket. Those started here are fresh interpreters, kept warm between streams.

Threads in the parent cannot deadlock them, and they do not import `__main__`, so scripts need no guard. They put
nothing in /dev/shm, which the pools of `multiprocessing` and loky both do.
"""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

from feedline.formats import kernels
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.errors import WorkerError
from feedline.iterators.runtime.cancellation import Cancelled, Scope
from feedline.iterators.runtime.interrupts import Registry
from feedline.iterators.runtime.transforms import Result, joined
from feedline.iterators.workers.channel import Broadcast, Mailbox, PackedJob, connected_pair, receive, send
from feedline.iterators.workers.messages import Parcel, pack, pack_task, unpack_error, unpack_result
from feedline.iterators.workers.worker_main import IDLE_SECONDS

_PROGRAM = (
    "import sys; connection, lifeline = map(int, sys.argv[1:3]); sys.path[:] = sys.argv[3:]; del sys.argv[1:]; "
    "from feedline.iterators.workers.worker_main import serve; serve(connection, lifeline)"
)
# Each worker would otherwise start a thread for every core.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SIGNALS = {member.value: member.name for member in signal.Signals}
_END_OF_JOB = Parcel(b"", [])
_CHANGE_OF_JOB = Parcel(b"", [b"."])
# A job is not pickled unless a fresh worker needs it.
JobToSend = Callable[[], Broadcast]


class _Died(Exception):
    pass


class _Unfit(Exception):
    """The task failed because of how its worker was started."""


def _surroundings() -> Any:
    """What a new process would inherit now. A warm one serves only if it started with the same."""
    environment = _ONE_THREAD | dict(os.environ) | {"FEEDLINE_WORKER": "1"}
    # pytest rewrites this for every test, which would make each test of a user's suite start its own workers.
    environment.pop("PYTEST_CURRENT_TEST", None)
    if not kernels.NATIVE:
        # This process has warned already.
        environment["FEEDLINE_KERNELS"] = "python"
    return (os.getcwd(), list(map(str, sys.path)), environment)


def _module_specs() -> dict[str, object]:
    """A module that is reloaded gets a new spec. A plain look-up would set off the import of a lazy one."""
    # cffi's libraries, such as cryptography's, pass `isinstance` and are not modules.
    modules = [(name, module) for name, module in sys.modules.copy().items() if issubclass(type(module), ModuleType)]
    return {name: ModuleType.__getattribute__(module, "__dict__").get("__spec__") for name, module in modules}


class Worker:
    """`start` is given the descriptors of the worker's ends of its socket and its lifeline, and returns a `Popen`."""

    forked = False
    job: JobToSend | None = None

    def __init__(self, start: Callable[[int, int], Any]) -> None:
        self._mailbox = Mailbox()
        with _starting:
            self.connection, theirs = connected_pair()
            their_lifeline, lifeline = os.pipe()
            self._lifeline = os.fdopen(lifeline, "wb", 0)
            _all_workers.add(self)
            try:
                with theirs, os.fdopen(their_lifeline, "rb", 0):
                    self.process = start(theirs.fileno(), their_lifeline)
            except BaseException:
                self.disconnect()
                raise

    def is_unfit(self, result: Result) -> bool:
        """Whether another kind of worker should run the task again."""
        return False

    def retire(self) -> None:
        """Ends its job."""
        try:
            send(self.connection, _END_OF_JOB)
        except OSError:
            self.stop()
        else:
            self.job, self._mailbox = None, Mailbox()
            self._rest()

    def call(self, parcel: Parcel, job: JobToSend | None = None) -> Parcel:
        packed = None if job is None or self.forked else job()
        try:
            if job is not None:
                if self.job is not None:
                    send(self.connection, _CHANGE_OF_JOB)
                self.job = job
            if packed is not None:
                packed.send(self.connection)
            send(self.connection, parcel)
            return receive(self.connection, self._mailbox)
        except (EOFError, OSError, ValueError):
            self.stop()
            code = self.process.returncode or 0
            raise _Died(f"exit code {code}" if code >= 0 else f"signal {_SIGNALS.get(-code, -code)}") from None

    def kill(self) -> None:
        """Ends the worker, and any processes that its function has started."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            # Just after a fork it has no group of its own.
            self.process.kill()

    def stop(self) -> None:
        self.kill()
        self.process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self.connection.close()
        self._lifeline.close()
        self._mailbox = Mailbox()

    def _rest(self) -> None:
        raise NotImplementedError


class _FreshWorker(Worker):
    def __init__(self) -> None:
        self.surroundings, self.specs, self.idle_since = _surroundings(), _module_specs(), 0.0
        super().__init__(self._start)

    def _start(self, *descriptors: int) -> subprocess.Popen[bytes]:
        _, path, environment = self.surroundings
        # In a session of its own, it does not see the terminal's Ctrl-C, which is the parent's to handle.
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *map(str, descriptors), *path],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=environment,
            start_new_session=True,
        )

    def _rest(self) -> None:
        self.idle_since = time.monotonic()
        _warm.append(self)


_all_workers: Registry[Worker] = Registry()
_warm: list[_FreshWorker] = []
# One at a time, or a forked worker would hold another's ends open, and hide its death.
_starting = threading.RLock()


def fresh_worker() -> Worker:
    return _take_warm() or _FreshWorker()


def _take_warm() -> _FreshWorker | None:
    surroundings, specs = _surroundings(), _module_specs()
    while True:
        try:
            worker = _warm.pop()
        except IndexError:
            return None
        fresh = time.monotonic() - worker.idle_since < IDLE_SECONDS - 1
        same_code = all(specs.get(name, spec) is spec for name, spec in worker.specs.items())
        if fresh and same_code and worker.surroundings == surroundings and worker.process.poll() is None:
            worker.specs |= specs
            return worker
        worker.stop()


@atexit.register
def stop_warm_workers() -> None:
    while _warm:
        _warm.pop().stop()


def _disown_after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    for worker in _all_workers:
        worker.disconnect()
        # It may have been starting.
        if hasattr(worker, "process"):
            worker.process.returncode = 0
    _warm.clear()


os.register_at_fork(after_in_child=_disown_after_fork)


class _Processes:
    """Workers, which are started when a thread finds none free, and let go when `scope` is cancelled."""

    def __init__(self, scope: Scope, launch: Callable[[], Worker] = fresh_worker) -> None:
        self._scope, self._launch = scope, launch
        self._lock = threading.RLock()
        self._free: list[Worker] = []
        self._busy: set[Worker] = set()
        scope.listen(self._release)

    @contextmanager
    def claim(self, job: JobToSend) -> Iterator[Worker]:
        """A worker, with `job` if any has. It is stopped if anything goes wrong: its socket may be in any state."""
        with self._lock:
            if self._scope.cancelled:
                raise Cancelled
            self._free.sort(key=lambda free: free.job is job)
            worker = self._free.pop() if self._free else None
        # Without the lock, since it may wait for the thread that cancels.
        worker = worker or self._launch()
        with self._lock:
            self._busy.add(worker)
        try:
            if self._scope.cancelled:
                raise Cancelled
            yield worker
        except BaseException:
            with self._lock:
                self._busy.discard(worker)
            worker.stop()
            raise
        with self._lock:
            self._busy.discard(worker)
            if self._scope.cancelled:
                worker.stop()
            else:
                self._free.append(worker)

    def _release(self) -> None:
        with self._lock:
            for worker in self._busy:
                worker.kill()
            while self._free:
                self._free.pop().retire()


class SharedProcesses(_Processes):
    """For one stage in several lanes. Their jobs are mostly the same; where not, each worker keeps them all loaded."""

    def __init__(self, scope: Scope, stage: str, lanes: int) -> None:
        super().__init__(scope)
        self._stage, self._lanes = stage, lanes
        self._backends: WeakValueDictionary[bytes, ProcessBackend] = WeakValueDictionary()

    def backend_for(self, job: PackedJob) -> ProcessBackend:
        token = job.digest()
        with self._lock:
            if (backend := self._backends.get(token)) is None:
                packed = Broadcast(job)
                backend = ProcessBackend(self._scope, lambda: packed, self._stage, shared=(self, token, self._lanes))
                self._backends[token] = backend
            return backend


class ProcessBackend:
    """Runs a job in worker processes, and sends it to each of them once.

    `number` is what the job's `in_worker` is told. Without `retries`, as for a job that keeps state, a death is final.
    `shared` has workers that run other jobs too, a token for this one, and how many each of them may keep.
    """

    def __init__(
        self,
        scope: Scope,
        job: JobToSend,
        stage: str,
        number: int = 0,
        *,
        retries: bool = True,
        launch: Callable[[], Worker] = fresh_worker,
        shared: tuple[_Processes, bytes, int] | None = None,
    ) -> None:
        self._job, self._stage, self._retries = job, stage, retries
        self._processes, token, kept = shared or (_Processes(scope, launch), b"", 1)
        self._greeting = (number, token, kept)
        # Whether a worker is being started, or is loading the job.
        self.loading = False

    def start(self) -> None:
        """Has a worker load the job now. If that fails, `run` will try again and report it."""
        with suppress(_Died, WorkerError), self._worker():
            pass

    def run(self, block: Block, labels: Sequence[int]) -> Result:
        try:
            return self._attempt(block, labels)
        except (_Died, WorkerError) as error:
            if self._retries:
                return self._row_by_row(block, labels)
            return Result(ListBlock([]), [(0, self._explained(error))])

    def _row_by_row(self, block: Block, labels: Sequence[int]) -> Result:
        """After a worker died: gives each element two more tries, and names the one that kills them."""
        parts = []
        for row in range(len(block)):
            parts.append((row, result := self._retried(block.slice(row, row + 1), labels[row : row + 1])))
            if result.failures and isinstance(result.failures[-1][1], WorkerError):
                break
        return joined(parts)

    def _retried(self, block: Block, labels: Sequence[int]) -> Result:
        try:
            with suppress(_Died):
                return self._attempt(block, labels)
            return self._attempt(block, labels)
        except (_Died, WorkerError) as error:
            return Result(ListBlock([]), [(0, self._explained(error))])

    def _explained(self, error: Exception) -> Exception:
        if not isinstance(error, _Died):
            return error
        return WorkerError(
            f"A worker process of {self._stage} died{' repeatedly, last' if self._retries else ''} with {error}. "
            "SIGKILL usually means that memory ran out: use fewer workers. To debug a crash, run without workers."
        )

    def _attempt(self, block: Block, labels: Sequence[int]) -> Result:
        while True:
            with suppress(_Unfit), self._worker() as worker:
                reply = worker.call(pack_task(block, labels, self._stage, to_fork=worker.forked))
                result = unpack_result(reply, self._stage)
                if worker.is_unfit(result):
                    raise _Unfit
                return result

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        """A worker that has the job."""
        self.loading = True
        with self._processes.claim(self._job) as worker:
            if worker.job is not self._job and (refusal := worker.call(pack(self._greeting), self._job).unpack()):
                error = unpack_error(refusal)
                raise WorkerError(
                    f"A worker process could not load the function of {self._stage}: {error!r}. "
                    "What it refers to must be importable from sys.path."
                ) from error
            self.loading = False
            yield worker
