"""Parcels over a socket. Arrays are written from where they lie, and read into the memory that they keep."""

from __future__ import annotations

import socket
import struct

import numpy as np

from feedline.iterators.workers.shipping import Parcel

_SIZE = struct.Struct("<Q")


def send(connection: socket.socket, parcel: Parcel) -> None:
    parts = [parcel.pickled, *parcel.buffers]
    connection.sendall(struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)))
    for part in parts:
        connection.sendall(part)


def receive(connection: socket.socket) -> Parcel:
    (count,) = _SIZE.unpack(_read(connection, _SIZE.size))
    pickled, *buffers = [
        _read(connection, size) for (size,) in _SIZE.iter_unpack(_read(connection, count * _SIZE.size))
    ]
    return Parcel(pickled, buffers)


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while len(rest):
        count = connection.recv_into(rest, len(rest), socket.MSG_WAITALL)
        if not count:
            raise EOFError
        rest = rest[count:]
    return whole
