"""Which samples go into which batch: a loader's arguments, checked, and the plan that follows from them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from feedline._dataset import Dataset
from feedline._loader.nodes import IndexLists
from feedline._loader.samplers import SamplerPass, SamplerState, distributed_samplers
from feedline._operators.batch import Lists
from feedline._operators.full_shuffle import make_shuffle
from feedline._sources.generator import FromGenerator
from feedline._sources.range import Range
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.checkpoints.ranks import Rank
from feedline.iterators.plans.nodes import Node, why_not_indexable


class Order(NamedTuple):
    dataset: Any
    batch_size: int | None
    shuffle: bool
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Any] | None
    drop_last: bool

    @property
    def batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def sampled(self) -> bool:
        return self.sampler is not None or self.batch_sampler is not None

    @property
    def streamed(self) -> bool:
        """Whether the dataset is a pipeline of ours that is read in order, and not by index."""
        return isinstance(self.dataset, Dataset) and not self.sampled

    @property
    def iterable(self) -> bool:
        torch_data = sys.modules.get("torch.utils.data")
        return torch_data is not None and isinstance(self.dataset, torch_data.IterableDataset)

    def batch_count(self) -> int:
        source: Any = next(x for x in (self.batch_sampler, self.sampler, self.dataset) if x is not None)
        size = self.batch_size or 1
        return len(source) // size if self.drop_last else -(-len(source) // size)

    def sampler_rank(self) -> Rank | None:
        """That of a `DistributedSampler`, or of any sampler with its attributes."""
        knowing = distributed_samplers(self.sampler if self.batch_sampler is None else self.batch_sampler)
        return Rank(knowing[0].num_replicas, knowing[0].rank) if knowing else None

    def shuffled(self, plan: Node, seed: int) -> Node:
        return make_shuffle(plan, None, seed, True) if self.shuffle else plan

    def grouped(self, plan: Node) -> Node:
        return plan if self.batch_size is None else Lists(plan, self.batch_size, self.drop_last)

    def indices(self, seed: int) -> Node:
        """Each batch's indices, where there is no sampler."""
        indices = self.shuffled(Range(0, len(self.dataset), 1), seed)
        return IndexLists(indices, self.batch_size or 1, self.drop_last, single=self.batch_size is None)

    def sampled_indices(self, state: SamplerState, key: int | None) -> Node:
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        assert sampler is not None
        return FromGenerator(partial(SamplerPass, sampler, state, self.batch_size, self.drop_last, key), copies=False)


def checked_order(
    dataset: Any, batch_size: Any, shuffle: Any, sampler: Any, batch_sampler: Any, drop_last: Any
) -> Order:
    if batch_sampler is not None:
        if batch_size != 1 or shuffle or sampler is not None or drop_last:
            raise InvalidArgumentError(
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last"
            )
        batch_size = None
    elif batch_size is not None:
        batch_size = integer("batch_size", batch_size, 1)
    elif drop_last:
        raise InvalidArgumentError("batch_size=None turns batching off, so it is mutually exclusive with drop_last")
    if sampler is not None and shuffle:
        raise InvalidArgumentError("sampler is mutually exclusive with shuffle: the sampler decides the order")
    for name, value in (("sampler", sampler), ("batch_sampler", batch_sampler)):
        if value is not None and not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
            raise InvalidArgumentError(f"{name} must be iterable, and a {type(value).__name__} is not")
    order = Order(dataset, batch_size, bool(shuffle), sampler, batch_sampler, bool(drop_last))
    _check_dataset(order)
    return order


def _check_dataset(order: Order) -> None:
    dataset = order.dataset
    if order.iterable:
        if order.shuffle or order.sampled:
            raise InvalidArgumentError("An IterableDataset decides its own order: leave out shuffle and the samplers")
    elif isinstance(dataset, Dataset):
        order.shuffled(dataset._plan, 0)
        if order.sampled and dataset._plan.random_access() is None:
            raise InvalidArgumentError(f"A sampler needs an indexable Dataset, and {why_not_indexable(dataset._plan)}")
    elif not hasattr(dataset, "__getitem__") or not (order.sampled or hasattr(dataset, "__len__")):
        raise InvalidArgumentError(
            f"DataLoader needs a dataset with __len__ and __getitem__, which {type(dataset).__name__} lacks. "
            "For a stream, use Dataset.from_generator."
        )
