"""Making one batch from its indices: the part of a loader that runs in its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import Any

from feedline._loader.global_generators import globals_kept, seed_globals
from feedline._loader.own_state import (
    Note,
    Noted,
    Notes,
    forget_loaded_place,
    has_state,
    is_stateful,
    put_back,
    snapshot,
)
from feedline._loader.samplers import checksum_of
from feedline.formats.columns.batching import dense_batches, make_batches
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.errors import CheckpointError
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.aliasing import loan, secured
from feedline.iterators.runtime.transforms import EachElement, Outcome, not_the_end, resumable_loop
from feedline.iterators.workers.fork_safety import blames_fork
from feedline.iterators.workers.messages import PackedError, pack_error, unpack_error

Collate = Callable[[Any], Any]
# Given a worker's number and its copy of the dataset, and open for as long as the worker serves the loader.
WorkerSetup = Callable[[int, Any], AbstractContextManager[None]]


class Turn(Enum):
    """What a worker gives in place of a batch once its copy of an iterable dataset has ended."""

    PASSED = 0


class LoadAgain(Exception):
    """From a shortcut that has found it cannot vouch for its samples, and will be more careful from now on."""


@dataclass(slots=True)
class BadBatch:
    """Stands in for a batch that could not be made, so that those after it can still come."""

    error: Exception

    def __reduce__(self) -> Any:
        return (_bad_batch, (pack_error(self.error),))


def _bad_batch(packed: PackedError) -> BadBatch:
    return BadBatch(unpack_error(packed))


def collate_numpy(samples: Sequence[Any]) -> Any:
    """What `Dataset.batch` would make of the samples."""
    return make_batches(ListBlock(list(samples)), len(samples), dense_batches)[0]


def unchanged(sample: Any) -> Any:
    return sample


def samples_at(dataset: Any, indices: Iterable[Any]) -> list[Any]:
    return [secured([dataset[index]]) for index in indices]


def collate_securely(collate_fn: Collate, samples: Any) -> Any:
    """For a user's function, which may fill one buffer for every batch."""
    lent = loan([samples])
    return secured([collate_fn(samples)], lent)


def _boxed(sample: Any) -> list[Any]:
    return [sample]


class Fetch:
    """A transform from requests to batches. A request is `(epoch, what)`, so that one job serves every epoch."""

    # Whether an error becomes a `BadBatch`. Otherwise it ends the epoch.
    carries_on = False
    # The epoch and position of the loader's last restore.
    restored_at: tuple[int, int] | None = None

    def __init__(self, dataset: Any, collate: Collate, batched: bool, seed: int | None) -> None:
        self.dataset, self.collate, self.batched, self.seed = dataset, collate, batched, seed
        self.setup: WorkerSetup | None = None
        # Whether a request depends on those before it, and so cannot be tried again by a new worker.
        self.keeps_state = is_stateful(dataset)
        # From a checkpoint, until this copy of the dataset has been given its own.
        self.saved: Notes = ()
        self.opened_at = (-1, 0)
        self._copy, self._in_worker = 0, False

    def go_to(self, epoch: int, position: int, notes: Notes) -> None:
        """The next request is number `position`."""
        self.saved, self.opened_at = notes or self.saved, (epoch, position)

    def restore_dataset(self) -> None:
        if (note := self._take_saved()) and not (note.of_original and has_state(self.dataset, note.dataset)):
            put_back(self.dataset, note.dataset)

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        batches = []
        try:
            for (epoch, what), number in zip(block.elements(), labels, strict=True):
                batches.append(self.one(epoch, number, what))
        except Exception as error:
            return ListBlock(batches), not_the_end(error)
        return ListBlock(batches), None

    def one(self, epoch: int, number: int, what: Any) -> Any:
        try:
            if self.seed is None or self._in_worker:
                batch = self._batch(epoch, number, what)
            else:
                with globals_kept():
                    batch = self._batch(epoch, number, what)
        except Exception as error:
            if not self.carries_on or isinstance(error, CheckpointError) or (self._in_worker and blames_fork(error)):
                raise
            batch = BadBatch(not_the_end(error))
            batch.error.add_note(f"while running DataLoader() on element {number}")
        return Noted(batch, note) if self.keeps_state and (note := self._note()) else batch

    @contextmanager
    def in_worker(self, number: int) -> Iterator[None]:
        self._copy, self._in_worker = number, True
        if self.saved and (note := self.saved[number]) and note.of_original:
            self.restore_dataset()
        with nullcontext() if self.setup is None else self.setup(number, self.dataset):
            yield

    def _batch(self, epoch: int, number: int, what: Any) -> Any:
        raise NotImplementedError

    def _note(self) -> Note | None:
        return Note(snapshot(self.dataset))

    def _take_saved(self) -> Note | None:
        notes, self.saved = self.saved, ()
        return notes[self._copy] if notes else None


