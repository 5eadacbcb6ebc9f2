"""The program of a worker process: load a job, run its tasks until told to stop, and wait a while for another.

A forked worker has its one job from the start.
"""

from __future__ import annotations

import fcntl
import gc
import os
import signal
import socket
import sys
import threading
import traceback
from contextlib import ExitStack, suppress

from feedline.iterators.runtime.pacing import keep_freed_memory
from feedline.iterators.runtime.transforms import Job
from feedline.iterators.workers import pickler
from feedline.iterators.workers.channel import Mailbox, receive, receive_broadcast, send
from feedline.iterators.workers.messages import (
    Parcel,
    load_job,
    pack,
    pack_error,
    pack_failure,
    reseed_globals,
    run_task,
)

IDLE_SECONDS = 15.0
# A worker that has been idle for this long frees what its last job left in reference cycles.
_TIDY_SECONDS = 1.0


def serve(socket_descriptor: int, lifeline: int) -> None:
    connection = _connect(socket_descriptor, lifeline)
    keep_freed_memory()
    code = 0
    try:
        loaded: dict[bytes, Job] = {}
        while _job_is_coming(connection):
            if not _serve_job(connection, loaded):
                loaded.clear()
    except (EOFError, OSError):
        pass
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 1
    except BaseException:
        traceback.print_exc()
        code = 1
    _flush()
    os._exit(code)


def serve_inherited(job: Job, socket_descriptor: int, lifeline: int) -> None:
    connection = _connect(socket_descriptor, lifeline)
    pickler.in_forked_worker = True
    # These take the locks that every worker needs, so the parent learns at once if the fork left one held.
    reseed_globals()
    _flush()
    with suppress(EOFError, OSError):
        connection.sendall(b".")
        _run_tasks(connection, job, receive(connection).unpack()[0])


def _connect(socket_descriptor: int, lifeline: int) -> socket.socket:
    # Processes that the user's function starts must not keep these open after this one has died.
    for descriptor in (socket_descriptor, lifeline):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=socket_descriptor)
    connection.settimeout(None)
    os.register_at_fork(after_in_child=connection.close)
    _follow_parent(lifeline)
    return connection


def _job_is_coming(connection: socket.socket) -> bool:
    try:
        connection.settimeout(_TIDY_SECONDS)
        with suppress(TimeoutError):
            return bool(connection.recv(1, socket.MSG_PEEK))
        gc.collect()
        connection.settimeout(IDLE_SECONDS)
        return bool(connection.recv(1, socket.MSG_PEEK))
    finally:
        connection.settimeout(None)


def _serve_job(connection: socket.socket, loaded: dict[bytes, Job]) -> bool:
    """Returns whether the job may come back, as when lanes with jobs of their own share this worker."""
    packed, (number, token, kept) = receive_broadcast(connection), receive(connection).unpack()
    try:
        job = loaded[token] = loaded.pop(token) if token in loaded else load_job(packed)
    except Exception as error:
        send(connection, pack(pack_error(error)))
        return False
    for stale in list(loaded)[:-kept]:
        del loaded[stale]
    del packed
    return _run_tasks(connection, job, number)


def _run_tasks(connection: socket.socket, job: Job, number: int) -> bool:
    """A transform may have `in_worker(number)`, a context manager that is open while this worker has the job."""
    send(connection, pack(None))
    mailbox = Mailbox()
    with ExitStack() as stack:
        stack.callback(_put_back, os.getcwd(), dict(os.environ))
        failed_start: Parcel | None = None
        try:
            if hasattr(job.transform, "in_worker"):
                stack.enter_context(job.transform.in_worker(number))
        except Exception as error:
            error.add_note(f"while starting worker {number}")
            failed_start = pack_failure(error)
        while len((task := receive(connection)).pickled):
            reply = failed_start or run_task(job, task)
            _flush()
            send(connection, reply, mailbox)
            del task, reply
    return bool(task.buffers)


def _put_back(folder: str, environment: dict[str, str]) -> None:
    """The next job counts on the surroundings that this process started with."""
    os.chdir(folder)
    if dict(os.environ) != environment:
        os.environ.clear()
        os.environ.update(environment)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _follow_parent(lifeline: int) -> None:
    """Nobody writes to the pipe. It ends when the parent does, however that comes about."""

    def exit_at_its_end() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=exit_at_its_end, daemon=True).start()
    # That thread cannot run while native code holds the GIL, so on Linux the kernel sends a signal as well.
    if hasattr(fcntl, "F_SETSIG"):
        with suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
