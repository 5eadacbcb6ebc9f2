"""The program of a worker process: load a job, run its tasks until told to stop, and wait a while for another."""

from __future__ import annotations

import os
import socket
import sys
import threading
from contextlib import suppress

from feedline.iterators.workers.channel import receive, send
from feedline.iterators.workers.shipping import load_job, pack, pack_error, run_task

IDLE_SECONDS = 15.0


def serve(socket_descriptor: int, lifeline: int) -> None:
    # Processes that the user's function starts must not keep these open after this one has died.
    for descriptor in (socket_descriptor, lifeline):
        os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=socket_descriptor)
    os.register_at_fork(after_in_child=connection.close)
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    with suppress(EOFError, OSError):
        while _job_is_coming(connection):
            _serve_job(connection)
    _flush()
    os._exit(0)


def _job_is_coming(connection: socket.socket) -> bool:
    connection.settimeout(IDLE_SECONDS)
    coming = bool(connection.recv(1, socket.MSG_PEEK))
    connection.settimeout(None)
    return coming


def _serve_job(connection: socket.socket) -> None:
    packed = receive(connection)
    try:
        job = load_job(packed)
    except Exception as error:
        send(connection, pack(pack_error(error)))
        return
    send(connection, pack(None))
    while len((task := receive(connection)).pickled):
        reply = run_task(job, task)
        _flush()
        send(connection, reply)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _exit_with_parent(lifeline: int) -> None:
    """Nobody writes to the pipe. It ends when the parent does, however that comes about."""
    os.read(lifeline, 1)
    os._exit(0)