class FetchByIndex(Fetch):
    """For a map-style dataset."""

    # Given the dataset and the indices, makes the same batch in a quicker way.
    shortcut: Callable[[Any, Any], Any] | None = None

    def _batch(self, epoch: int, number: int, indices: Any) -> Any:
        dataset = self.dataset
        if self.saved:
            self.restore_dataset()
        if self.seed is not None:
            # With the indices in the key, ranks that share a seed still draw differently.
            seed_globals(derive_key(self.seed, epoch, number, checksum_of(indices)))
        if not self.batched:
            return self.collate(secured([dataset[indices]]))
        if self.shortcut is not None:
            with suppress(LoadAgain):
                return self.shortcut(dataset, indices)
            return self._batch(epoch, number, indices)
        if get_many := getattr(dataset, "__getitems__", None):
            return self.collate(secured([get_many(indices)]))
        return self.collate(samples_at(dataset, indices))


class FetchMapped(Fetch):
    """For a `Dataset`, whose elements are sent here. `dataset` is the functions of its last maps."""

    def __init__(self, functions: Any, collate: Collate, batched: bool, seed: int | None, shards: object) -> None:
        super().__init__(functions, collate, batched, seed)
        self._shards = shards

    def _batch(self, epoch: int, number: int, what: Any) -> Any:
        if self.seed is not None:
            seed_globals(derive_key(self.seed, epoch, number, self._shards))
        samples = what if self.batched else [what]
        for function in self.dataset:
            results, error = EachElement(function)(ListBlock(samples), ())
            if error is not None:
                raise error
            samples = results.elements()
        return self.collate(samples if self.batched else samples[0])


class FetchInTurn(Fetch):
    """For an iterable dataset, of which each of `copies` workers has its own. Turn n is worker n mod `copies`'s."""

    def __init__(
        self, dataset: Any, collate: Collate, seed: int | None, batch_size: int | None, drop_last: bool, copies: int
    ) -> None:
        super().__init__(dataset, collate, batch_size is not None, seed)
        self.keeps_state = True
        self._size, self._drop_last, self._copies = batch_size or 1, drop_last, copies
        self._epoch, self._next_turn = -1, 0
        self._iterator: Iterator[Any] | None = None
        self._ended = False
        self._failures: dict[int, int] = {}

    def go_to(self, epoch: int, position: int, notes: Notes) -> None:
        super().go_to(epoch, position, notes)
        self._epoch = -1

    def _batch(self, epoch: int, number: int, what: Any) -> Any:
        if epoch != self._epoch or number < self._next_turn:
            self._begin_pass(epoch, number)
        samples = self._take_turn(self._size)
        if not samples and number == self._copy and self._is_first_pass_after_restore():
            # Many datasets that are given the state of their end take their next pass for the rest of the saved one.
            self._begin_pass(epoch, number)
            samples = self._take_turn(self._size)
        if not samples or (self._drop_last and len(samples) < self._size):
            return Turn.PASSED
        return self.collate(samples if self.batched else samples[0])

    def _is_first_pass_after_restore(self) -> bool:
        if self.restored_at is None or not is_stateful(self.dataset):
            return False
        epoch, position = self.restored_at
        return self._epoch == epoch + (position > self._copy)

    def _begin_pass(self, epoch: int, number: int) -> None:
        """Makes this copy ready for turn `number`, which after a restore is not its first."""
        note = self._take_saved() or Note()
        if epoch != self.opened_at[0] or self.opened_at[1] <= self._copy:
            note = Note(note.dataset)
        self._epoch, self._next_turn, self._iterator = epoch, self._copy, None
        self._ended, self._failures = note.ended, dict(note.failures)
        if self._next_turn == number or note.ended:
            put_back(self.dataset, note.dataset)
            if self.restored_at is not None:
                forget_loaded_place(self.dataset)
            self._next_turn = number
            return
        try:
            if note.dataset is not None or note.iterator is not None:
                self._load(note)
            while self._next_turn < number:
                self._replay_turn()
        except Exception as error:
            raise CheckpointError(f"The dataset failed while returning to the saved place: {error!r}") from error

    def _load(self, note: Note) -> None:
        """In the order of torchdata's loader."""
        if not note.is_own_iterator:
            put_back(self.dataset, note.dataset)
        self._take_turn(0)
        put_back(self._iterator, note.dataset if note.is_own_iterator else note.iterator)
        position = self.opened_at[1]
        self._next_turn = position + (self._copy - position) % self._copies

    def _replay_turn(self) -> None:
        if (taken := self._failures.get(self._next_turn)) is None:
            self._take_turn(self._size)
        else:
            with suppress(Exception):
                self._take_turn(taken + 1)

    def _take_turn(self, count: int) -> list[Any]:
        turn, self._next_turn = self._next_turn, self._next_turn + self._copies
        samples: list[Any] = []
        if self._ended:
            return samples
        if self.seed is not None:
            seed_globals(derive_key(self.seed, self._epoch, turn))
        try:
            if self._iterator is None:
                self._iterator = iter(self.dataset)
            samples.extend(map(secured, islice(map(_boxed, resumable_loop(self._iterator)), count)))
        except Exception:
            self._ended, self._failures[turn] = self._iterator is None, len(samples)
            raise
        self._ended = len(samples) < count
        return samples

    def _note(self) -> Note | None:
        itself = self._iterator is self.dataset
        dataset, iterator = snapshot(self.dataset), None if itself else snapshot(self._iterator)
        if dataset is None and iterator is None:
            return Note(ended=self._ended, failures=tuple(self._failures.items())) if self._failures else None
        return Note(dataset, iterator, itself, self._ended)
