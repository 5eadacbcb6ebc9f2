"""A user's sampler as a source that the engine can restore: it is put back as it started, and replayed."""

from __future__ import annotations

import json
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

from feedline._loader.global_generators import (
    global_generators,
    globals_kept,
    is_generator,
    restore_state,
    saved_state,
    seed_globals,
)
from feedline._loader.own_state import is_stateful
from feedline.formats.errors import CheckpointError
from feedline.iterators.checkpoints.json_values import decode_value, encode_value
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.transforms import resumable_loop


class SamplerState:
    """What decides a sampler's next pass: its `state_dict`, or its epoch and generators, and those of any within."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self._roots = roots
        # From just before a pass took its first step.
        self.at_start: dict[str, Any] | None = None

    def save(self) -> dict[str, Any]:
        return {name: get() for name, get, _ in self._parts()}

    def load(self, saved: dict[str, Any]) -> None:
        parts = list(self._parts())
        if (names := sorted(name for name, _, _ in parts)) != sorted(saved):
            raise CheckpointError(
                f"The checkpoint holds the state of {sorted(saved)}, and this loader has {names}. "
                "Give it the same kind of sampler and generator."
            )
        for name, _, put in parts:
            put(saved[name])

    def _parts(self) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], None]]]:
        seen: set[int] = set()
        for name, root in self._roots.items():
            yield from _parts_of(name, root, seen)


def distributed_samplers(sampler: Any) -> list[Any]:
    """It and the one within, if they give one rank's share as torch's `DistributedSampler` does."""
    both = (sampler, getattr(sampler, "sampler", None))
    return [one for one in both if hasattr(one, "num_replicas") and hasattr(one, "rank")]


def _parts_of(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], None]]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if is_generator(value):
        yield name, lambda: saved_state(value), lambda saved: restore_state(value, saved)
        return
    if is_stateful(value):
        yield (
            name,
            lambda: encode_value(value.state_dict(), "The sampler's state_dict"),
            lambda saved: value.load_state_dict(decode_value(saved)),
        )
        return
    if hasattr(value, "set_epoch") and isinstance(getattr(value, "epoch", None), Integral):
        yield f"{name}.epoch", lambda: int(value.epoch), value.set_epoch
    for attribute, member in getattr(value, "__dict__", {}).items():
        if attribute.endswith("sampler") or is_generator(member):
            yield from _parts_of(f"{name}.{attribute}", member, seen)


class SamplerPass:
    """One pass over a sampler, in lists of `batch_size` if that is given, for `from_generator`.

    With a `key`, the global generators are seeded for each step. Otherwise the sampler draws from them as they are,
    and the state of those that its first step draws from is saved.
    """

    def __init__(
        self, sampler: Iterable[Any], state: SamplerState, batch_size: int | None, drop_last: bool, key: int | None
    ) -> None:
        self._new_steps = partial(_batches, sampler, batch_size, drop_last)
        self._steps, self._distributed = self._new_steps(), distributed_samplers(sampler)
        self._state, self._key = state, key
        self._count = self._checksum = 0
        self._start: str | CheckpointError = ""

    def __iter__(self) -> SamplerPass:
        return self

    def __next__(self) -> Any:
        if not self._count:
            return self._first_step()
        if self._key is None:
            return self._step()
        with globals_kept():
            return self._step()

    def state_dict(self) -> tuple[int, int, str]:
        if isinstance(self._start, CheckpointError):
            raise self._start
        return (self._count, self._checksum, self._start)

    def load_state_dict(self, state: tuple[int, int, str]) -> None:
        count, checksum, self._start = state
        if self._replay(count) == (count, checksum):
            return
        # Frameworks save the state of rank 0 alone, and give it to every rank.
        if not self._distributed or self._replay_as_rank_zero(count) != (count, checksum):
            raise CheckpointError(
                "The sampler does not give the indices that it gave before the checkpoint. Build it as it was; if it "
                "is random, give the loader a seed, or give the sampler state_dict and load_state_dict."
            )
        self._replay(count)

    def _replay(self, count: int) -> tuple[int, int]:
        assert isinstance(self._start, str)
        own, drawn_from = json.loads(self._start)
        self._state.load(own)
        self._steps, self._count, self._checksum = self._new_steps(), 0, 0
        with globals_kept(), suppress(StopIteration):
            for name, generator in global_generators().items():
                if name in drawn_from:
                    restore_state(generator, drawn_from[name])
            for _ in range(count):
                self._step()
        return self._count, self._checksum

    def _replay_as_rank_zero(self, count: int) -> tuple[int, int]:
        with ExitStack() as ranks:
            for sampler in self._distributed:
                ranks.callback(setattr, sampler, "rank", sampler.rank)
                sampler.rank = 0
            return self._replay(count)

    def _first_step(self) -> Any:
        try:
            own = self._state.at_start = self._state.save()
        except CheckpointError as error:
            own, self._start = {}, error
        before = {} if self._key is not None else _global_states()
        with nullcontext() if self._key is None else globals_kept():
            indices = self._step()
        after = _global_states() if before else {}
        drawn_from = {name: state for name, state in before.items() if state != after[name]}
        self._start = self._start or json.dumps([own, drawn_from])
        return indices

    def _step(self) -> Any:
        if self._key is not None:
            seed_globals(derive_key(self._key, self._count))
        indices = next(self._steps)
        self._count += 1
        self._checksum = checksum_of(indices, self._checksum)
        return indices


def checksum_of(indices: Any, running: int = 0) -> int:
    """Covers integers and strings. Other keys may not print the same in every process."""
    keys = indices if type(indices) is list else [indices]
    try:
        return zlib.crc32(array("q", keys), running)
    except (TypeError, OverflowError):
        return zlib.crc32(ascii([key for key in keys if type(key) is str]).encode(), running)


def _global_states() -> dict[str, str]:
    return {name: saved_state(generator) for name, generator in global_generators().items()}


def _batches(sampler: Iterable[Any], batch_size: int | None, drop_last: bool) -> Iterator[Any]:
    if batch_size is None:
        # A batch sampler may yield one list again and again.
        yield from (step.copy() if type(step) is list else step for step in sampler)
        return
    indices = resumable_loop(iter(sampler))
    while (batch := list(islice(indices, batch_size))) and (len(batch) == batch_size or not drop_last):
        yield batch
