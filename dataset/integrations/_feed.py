"""One rank's batches of a dataset, each with the place after it. The frameworks' modules choose which place to save."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from feedline._dataset import Dataset, _dataset
from feedline._loader.torch_device import as_tensors
from feedline._operators.batch import Batch, Lists
from feedline._operators.order_checks import warn
from feedline.formats.arguments import function, integer
from feedline.formats.errors import InvalidArgumentError
from feedline.integrations._ranks import DataRanks, sharded_once
from feedline.iterators.checkpoints.merging import merged_parts
from feedline.iterators.checkpoints.state import State, seal, unseal
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.kinds import elastic_stages
from feedline.iterators.plans.nodes import INFINITE
from feedline.iterators.run import Run

_KIND = "trainer's feed"
_NOTHING: Any = object()


class Ending(Enum):
    """Where an epoch ends when ranks have unequally much. Under DDP, a rank that stops alone hangs the others."""

    SHORTEST = auto()
    # A rank that has run out gets a stand-in at each step.
    LONGEST = auto()
    OWN = auto()


class FeedPlace(NamedTuple):
    epoch: int
    # What all ranks together have taken in this epoch. Unlike a count of steps, it holds for any number of them.
    dealt: int
    state: Callable[[], State]


class FeedStep(NamedTuple):
    batch: Any
    after: FeedPlace
    last: bool
    # The batch is a copy of another rank's.
    stand_in: bool


class Feed:
    def __init__(
        self, dataset: Any, ranks: DataRanks, ending: Ending, batch_size: Any, collate_fn: Any, drop_last: bool = False
    ) -> None:
        check_arguments(dataset, batch_size, collate_fn)
        plan, self._even = sharded_once(dataset._plan, ranks, drop_remainder=ending is Ending.SHORTEST)
        if batch_size is not None:
            plan = (Batch if collate_fn is None else Lists)(plan, int(batch_size), drop_last)
        self.dataset, self.ranks, self._ending, self._collate = dataset, ranks, ending, collate_fn or as_tensors
        self._first_epoch: int = dataset._epoch or 0
        self._program = start_run(plan, self._first_epoch).program
        batching = [stage.size for stage in elastic_stages(plan) if isinstance(stage, Batch)]
        self._dealt_each_step = ranks.size * math.prod(batching)
        self._restored: tuple[FeedPlace, OneShotIterator[Any]] | None = None

    def __len__(self) -> int:
        """The steps of a whole epoch. Where ranks may differ, all must ask."""
        if not self.is_sized():
            raise TypeError(f"The dataset's length is {'infinite' if INFINITE in self._counts else 'unknown'}")
        return min(self._counts) if self._ending is Ending.SHORTEST else max(self._counts)

    def is_sized(self) -> bool:
        return min(self._counts) >= 0

    def start_of(self, epoch: int) -> FeedPlace:
        return FeedPlace(epoch, 0, lambda: self._opened(epoch).state_dict())

    def end_of(self, place: FeedPlace) -> FeedPlace:
        """The place that follows when the framework cuts an epoch short."""
        return self.start_of(place.epoch + 1) if place.dealt else place

    def steps_before(self, place: FeedPlace) -> int:
        """If the global batch has changed, one step fewer may remain than this suggests, but never more."""
        return place.dealt // self._dealt_each_step

    def steps(self, place: FeedPlace, *, alone: bool = False) -> Generator[FeedStep, None, None]:
        """The rest of an epoch. It reads one batch ahead, to tell the last. With `alone`, no other rank takes part."""
        ending = Ending.OWN if alone or self._even else self._ending
        uneven_from = math.inf if ending is Ending.OWN else self._first_doubtful_step() * self._dealt_each_step
        epoch, dealt, _ = place
        with self._iterator_at(place) as iterator:

            def fetch() -> tuple[Any, bool]:
                batch = next(iterator, _NOTHING)
                return (batch, False) if dealt < uneven_from else self._agreed(batch)

            batch, stand_in = fetch()
            while batch is not _NOTHING:
                dealt += self._dealt_each_step
                after = FeedPlace(epoch, dealt, iterator._bookmark())
                following = fetch()
                last = following[0] is _NOTHING
                yield FeedStep(self._collate(batch), self.start_of(epoch + 1) if last else after, last, stand_in)
                batch, stand_in = following

    def saved(self, place: FeedPlace) -> State:
        """One state for all ranks. Every process must call it."""
        states = self.ranks.gather(place.state())
        fields = {"epoch": place.epoch, "dealt": place.dealt, "ranks": self.ranks.size}
        return seal(_KIND, fields | {"iterator": merged_parts(states)})

    def restored(self, state: Mapping[str, Any]) -> FeedPlace:
        fields = unseal(_KIND, state)
        if not fields["dealt"] and fields["ranks"] != self.ranks.size:
            # Between epochs any pipeline can be dealt out afresh.
            return self.start_of(fields["epoch"])
        place = FeedPlace(fields["epoch"], fields["dealt"], lambda: fields["iterator"])
        iterator = self._iterator_at(place, load=True)
        # The saved run's unseeded stages go on drawing as they would have.
        self._program = iterator._running().program
        place = place._replace(state=iterator._bookmark())
        self._restored = place, iterator
        return place

    def _opened(self, epoch: int) -> OneShotIterator[Any]:
        return OneShotIterator(Run(self._program, self._first_epoch + epoch))

    def _iterator_at(self, place: FeedPlace, *, load: bool = False) -> OneShotIterator[Any]:
        restored, self._restored = self._restored, None
        if restored is not None and restored[0] is place:
            return restored[1]
        iterator = self._opened(place.epoch)
        if load or place.dealt:
            iterator.load_state_dict(place.state())
        return iterator

    @cached_property
    def _counts(self) -> list[int]:
        """The batches of each rank that has a say in where this one's epoch ends."""
        own = _dataset(self._program.plan).cardinality()
        return [own] if self._even or self._ending is Ending.OWN else self.ranks.gather(own)

    def _first_doubtful_step(self) -> float:
        """Until then every rank is sure to have a batch, and none need ask."""
        return min(math.inf if count == INFINITE else count - 2 for count in self._counts)

    def _agreed(self, batch: Any) -> tuple[Any, bool]:
        """What this rank takes at a step for which some may have no batch, and whether it is a stand-in."""
        have = self.ranks.gather(batch is not _NOTHING)
        if all(have) or not any(have):
            return batch, False
        if self._ending is Ending.SHORTEST:
            warn(
                f"Rank {have.index(False)} has run out of data, so the epoch ends here and what other ranks still had "
                "is left out. To give all ranks equally much, leave shard to Feedline, and repeat() inside any lanes."
            )
            return _NOTHING, False
        lender = have.index(True)
        lent = self.ranks.gather(batch if self.ranks.number == lender else None)[lender]
        return (lent, True) if batch is _NOTHING else (batch, False)


def check_arguments(dataset: Any, batch_size: Any, collate_fn: Any, name: str = "The dataset") -> None:
    if not isinstance(dataset, Dataset):
        raise InvalidArgumentError(
            f"{name} must be a feedline Dataset, not a {type(dataset).__name__}. Dataset.from_sequence wraps anything "
            "with __len__ and __getitem__."
        )
    if batch_size is not None:
        integer("batch_size", batch_size, 1)
    if collate_fn is not None:
        function("collate_fn", collate_fn)
