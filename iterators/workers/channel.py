"""Parcels over a socket. Arrays are written from where they lie, and read into the memory that they keep."""

from __future__ import annotations

import hashlib
import mmap
import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import IO, Any
from weakref import finalize

import numpy as np

from feedline.iterators.runtime.transforms import Job
from feedline.iterators.workers import sharing
from feedline.iterators.workers.messages import PICKLING_ADVICE, Parcel, pack_job

# The pickle's size, how many buffers it has, and whether they are in the mailbox or follow it.
_HEADER = struct.Struct("<QQ?")
_SOCKET_BYTES = 4 << 20
_WORTH_SHARING = 1 << 20
_ALIGNMENT = 64
# The kernel takes 253 descriptors in one message.
_DESCRIPTORS_AT_ONCE = 200


def connected_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return pair


class Mailbox:
    """Memory that a worker writes each large reply into, and that its parent copies it out of. Each end has one.

    A socket costs both about twice as much. The worker writes again only when it has been sent another task.
    """

    def __init__(self) -> None:
        self._memory: Any = b""
        # Of memory that the other end does not have yet.
        self._new: list[int] = []

    def put(self, buffers: Sequence[Any]) -> bool:
        """False if they are small, or the system gives no memory for them."""
        ends = list(accumulate(map(len, buffers), initial=0))
        if ends[-1] < _WORTH_SHARING or not (ends[-1] <= len(self._memory) or self._grow(2 * ends[-1])):
            return False
        for buffer, (start, stop) in zip(buffers, pairwise(ends), strict=True):
            self._memory[start:stop] = buffer
        return True

    def announce(self, connection: socket.socket) -> None:
        _send_descriptors(connection, self._new)
        while self._new:
            os.close(self._new.pop())

    def take(self, connection: socket.socket, sizes: Sequence[int]) -> list[memoryview]:
        for descriptor in _receive_descriptors(connection):
            with open(descriptor, "rb"):
                self._memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        # NumPy copies without the GIL.
        memory = np.frombuffer(self._memory, np.uint8)
        return [memory[start:stop].copy().data for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _grow(self, size: int) -> bool:
        """Pages that are never written cost nothing."""
        with suppress(AttributeError, OSError), open(os.memfd_create("feedline-results"), "r+b") as file:
            file.truncate(size)
            self._memory, self._new = mmap.mmap(file.fileno(), size), [os.dup(file.fileno())]
        return len(self._memory) == size


def send(connection: socket.socket, parcel: Parcel, mailbox: Mailbox | None = None) -> None:
    pickled, buffers = parcel
    mailbox = mailbox if mailbox is not None and mailbox.put(buffers) else None
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    connection.sendall(b"".join([_HEADER.pack(len(pickled), len(buffers), mailbox is not None), sizes, pickled]))
    if mailbox is not None:
        mailbox.announce(connection)
    else:
        for buffer in buffers:
            connection.sendall(buffer)


def receive(connection: socket.socket, mailbox: Mailbox | None = None) -> Parcel:
    size, count, in_mailbox = _HEADER.unpack(_read(connection, _HEADER.size))
    body = _read(connection, 8 * count + size)
    pickled, sizes = body[8 * count :], struct.unpack_from(f"<{count}Q", body)
    if in_mailbox and mailbox is not None:
        return Parcel(pickled, mailbox.take(connection, sizes))
    return Parcel(pickled, [_read(connection, size) for size in sizes])


class PackedJob:
    """A job's pickle, and the descriptors of the shared memory and pipes that it refers to."""

    def __init__(self, job: Job, stage: str, advice: str = PICKLING_ADVICE) -> None:
        self.handover = sharing.Handover()
        with self.handover.collecting():
            self.parcel = pack_job(job, stage, advice)

    def digest(self) -> bytes:
        hashed = hashlib.sha256(self.parcel.pickled)
        for buffer in self.parcel.buffers:
            hashed.update(buffer)
        hashed.update(repr([(file.st_dev, file.st_ino) for file in map(os.fstat, self.handover.descriptors)]).encode())
        return hashed.digest()


class Broadcast:
    """A job for several workers. Its large arrays are put once in a file with no name, which each worker maps.

    The maps are copy-on-write, so memory does not grow with the number of workers, and each may change its own.
    """

    def __init__(self, job: PackedJob) -> None:
        self._parcel, self._handover = job.parcel, job.handover
        self._file: IO[bytes] | None = None
        self._extents: list[tuple[int, int]] = []
        if sum(map(len, job.parcel.buffers)) >= _WORTH_SHARING:
            # With no room for the file, each worker is sent a copy.
            with suppress(OSError):
                self._share()

    def send(self, connection: socket.socket) -> None:
        _send_descriptors(connection, self._handover.descriptors + ([self._file.fileno()] if self._file else []))
        send(connection, self._parcel)
        send(connection, Parcel(pickle.dumps(self._extents if self._file else None), []))

    def close(self) -> None:
        self._handover.close()
        if self._file is not None:
            self._file.close()

    def _share(self) -> None:
        file = _nameless_file()
        finalize(self, file.close)
        for buffer in self._parcel.buffers:
            self._extents.append((file.seek(file.tell() + -file.tell() % _ALIGNMENT), len(buffer)))
            file.write(buffer)
        file.flush()
        self._file, self._parcel = file, Parcel(self._parcel.pickled, [])


def receive_broadcast(connection: socket.socket) -> Parcel:
    descriptors = _receive_descriptors(connection)
    sharing.accept(descriptors)
    parcel, extents = receive(connection), receive(connection).unpack()
    if extents is None:
        return parcel
    with open(sharing.Descriptor(len(descriptors) - 1).detach(), "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return Parcel(parcel.pickled, [memory[start : start + size] for start, size in extents])


def _send_descriptors(connection: socket.socket, descriptors: list[int]) -> None:
    for start in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
        socket.send_fds(connection, [b"+"], descriptors[start : start + _DESCRIPTORS_AT_ONCE])
    connection.sendall(b".")


def _receive_descriptors(connection: socket.socket) -> list[int]:
    descriptors = []
    while more := socket.recv_fds(connection, 1, _DESCRIPTORS_AT_ONCE)[1]:
        descriptors += more
    return descriptors


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("feedline-job"), "w+b")
    return tempfile.TemporaryFile()


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while len(rest):
        count = connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole
