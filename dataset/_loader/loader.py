"""`DataLoader` and `MapDataset`: PyTorch's way of loading, with NumPy batches. Each epoch is a plan for the engine."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Generic, NoReturn, Self, TypeVar

from feedline._loader.fetch import (
    BadBatch,
    Fetch,
    FetchByIndex,
    FetchInTurn,
    FetchMapped,
    Turn,
    collate_numpy,
    collate_securely,
    unchanged,
)
from feedline._loader.ledger import Ledger
from feedline._loader.nodes import Load, seeded_iterator, with_workers, without_last_maps
from feedline._loader.order import Order, checked_order
from feedline._loader.own_state import (
    Note,
    Notes,
    for_copies,
    is_stateful,
    snapshot,
    split_first_notes,
    with_first_notes,
)
from feedline._loader.samplers import SamplerState
from feedline._operators.batch import Batch
from feedline._operators.order_checks import warn
from feedline._sources.range import Range
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.merging import own_state, rank_states
from feedline.iterators.checkpoints.state import State, seal, unseal
from feedline.iterators.one_shot import OneShotIterator
from feedline.iterators.plans.kinds import shards_in
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.random_keys import derive_key, draw_entropy
from feedline.iterators.runtime.transforms import Job
from feedline.iterators.workers.round_robin import Crew

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

_KIND = "data loader"


class MapDataset(Generic[T_co]):
    """A base class for datasets with `__len__` and `__getitem__`. `a + b` has the items of one, then the other.

    >>> class Squares(fl.MapDataset):
    ...     def __len__(self): return 3
    ...     def __getitem__(self, index): return index * index
    >>> list(Squares() + Squares())
    [0, 1, 4, 0, 1, 4]
    """

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __getitem__(self, index: int) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __add__(self, other: MapDataset[U] | Sequence[U]) -> MapDataset[T_co | U]:
        if not (hasattr(other, "__len__") and hasattr(other, "__getitem__")):
            return NotImplemented
        return _Joined([*_parts(self), *_parts(other)])


class _Joined(MapDataset[Any]):
    def __init__(self, datasets: list[Any]) -> None:
        self.datasets = datasets
        self._starts = [0, *accumulate(map(len, datasets))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is out of range for a dataset of {len(self)} items")
        position = index % len(self)
        part = bisect_right(self._starts, position) - 1
        return self.datasets[part][position - self._starts[part]]


def _parts(dataset: Any) -> list[Any]:
    return dataset.datasets if isinstance(dataset, _Joined) else [dataset]


class DataLoader(Generic[T_co]):
    """A loader like PyTorch's, with NumPy batches and no need for torch. Each iteration is a new epoch.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or a `Dataset`.
        batch_size: How many samples make a batch. `None` gives them one by one.
        shuffle: Whether each epoch has a new random order.
        sampler: An iterable of indices, to use in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, to use in place of the other arguments about order and size.
        num_workers: How many processes load batches. With 0, nothing is loaded before it is asked for.
        collate_fn: A function that makes a batch from a list of samples. By default they are stacked as by
            `Dataset.batch`.
        drop_last: Whether to leave out the last batch if it is short.
        seed: Decides the order, and seeds the global generators of Python, NumPy and torch for each batch. Random
            augmentation is then the same for any number of workers, and after a restore.

    Raises:
        InvalidArgumentError: The arguments conflict, as `shuffle` does with `sampler`.

    >>> loader = fl.DataLoader([(0.5, "a"), (1.5, "b"), (2.5, "c")], batch_size=2)
    >>> [(x.tolist(), y.tolist()) for x, y in loader]
    [([0.5, 1.5], ['a', 'b']), ([2.5], ['c'])]
    """

    # Whether `next` goes on after an error. Otherwise the error repeats.
    _carries_on = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        order = checked_order(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last)
        if order.iterable:
            raise InvalidArgumentError(
                "fl.DataLoader takes a map-style dataset or a Dataset. For an IterableDataset, use "
                "feedline.torch.DataLoader, or wrap it with Dataset.from_generator."
            )
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last = order.batch_size, order.drop_last
        default = collate_numpy if order.batched else unchanged
        self.collate_fn = default if collate_fn is None else function("collate_fn", collate_fn)
        self.num_workers = integer("num_workers", num_workers, 0)
        self._begin(order, seed)

    def _begin(self, order: Order, seed: int | None) -> None:
        self._order = order
        self.seed = self._order_seed = None if seed is None else integer("seed", seed)
        self._worker_seed: int | None = None
        self._next_epoch: int = (order.dataset._epoch or 0) if order.streamed else 0
        # The latest epoch that was started or restored.
        self._current: _Epoch | None = None
        # For persistent workers, from a state that was saved between two epochs.
        self._saved_notes: Notes = ()
        self._restored_at: tuple[int, int] | None = None

    @property
    def epoch(self) -> int:
        """The epoch in progress, or once that has ended, the next."""
        return self._next_epoch - (self._current is not None and not self._current.ended)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return self._order.batch_count()

    def __iter__(self) -> LoaderIterator:
        """Goes on from a state that was just loaded, and otherwise starts the next epoch."""
        current = self._current
        if current is None or current.claimed:
            order_seed = self._fixed_order_seed()
            self._worker_seed = self._next_worker_seed()
            notes, last = self._first_notes(), current if current is not None and current.keeps_workers else None
            if last is not None:
                last.iterator.close()
            current = self._open(self._next_epoch, order_seed, self._worker_seed, notes, last)
            if self._saved_notes and current.load is not None:
                current.load.fetch.saved, self._saved_notes = self._saved_notes, ()
            self._current = current
            self._next_epoch += 1
        current.claimed = True
        return LoaderIterator(current, self._order, self._carries_on)

    def state_dict(self) -> State:
        """Notes the place after the last batch of the latest iteration.

        Returns:
            A small dict of plain JSON, for `load_state_dict`.
        """
        current, order_seed = self._current, self._fixed_order_seed()
        started = current is not None and not current.ended
        if current is None or current.ended:
            current = self._open(self._next_epoch, order_seed, self._worker_seed, self._first_notes())
        place = current.iterator.state_dict()
        # Once a sampler's first batch has been delivered, the iterator's state holds the sampler's.
        sampler = None
        if not self._order.sampled or place["cursor"] is None:
            sampler = self._sampler_state().save()
            # A save may come while the first batch is being made.
            sampler = sampler if current.samplers.at_start is None else current.samplers.at_start
        if place["cursor"] is None:
            place = with_first_notes(place, current.first_notes)
        # Seeds are text, because not every JSON parser keeps 64 bits.
        seeds = [None if seed is None else str(seed) for seed in (order_seed, self._worker_seed)]
        return seal(_KIND, {"started": started, "seeds": seeds, "sampler": sampler, "iterator": place})

    def load_state_dict(self, state: State) -> None:
        """Makes the next iteration go on from a saved place.

        Args:
            state: What `state_dict` or `fl.merge_states` returned.

        Raises:
            CheckpointError: The state is damaged, or is that of another loader. This one is then as it was.
        """
        plan = self._order.dataset._plan if self._order.streamed else None
        fields = unseal(_KIND, own_state(state, plan, self._order.sampler_rank(), whole_plan=False))
        epoch, order_seed = fields["iterator"]["epoch"], int(fields["seeds"][0])
        worker_seed = None if fields["seeds"][1] is None else int(fields["seeds"][1])
        place, notes = split_first_notes(fields["iterator"])
        notes = for_copies(notes, self.num_workers if self._keeps_workers() else 1)
        samplers = self._sampler_state()
        before, restored = samplers.save(), self._open(epoch, order_seed, worker_seed, notes)
        try:
            restored.iterator._prepare_restore(place, [one["iterator"] for one in rank_states(state)])()
            if fields["sampler"] is not None:
                samplers.load(fields["sampler"])
            self._restore_dataset(restored, notes)
        except BaseException:
            restored.iterator.close()
            samplers.load(before)
            raise
        self.close()
        self._order_seed, self._worker_seed, self._next_epoch = order_seed, worker_seed, epoch + fields["started"]
        self._current = restored if fields["started"] else None
        self._saved_notes = notes if self._keeps_workers() and not fields["started"] else ()
        if restored.load is not None:
            self._restored_at = restored.load.fetch.restored_at = restored.load.fetch.opened_at
        if not fields["started"]:
            restored.iterator.close()

    def close(self) -> None:
        """Ends the iteration in progress and stops the workers. The loader can still be saved, and iterated again."""
        if (current := self._current) is not None:
            current.claimed, current.keeps_workers = True, False
            current.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts at the next epoch, with workers of its own."""
        return vars(self) | {"_current": None}

    def _first_notes(self) -> Notes:
        """The own state of each copy of the dataset, as the next epoch will find it."""
        current, dataset = self._current, self._order.dataset
        if not is_stateful(dataset):
            return ()
        if not self.num_workers:
            return (Note(snapshot(dataset)),)
        if current is not None and current.load is not None and current.keeps_workers:
            return tuple(note and note.between_passes() for note in current.load.ledger.notes)
        # Some datasets can tell their state only in a worker.
        if not self._saved_notes and isinstance(original := snapshot(dataset), bytes):
            return (Note(original, of_original=True),) * self.num_workers
        return self._saved_notes

    def _restore_dataset(self, restored: _Epoch, first_notes: Notes) -> None:
        """This process's copy gets its state at once, unless that must wait for the pass that it belongs to."""
        if (load := restored.load) is not None:
            load.fetch.saved = load.fetch.saved or first_notes
            in_caller = load.crew is None and not self._order.iterable
            if in_caller or (first_notes and not self._keeps_workers()):
                load.fetch.restore_dataset()

    def _open(
        self, epoch: int, order_seed: int, worker_seed: int | None, notes: Notes, last: _Epoch | None = None
    ) -> _Epoch:
        """Starts nothing yet. It takes over the workers of `last`."""
        order, samplers = self._order, self._sampler_state()
        arguments: dict[str, Any] = {}
        if order.streamed:
            requests, functions = without_last_maps(order.dataset._plan)
            if self.num_workers and not functions:
                requests = with_workers(requests, self.num_workers)
            requests = order.shuffled(requests, order_seed)
            if not functions and (direct := self._without_loading(requests)) is not None:
                return _Epoch(seeded_iterator(direct, epoch, order_seed), None, samplers)
            fetch: Fetch = FetchMapped(functions, self._collation(), order.batched, self.seed, shards_in(requests))
            requests = order.grouped(requests)
        else:
            requests, fetch, arguments = self._requests(epoch, order_seed, samplers)
        fetch.carries_on, fetch.restored_at = self._carries_on, self._restored_at
        crew = None
        if last is not None and last.load is not None:
            fetch, crew = last.load.fetch, last.load.crew
        elif self.num_workers and (not order.streamed or fetch.dataset or self._has_work_for_workers()):
            crew = self._new_crew(fetch, worker_seed)
        copies = max(1, self.num_workers)
        notes = for_copies(notes, copies)
        ledger = Ledger(copies, notes)
        load = Load(requests, fetch, crew, ledger, {"seed": self.seed} | arguments)
        iterator = seeded_iterator(self._finished(load), epoch, order_seed)
        return _Epoch(iterator, load, samplers, notes, keeps_workers=crew is not None and crew.persistent)

    def _requests(self, epoch: int, order_seed: int, samplers: SamplerState) -> tuple[Node, Fetch, dict[str, Any]]:
        """What is asked for, what makes a batch of it, and what else a checkpoint must agree on."""
        order = self._order
        collate = self._collation()
        batching: dict[str, Any] = {"batch_size": order.batch_size, "drop_last": order.drop_last}
        if order.iterable:
            copies = max(1, self.num_workers)
            in_turn = FetchInTurn(order.dataset, collate, self.seed, order.batch_size, order.drop_last, copies)
            return Range(0, None, 1), in_turn, batching | {"copies_of_the_iterable": copies}
        fetch = FetchByIndex(order.dataset, collate, order.batched, self.seed)
        fetch.shortcut = self._shortcut()
        if not order.sampled:
            return order.indices(order_seed), fetch, {}
        key = None if self.seed is None else derive_key(self.seed, "sampler", epoch)
        return order.sampled_indices(samplers, key), fetch, batching

    def _without_loading(self, plan: Node) -> Node | None:
        """With no function of the user's to run for each batch, the engine batches whole blocks at a time."""
        if self.collate_fn is collate_numpy and self._order.batch_size is not None:
            return Batch(plan, self._order.batch_size, self._order.drop_last)
        return plan if self.collate_fn is unchanged else None

    def _fixed_order_seed(self) -> int:
        if self._order_seed is None:
            self._order_seed = self._draw_order_seed()
        return self._order_seed

    # What the loader of feedline.torch does in its own way.

    def _collation(self) -> Callable[[Any], Any]:
        is_ours = self.collate_fn in (collate_numpy, unchanged)
        return self.collate_fn if is_ours else partial(collate_securely, self.collate_fn)

    def _shortcut(self) -> Callable[[Any, Any], Any] | None:
        return None

    def _draw_order_seed(self) -> int:
        return draw_entropy()

    def _next_worker_seed(self) -> int | None:
        return None

    def _sampler_state(self) -> SamplerState:
        return SamplerState({"sampler": self._order.sampler, "batch_sampler": self._order.batch_sampler})

    def _keeps_workers(self) -> bool:
        return False

    def _has_work_for_workers(self) -> bool:
        """Whether workers are wanted for a `Dataset` that leaves them no map to run."""
        return True

    def _new_crew(self, fetch: Fetch, worker_seed: int | None) -> Crew:
        return Crew(Job(fetch), self.num_workers, "DataLoader")

    def _finished(self, plan: Node) -> Node:
        return plan


