"""The ways in which a function can give a result whose memory it writes to again.

Each of `WAYS` takes a length and gives `write` and `read`. `write(n)` puts n into the one buffer and returns something
that shows it, and `read` gets n back from that.
"""

import array
import ctypes
import io
import mmap
import threading
import weakref
from collections import Counter, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import feedline as fl

Pair = namedtuple("Pair", "data label")


@dataclass(slots=True)
class Sample:
    data: object


def last(values):
    return int(np.asarray(values).reshape(-1)[-1])


def over(make, show=lambda memory: memory, read=last):
    """`make(length)` gives the buffer, of which nothing else is kept."""

    def way(length):
        memory = make(length)

        def write(n):
            np.asarray(memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.int64))[...] = n
            return show(memory)

        return write, read

    return way


def kept(make, change, read, show=lambda held: held):
    def way(length):
        held = make(length)
        return lambda n: (change(held, int(n)), show(held))[1], read

    return way


def zeros(length):
    return np.zeros(length, np.int64)


def raw(length):
    return bytearray(8 * length)


def as_array(memory):
    return np.frombuffer(memory, np.int64)


def read_only(memory):
    view = memory[:]
    view.flags.writeable = False
    return view


def set_last(held, n):
    held[-1] = n


def weakly(length):
    pool = weakref.WeakValueDictionary()

    def write(n):
        memory = pool.setdefault(0, zeros(length))
        memory[:] = n
        return memory

    return write, last


WAYS = {
    "array": over(zeros),
    "view of a view": over(zeros, lambda memory: memory[::-1][None].T),
    "read-only view": over(zeros, read_only),
    "strided": over(zeros, lambda memory: np.lib.stride_tricks.sliding_window_view(memory, 1)),
    "by address": over(
        zeros, lambda m: np.ctypeslib.as_array(m.ctypes.data_as(ctypes.POINTER(ctypes.c_int64)), m.shape)
    ),
    "masked": over(zeros, np.ma.masked_array),
    "record": over(zeros, lambda memory: memory.view([("n", np.int64)])[-1], lambda record: int(record["n"])),
    "ragged": over(zeros, lambda memory: fl.Ragged(memory, [0, len(memory)]), lambda rows: last(rows.values)),
    "bytearray": over(raw, read=lambda memory: last(as_array(memory))),
    "array over a bytearray": over(raw, as_array),
    "memoryview": over(lambda length: memoryview(raw(length)), lambda memory: memory[:].cast("q")),
    "array over a memoryview": over(lambda length: memoryview(raw(length)), as_array),
    "mmap": over(lambda length: mmap.mmap(-1, 8 * length), read=lambda memory: last(as_array(memory))),
    "array over an mmap": over(lambda length: mmap.mmap(-1, 8 * length), as_array),
    "array.array": over(lambda length: array.array("q", raw(length))),
    "ctypes": over(raw, lambda memory: (ctypes.c_int64 * (len(memory) // 8)).from_buffer(memory)),
    "in a dict": over(zeros, lambda memory: {"a": 1, "b": (memory, "x")}, lambda tree: last(tree["b"][0])),
    "in a namedtuple": over(zeros, lambda memory: Pair(memory, 0), lambda pair: last(pair.data)),
    "late in a list": over(zeros, lambda memory: [*range(50), memory], lambda items: last(items[-1])),
    "in an object array": over(zeros, lambda m: np.fromiter([None, m], object), lambda items: last(items[-1])),
    "attribute": over(zeros, lambda m: SimpleNamespace(inner=Sample(m[:])), lambda outer: last(outer.inner.data)),
    "object": kept(lambda _: Sample(0), lambda held, n: setattr(held, "data", n), lambda held: held.data),
    "list": kept(lambda length: [0] * length, set_last, last),
    "deque": kept(lambda length: deque([0] * length), set_last, last),
    "Counter": kept(lambda _: Counter(), set_last, lambda counts: counts[-1]),
    "set": kept(lambda _: set(), lambda held, n: (held.clear(), held.add(n)), min),
    "BytesIO": kept(
        lambda _: io.BytesIO(), lambda f, n: (f.seek(0), f.write(b"%20d" % n)), lambda f: int(f.getvalue())
    ),
    "weak reference": weakly,
}
# Below and above the size up to which a copy is quicker than a proof.
LENGTHS = (2, 5000)


def reusing(way, length, every=1):
    """`write` and `read`, where all but every `every`-th number get memory of their own."""
    write, read = WAYS[way](length)
    return lambda n: write(n) if n % every == 0 else WAYS[way](length)[0](n), read


_writers = threading.local()


def write_on_this_thread(way, length, every, n):
    """For pipelines that are pickled, or read ahead on threads."""
    key = (way, length, every)
    if key not in vars(_writers).setdefault("made", {}):
        _writers.made[key] = reusing(*key)[0]
    return _writers.made[key](n)
