"""Training frameworks build a loader again from its `dataset`, `sampler` and `batch_sampler`. These keep its order."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch.utils.data import RandomSampler, Sampler, SequentialSampler

from feedline._dataset import Dataset
from feedline._loader.fetch import FetchMapped, unchanged
from feedline._loader.nodes import IndexLists, seeded_iterator, without_last_maps
from feedline._loader.order import Order
from feedline._loader.torch_iterable import TorchIterable
from feedline._sources.range import Range
from feedline.formats.arguments import integer
from feedline.formats.columns.blocks import ArrayBlock
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import OneToOne
from feedline.iterators.plans.nodes import Gather, Node, RandomAccess, node, random_stages

_INDICES_AT_ONCE = 1024
_LIGHTNING = "Lightning", "feedline.integrations.lightning.DataModule"
_ACCELERATE = "Accelerate", "feedline.integrations.accelerate.prepare or feedline.integrations.transformers.Trainer"
UNKNOWN = "Other code", "the module of feedline.integrations for your framework"


class OrderSampler(Sampler[int]):
    """The indices that the loader's next iteration would read. Each further pass is the epoch after."""

    def __init__(self, order: Order, draw_seed: Callable[[], int]) -> None:
        self.data_source, self._order, self._draw_seed = order.dataset, order, draw_seed
        self.order_seed: int | None = None
        self.epoch, self.was_read = 0, False
        self.chosen_epoch: int | None = None

    def __len__(self) -> int:
        return len(self.data_source)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`, and the loader's next iteration too."""
        self.epoch = self.chosen_epoch = integer("epoch", epoch, 0)

    def follow(self, order_seed: int | None, epoch: int) -> None:
        self.order_seed, self.epoch, self.was_read = order_seed, epoch, False

    def __iter__(self) -> Iterator[int]:
        epoch, self.epoch, self.was_read = self.epoch, self.epoch + 1, True
        indices = self._indices(epoch)
        yield from (_IndexInEpoch(index, epoch) for index in indices) if _varies(self._order) else indices

    def _indices(self, epoch: int) -> Iterator[int]:
        order = self._order
        if not order.shuffle:
            return iter(range(len(self)))
        if self.order_seed is None:
            self.order_seed = self._draw_seed()
        positions = _Positions(order.dataset._plan) if order.streamed else Range(0, len(self), 1)
        plan = IndexLists(order.shuffled(positions, self.order_seed), _INDICES_AT_ONCE, False)
        return chain.from_iterable(seeded_iterator(plan, epoch, self.order_seed))


class _InOrder(OrderSampler, SequentialSampler):
    pass


class _Unseeded(OrderSampler, RandomSampler):
    """Ranks may have drawn different orders. Frameworks mend that for a `RandomSampler`, by a generator or another."""

    def __init__(self, order: Order, draw_seed: Callable[[], int]) -> None:
        OrderSampler.__init__(self, order, draw_seed)
        self.replacement, self._num_samples, self.generator = False, None, None

    def _indices(self, epoch: int) -> Iterator[int]:
        return super()._indices(epoch) if self.generator is None else RandomSampler.__iter__(self)


def sampler_of(order: Order, seed: int | None, draw_seed: Callable[[], int]) -> OrderSampler:
    """Frameworks put their own in place of torch's two classes, and wrap any other, which keeps its order."""
    if order.shuffle:
        return (_Unseeded if seed is None else OrderSampler)(order, draw_seed)
    return (OrderSampler if _varies(order) else _InOrder)(order, draw_seed)


def _varies(order: Order) -> bool:
    return order.streamed and any(True for _ in random_stages(order.dataset._plan))


class _IndexInEpoch(int):
    """A `Dataset` gives the element that has this index in this epoch, in whichever process it is asked."""

    epoch: int

    def __new__(cls, index: int, epoch: int = 0) -> _IndexInEpoch:
        self = super().__new__(cls, index)
        self.epoch = epoch
        return self


@node
class _Positions(OneToOne):
    """Stands for its input under a shuffle, whose key depends on the stages upstream."""

    name = "positions"

    def random_access(self) -> RandomAccess | None:
        def gatherer(context: Context, resources: ExitStack) -> Gather:
            return ArrayBlock

        return (access := self.input.random_access()) and RandomAccess(gatherer, access.labels)


class StreamView(TorchIterable):
    """The `dataset` of a loader over a `Dataset` that has no indices. It has that dataset's methods too."""

    def __init__(self, dataset: Dataset[Any], order: Order, seed: int) -> None:
        super().__init__(dataset)
        self._order, self._seed = order, seed

    def __getattr__(self, name: str) -> Any:
        return getattr(object() if name.startswith("_") else self.dataset, name)

    @property
    def was_read(self) -> bool:
        return self._epochs.has_passes()

    def follow(self, order_seed: int | None, epoch: int) -> None:
        self._seed = self._seed if order_seed is None else order_seed
        self._epochs.restart(epoch)

    def _share(self, plan: Node, epoch: int, workers: int, number: int) -> Iterator[Any]:
        """torch takes a batch from each worker in turn, so whole batches are dealt out."""
        if self._order.batch_size is None:
            return super()._share(plan, epoch, workers, number)
        before, functions = without_last_maps(plan)
        groups = super()._share(self._order.grouped(before), epoch, workers, number)
        mapped = FetchMapped(functions, unchanged, True, None, ())
        return chain.from_iterable(mapped.one(epoch, 0, group) for group in groups)


class Watched:
    """An attribute of the loader, which hears when a framework reads it to build another.

    Nothing else would show that, where the dataset and the sampler are the user's own.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None or self._name not in vars(loader):
            raise AttributeError(self._name)
        reader = sys._getframe(1)
        if reader.f_globals.get("__name__") == "accelerate.data_loader":
            loader._note_rebuilding(*_ACCELERATE, shards=world_size() > 1)
        elif reader.f_code.co_name == "_dataloader_init_kwargs_resolve_sampler":
            # It builds one of our loaders, which looks at its sampler for itself.
            loader._note_rebuilding(*_LIGHTNING, shards=False)
        return vars(loader)[self._name]


def world_size() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