@dataclass
class _Epoch:
    iterator: OneShotIterator[Any]
    load: Load | None
    samplers: SamplerState
    first_notes: Notes = ()
    keeps_workers: bool = False
    claimed: bool = False
    ended: bool = False
    closed: bool = False

    @property
    def crew(self) -> Crew | None:
        return None if self.load is None else self.load.crew

    def close(self) -> None:
        self.closed = True
        self.iterator.close()
        if self.crew is not None and not self.keeps_workers:
            self.crew.stop()


class LoaderIterator:
    """One iteration of a loader. Dropping it, as `break` does, stops its workers."""

    def __init__(self, epoch: _Epoch, order: Order, carries_on: bool) -> None:
        self._epoch, self._order, self._carries_on = epoch, order, carries_on
        self._next = epoch.iterator.__next__
        self._failed = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._order.batch_count()

    def __next__(self) -> Any:
        try:
            batch = self._next()
            if batch is Turn.PASSED:
                batch = self._after_passed_turn()
        except StopIteration:
            self._epoch.ended, self._next = not self._failed, iter(()).__next__
            self.close()
            raise
        except Exception as error:
            if self._carries_on:
                self._failed, self._next = True, partial(_end_early, repr(error))
            raise
        if type(batch) is BadBatch:
            try:
                raise batch.error
            finally:
                # The traceback holds this frame, and a cycle would keep the workers until a collection.
                del batch
        return batch

    def close(self) -> None:
        self._epoch.close()

    __del__ = close

    def _after_passed_turn(self) -> Any:
        """An iterable dataset has ended when the copies in all the workers have."""
        for _ in range(0 if self._epoch.crew is None else self._epoch.crew.size - 1):
            if (batch := self._next()) is not Turn.PASSED:
                return batch
        raise StopIteration


def _end_early(failure: str) -> NoReturn:
    """After an error that is not of one batch. To repeat it would trap a loop that passes over bad batches."""
    warn(
        f"The epoch ends early, because the loader cannot go on after {failure}. Its state is that of the last batch "
        "delivered. In a Dataset, ignore_errors passes over bad elements."
    )
    raise StopIteration
