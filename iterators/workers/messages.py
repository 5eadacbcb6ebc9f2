"""Jobs, blocks, results and exceptions in the form in which they cross to another process."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import random
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.columns.unbatching import as_columns
from feedline.formats.errors import InvalidArgumentError, WorkerError
from feedline.iterators.runtime.transforms import Job, Result
from feedline.iterators.workers.pickler import dumps_for_worker, loads_from_parent

_OUT_OF_BAND_BYTES = 1 << 15
PICKLING_ADVICE = 'Open files, locks and connections inside the function and not around it, or use executor="thread".'


class Parcel(NamedTuple):
    """A pickle, and the large arrays that it refers to, which are sent from where they lie."""

    pickled: Any
    buffers: list[Any]

    def in_band(self) -> Parcel:
        """For transports that pickle what they are given. Arrays built on a bytearray are writable."""
        return Parcel(self.pickled, [bytearray(buffer) for buffer in self.buffers])

    def unpack(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


def pack(value: Any, *, to_parent: bool = False, to_fork: bool = False) -> Parcel:
    buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _OUT_OF_BAND_BYTES:
            buffers.append(raw)
        return raw.nbytes < _OUT_OF_BAND_BYTES

    return Parcel(dumps_for_worker(value, keep_in_band, to_parent=to_parent, to_fork=to_fork), buffers)


def pack_job(job: Job, stage: str, advice: str = PICKLING_ADVICE) -> Parcel:
    try:
        return pack(job)
    except Exception as error:
        raise InvalidArgumentError(
            f"The function of {stage} cannot be pickled for worker processes ({error}). {advice}"
        ) from error


def load_job(parcel: Parcel) -> Job:
    job: Job = loads_from_parent(*parcel)
    # A fork, or a module that seeds at import, would make every worker repeat the others' draws.
    if multiprocessing.parent_process() is not None or os.environ.get("FEEDLINE_WORKER"):
        reseed_globals()
    return job


def reseed_globals() -> None:
    random.seed()
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def pack_task(block: Block, labels: Sequence[int], stage: str, *, to_fork: bool = False) -> Parcel:
    try:
        return pack((as_columns(block), labels), to_fork=to_fork)
    except Exception as error:
        raise WorkerError(
            f'An input of {stage} cannot be pickled for worker processes ({error}). Use executor="thread".'
        ) from error


def run_task(job: Job, task: Parcel) -> Parcel:
    try:
        inputs, labels = loads_from_parent(*task)
    except Exception as error:
        # Which row it was is not known, so the parent is left to try them one by one.
        return pack(repr(error))
    block, failures, steps = job.run(inputs, labels)
    packed_failures = [(row, pack_error(error)) for row, error in failures]
    try:
        return pack((as_columns(block), packed_failures, steps), to_parent=True)
    except Exception:
        return pack((*_up_to_unpicklable(block, packed_failures), steps), to_parent=True)


def pack_failure(error: Exception) -> Parcel:
    """The reply to a task that fails at its first row."""
    return pack((ListBlock([]), [(0, pack_error(error))], ()))


def _up_to_unpicklable(block: Block, failures: list[tuple[int, Any]]) -> tuple[Block, list[tuple[int, Any]]]:
    elements = block.elements()
    for good, element in enumerate(elements):
        try:
            dumps_for_worker(element, to_parent=True)
        except Exception as error:
            row = good
            for failed, _ in failures:
                row += failed <= row
            refusal = WorkerError(
                f"The result cannot be pickled to leave its worker process ({error}). Return plain data."
            )
            return ListBlock(elements[:good]), [
                *[item for item in failures if item[0] < row],
                (row, pack_error(refusal)),
            ]
    return ListBlock(elements), failures


def unpack_result(parcel: Parcel, stage: str) -> Result:
    try:
        reply = parcel.unpack()
    except Exception as error:
        raise WorkerError(f"A result of {stage} could not be unpickled ({error!r}). Return plain data.") from error
    if isinstance(reply, str):
        raise WorkerError(f'An input of {stage} could not be unpickled in its worker ({reply}). Use executor="thread".')
    block, failures, steps = reply
    return Result(block, [(row, unpack_error(packed)) for row, packed in failures], steps)


class WorkerTraceback(Exception):
    """The cause of an exception from another process: its traceback there, as text."""


class PackedError(NamedTuple):
    whole: bytes | None
    lineage: list[bytes]
    arguments: bytes
    attributes: dict[str, bytes]
    message: str
    traceback: str


def pack_error(error: BaseException) -> PackedError:
    """The exception whole, and in parts: many classes cannot be rebuilt from their `args`, or hold a lock."""
    try:
        message = str(error)
    except Exception:
        message = f"{type(error).__name__}, whose str() fails"
    return PackedError(
        _pickled(error),
        [packed for kind in type(error).__mro__ if (packed := _pickled(kind))],
        _pickled(error.args) or dumps_for_worker((message,)),
        {name: packed for name, value in vars(error).items() if (packed := _pickled(value))},
        message,
        "".join(traceback.format_exception(error)),
    )


def unpack_error(packed: PackedError) -> Exception:
    error = _unpickled(packed.whole)
    if not isinstance(error, Exception) or not _reads_as(error, packed.message):
        error = _rebuilt(packed)
    error.__cause__ = WorkerTraceback(f"\n{packed.traceback}")
    return error


def _rebuilt(packed: PackedError) -> Exception:
    for kind in map(_unpickled, packed.lineage):
        if isinstance(kind, type) and issubclass(kind, Exception):
            builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            try:
                error: Exception = builtin.__new__(kind)  # type: ignore[call-overload]
            except TypeError:
                continue
            error.args = _unpickled(packed.arguments) or (packed.message,)
            vars(error).update({name: _unpickled(value) for name, value in packed.attributes.items()})
            if not _reads_as(error, packed.message):
                error.add_note(packed.message)
            return error
    return WorkerError(packed.message)


def _reads_as(error: BaseException, message: str) -> bool:
    try:
        return str(error) == message
    except Exception:
        return False


def _pickled(value: Any) -> bytes | None:
    try:
        return dumps_for_worker(value, to_parent=True)
    except Exception:
        return None


def _unpickled(data: bytes | None) -> Any:
    try:
        return data and pickle.loads(data)
    except Exception:
        return None
