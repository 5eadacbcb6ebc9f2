"""Making one batch from its indices: the part of a loader that runs in its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from itertools import islice
from typing import Any

from feedline._loader.global_generators import globals_kept, seed_globals
from feedline._loader.samplers import checksum_of
from feedline.formats.columns.batching import dense_batches, make_batches
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.aliasing import loan, secured
from feedline.iterators.runtime.transforms import EachElement, Outcome, not_the_end, resumable_loop

Collate = Callable[[Any], Any]
# Given a worker's number and its copy of the dataset, and open for as long as the worker serves the loader.
WorkerSetup = Callable[[int, Any], AbstractContextManager[None]]


class Turn(Enum):
    """What a worker gives in place of a batch once its copy of an iterable dataset has ended."""

    PASSED = 0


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

    # Whether a request depends on those before it, and so cannot be tried again by a new worker.
    keeps_state = False

    def __init__(self, dataset: Any, collate: Collate, batched: bool, seed: int | None) -> None:
        self.dataset, self.collate, self.batched, self.seed = dataset, collate, batched, seed
        self.setup: WorkerSetup | None = None
        self._in_worker = False

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        batches = []
        try:
            for (epoch, what), number in zip(block.elements(), labels, strict=True):
                batches.append(self.one(epoch, number, what))
        except Exception as error:
            return ListBlock(batches), not_the_end(error)
        return ListBlock(batches), None

    def one(self, epoch: int, number: int, what: Any) -> Any:
        if self.seed is None or self._in_worker:
            return self._batch(epoch, number, what)
        with globals_kept():
            return self._batch(epoch, number, what)

    @contextmanager
    def in_worker(self, number: int) -> Iterator[None]:
        self._in_worker = True
        with nullcontext() if self.setup is None else self.setup(number, self.dataset):
            yield

    def _batch(self, epoch: int, number: int, what: Any) -> Any:
        raise NotImplementedError


class FetchByIndex(Fetch):
    """For a map-style dataset."""

    # Given the dataset and the indices, makes the same batch in a quicker way.
    shortcut: Callable[[Any, Any], Any] | None = None

    def _batch(self, epoch: int, number: int, indices: Any) -> Any:
        dataset = self.dataset
        if self.seed is not None:
            # With the indices in the key, ranks that share a seed still draw differently.
            seed_globals(derive_key(self.seed, epoch, number, checksum_of(indices)))
        if not self.batched:
            return self.collate(secured([dataset[indices]]))
        if self.shortcut is not None:
            return self.shortcut(dataset, indices)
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

    keeps_state = True

    def __init__(
        self, dataset: Any, collate: Collate, seed: int | None, batch_size: int | None, drop_last: bool, copies: int
    ) -> None:
        super().__init__(dataset, collate, batch_size is not None, seed)
        self._size, self._drop_last, self._copies = batch_size or 1, drop_last, copies
        self._samples: Iterator[Any] | None = None
        self._epoch, self._next_turn = -1, 0

    def _batch(self, epoch: int, number: int, what: Any) -> Any:
        if epoch != self._epoch or number < self._next_turn:
            self._samples, self._epoch, self._next_turn = None, epoch, number % self._copies
        # After a restore, the turns before this one are replayed.
        while self._next_turn < number:
            self._take_turn()
        samples = self._take_turn()
        if not samples or (self._drop_last and len(samples) < self._size):
            return Turn.PASSED
        return self.collate(samples if self.batched else samples[0])

    def _take_turn(self) -> list[Any]:
        if self.seed is not None:
            seed_globals(derive_key(self.seed, self._epoch, self._next_turn))
        if self._samples is None:
            self._samples = resumable_loop(iter(self.dataset))
        samples = [secured(box) for box in islice(map(_boxed, self._samples), self._size)]
        if len(samples) < self._size:
            self._samples = iter(())
        self._next_turn += self._copies
        return samples
