"""Parcels over a socket. Arrays are written from where they lie, and read into the memory that they keep."""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import tempfile
from contextlib import suppress
from typing import IO
from weakref import finalize

import numpy as np

from feedline.iterators.workers.messages import Parcel

# The pickle's size, and how many buffers follow it.
_HEADER = struct.Struct("<QQ")
_SOCKET_BYTES = 4 << 20
_WORTH_SHARING = 1 << 20
_ALIGNMENT = 64


def connected_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
        with suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return pair


def send(connection: socket.socket, parcel: Parcel) -> None:
    pickled, buffers = parcel
    sizes = struct.pack(f"<{len(buffers)}Q", *map(len, buffers))
    connection.sendall(b"".join([_HEADER.pack(len(pickled), len(buffers)), sizes, pickled]))
    for buffer in buffers:
        connection.sendall(buffer)


def receive(connection: socket.socket) -> Parcel:
    size, count = _HEADER.unpack(_read(connection, _HEADER.size))
    body = _read(connection, 8 * count + size)
    return Parcel(body[8 * count :], [_read(connection, size) for size in struct.unpack_from(f"<{count}Q", body)])


class Broadcast:
    """A parcel for several workers. Its large arrays are put once in a file with no name, which each worker maps.

    The maps are copy-on-write, so memory does not grow with the number of workers, and each may change its own.
    """

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel
        self._file: IO[bytes] | None = None
        self._extents: list[tuple[int, int]] = []
        if sum(map(len, parcel.buffers)) >= _WORTH_SHARING:
            # With no room for the file, each worker is sent a copy.
            with suppress(OSError):
                self._share()

    def send(self, connection: socket.socket) -> None:
        socket.send_fds(connection, [b"."], [] if self._file is None else [self._file.fileno()])
        send(connection, self._parcel)
        if self._file is not None:
            send(connection, Parcel(pickle.dumps(self._extents), []))

    def close(self) -> None:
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
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    parcel = receive(connection)
    if not descriptors:
        return parcel
    with open(descriptors[0], "rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return Parcel(parcel.pickled, [memory[start : start + size] for start, size in receive(connection).unpack()])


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
