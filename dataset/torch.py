"""For PyTorch: a `DataLoader` to import in place of torch's, and a `Dataset` as an `IterableDataset`."""

from __future__ import annotations

import multiprocessing
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from feedline.formats.arguments import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

from torch.utils import data
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from feedline._dataset import Dataset
from feedline._loader import loader as _loader
from feedline._loader.fetch import Fetch
from feedline._loader.order import Order, checked_order
from feedline._loader.own_state import is_stateful
from feedline._loader.samplers import SamplerState
from feedline._loader.torch_collate import (
    SampleLoader,
    collate_tensors,
    gather_tensors,
    has_custom_rules,
    holds_only_tensors,
    load_and_collate,
    stack_in_private_memory,
)
from feedline._loader.torch_device import to_device
from feedline._loader.torch_iterable import TorchIterable
from feedline._loader.torch_pinning import Pinning, can_pin
from feedline._loader.torch_rebuilding import UNKNOWN, OrderSampler, StreamView, Watched, sampler_of, world_size
from feedline._operators.order_checks import warn
from feedline.formats.arguments import function, integer
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.iterators.checkpoints.merging import merge_states
from feedline.iterators.checkpoints.state import State
from feedline.iterators.plans.kinds import shards_in
from feedline.iterators.plans.nodes import Node
from feedline.iterators.plans.random_keys import derive_key
from feedline.iterators.runtime.transforms import Job
from feedline.iterators.saver import make_saveable_from_iterator
from feedline.iterators.workers.fork_safety import ForkPolicy
from feedline.iterators.workers.round_robin import Crew

__all__ = ["DataLoader", "gather_state", "iterable", "to_device"]

T_co = TypeVar("T_co", covariant=True)


def iterable(ds: Dataset[Any]) -> TorchIterable:
    """Wraps a dataset for torch's own loader, so that each element comes once with any number of workers.

    Args:
        ds: A Feedline `Dataset`.

    Returns:
        An `IterableDataset`. Each pass is a new epoch, and its `set_epoch(n)` chooses which.

    >>> import torch
    >>> [batch.tolist() for batch in torch.utils.data.DataLoader(fl.torch.iterable(fl.Dataset.range(3)), batch_size=2)]
    [[0, 1], [2]]
    """
    if not isinstance(ds, Dataset):
        raise InvalidArgumentError(f"iterable takes a feedline Dataset, not a {type(ds).__name__}")
    return TorchIterable(ds)


def gather_state(it: Any, group: Any = None) -> dict[str, Any]:
    """Merges the states of all ranks through `torch.distributed`. Every rank must call it.

    Args:
        it: This rank's iterator or loader.
        group: The process group; the default one by default. If there is none, this process is the only rank.

    Returns:
        The result of `fl.merge_states`, on every rank.

    Raises:
        CheckpointError: The ranks are at different steps, or run different pipelines.

    >>> it = iter(fl.Dataset.range(8).shard(1, 0))
    >>> it.load_state_dict(fl.torch.gather_state(it))
    """
    states = [make_saveable_from_iterator(it).state_dict()]
    if group is not None or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        own, states = states[0], [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(states, own, group)
    return merge_states(states)


class DataLoader(_loader.DataLoader[T_co], data.DataLoader[T_co]):  # type: ignore[misc]
    """PyTorch's `DataLoader`, with `state_dict` and `load_state_dict` for an exact resume.

    Args:
        dataset: A map-style dataset, an `IterableDataset`, or a Feedline `Dataset`.
        batch_size: How many samples make a batch. `None` gives them one by one.
        shuffle: Whether each epoch has a new random order.
        sampler: An iterable of indices, to use in place of `shuffle`.
        batch_sampler: An iterable of lists of indices.
        num_workers: How many processes load batches.
        collate_fn: A function that makes a batch from a list of samples.
        pin_memory: Whether to put batches in pinned memory, for quicker copies to an accelerator.
        drop_last: Whether to leave out the last batch if it is short.
        timeout: How many seconds to wait for a worker's batch. With 0 there is no limit.
        worker_init_fn: A function that each worker calls first, with its number.
        multiprocessing_context: How workers start. By default they are forks where torch's would be, if that is safe.
        generator: The `torch.Generator` that decides the order, which is then the one that torch's loader gives.
        prefetch_factor: How many batches each worker may be ahead. By default that follows their speed.
        persistent_workers: Whether workers stay from one epoch to the next.
        pin_memory_device: It must be left out. The current accelerator is used.
        in_order: It has no effect. Batches always come in order.
        seed: Decides the order, and seeds the global generators of Python, NumPy and torch for each batch, whatever
            the number of workers.

    Raises:
        InvalidArgumentError: The arguments conflict, or one cannot be honoured.

    >>> [batch.tolist() for batch in fl.torch.DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    dataset: Any = Watched()
    batch_sampler: Any = Watched()
    _carries_on = True

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
    ) -> None:
        source = dataset.dataset if isinstance(dataset, TorchIterable) else dataset
        order = checked_order(source, batch_size, shuffle, sampler, batch_sampler, drop_last)
        num_workers = integer("num_workers", num_workers, 0)
        for name, value in (("collate_fn", collate_fn), ("worker_init_fn", worker_init_fn)):
            if value is not None:
                function(name, value)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise InvalidArgumentError(f"generator must be a torch.Generator, not a {type(generator).__name__}")
        _refuse_if(seed is not None and generator is not None, "Give a seed or a generator, and not both")
        _refuse_if(bool(timeout) and not num_workers, "timeout limits the wait for a worker, so it needs num_workers")
        _refuse_if(bool(pin_memory_device), "pin_memory_device cannot be honoured: the current accelerator is used")
        _refuse_if(
            isinstance(dataset, data.IterDataPipe) and num_workers > 1,
            "An IterDataPipe cannot be divided among several workers here. Use an IterableDataset or a Dataset.",
        )
        self._ahead = None if prefetch_factor is None else integer("prefetch_factor", prefetch_factor, 1)
        self._stand_in = _stand_in(order, seed, generator) if dataset is source else None
        own_sampler = self._stand_in if isinstance(self._stand_in, OrderSampler) else None
        try:
            # This sets the attributes that training frameworks read, such as `sampler` and `batch_sampler`.
            data.DataLoader.__init__(
                self,
                self._stand_in if isinstance(self._stand_in, StreamView) else dataset,
                1 if batch_sampler is not None else order.batch_size,
                (order.shuffle and generator is not None and not order.streamed) or None,
                sampler if own_sampler is None else own_sampler,
                batch_sampler,
                num_workers,
                collate_fn,
                pin_memory,
                order.drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
            )
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self.in_order = in_order
        _refuse_if(
            isinstance(source, Dataset) and self._start_method() == "fork" and multiprocessing_context is not None,
            "multiprocessing_context='fork' cannot be honoured: the workers of a Dataset are fresh processes. "
            "Leave it out; lambdas and scripts without a __main__ guard work all the same.",
        )
        if order.shuffle and generator is not None and not order.streamed:
            # torch's own sampler, so that a generator gives the order that it gives there.
            order = order._replace(shuffle=False, sampler=self.sampler)
        self._begin(order, seed)
        self._forking = ForkPolicy(_warn_of_fresh_workers)
        # The framework that has built another loader from this one, and what to use in its place.
        self._rebuilt_by: tuple[str, str] | None = None
        self._just_restored = False
        self._lead()
        if (rank := order.sampler_rank()) is not None and rank.num_ranks > 1:
            self._warn_if_sharded(
                "its DistributedSampler", "Leave out one: in Lightning, use_distributed_sampler=False."
            )

    def __iter__(self) -> _loader.LoaderIterator:  # type: ignore[override]
        if self.pin_memory and not can_pin():
            warnings.warn("pin_memory=True has no effect, because no accelerator that uses it was found", stacklevel=2)
        if self._current is None:
            self._warn_if_every_rank_reads_all()
        restored = self._current is not None and not self._current.claimed
        for chooser in (self.dataset, self._stand_in):
            if isinstance(chooser, TorchIterable | OrderSampler) and chooser.chosen_epoch is not None:
                self._next_epoch = self._next_epoch if restored else chooser.chosen_epoch
                chooser.chosen_epoch = None
        batches = super().__iter__()
        self._just_restored = False
        self._lead()
        if self._current is not None and (crew := self._current.crew) is not None and crew.forking is not None:
            # Now, as torch does, so that the workers inherit what the program holds at this line.
            crew.start()
        return batches

    def state_dict(self) -> State:
        """Notes the place after the last batch of the latest iteration.

        Returns:
            A small dict of plain JSON, for `load_state_dict`.

        Raises:
            FailedPreconditionError: The batches come from another loader, which a framework has built from this one.
        """
        current = self._current
        if current is None or current.closed or not current.claimed:
            borrower = self._rebuilt_by or (UNKNOWN if self._stand_in is not None and self._stand_in.was_read else None)
            if borrower is not None:
                raise FailedPreconditionError(
                    f"{borrower[0]} has taken this loader's dataset and sampler to make batches of its own, so the "
                    f"loader does not know the position. To save and resume, use {borrower[1]}."
                )
        return super().state_dict()

    def load_state_dict(self, state: State) -> None:
        """Makes the next iteration go on from a saved place.

        Args:
            state: What `state_dict` or `fl.merge_states` returned.

        Raises:
            CheckpointError: The state is damaged, or is that of another loader. This one is then as it was.
        """
        super().load_state_dict(state)
        self._just_restored = True
        self._lead()

    def _lead(self) -> None:
        """The loader is in charge of its position again, and its stand-in starts where it would."""
        self._rebuilt_by = None
        if self._stand_in is not None:
            self._stand_in.chosen_epoch = None
            self._stand_in.follow(self._order_seed, self.epoch if self._just_restored else self._next_epoch)

    def _note_rebuilding(self, framework: str, integration: str, *, shards: bool) -> None:
        if self._rebuilt_by is None:
            if self._just_restored:
                warn(
                    f"{framework} builds a loader of its own, which does not go on from the state that this one has "
                    f"loaded. To resume, use {integration}."
                )
            if shards:
                self._warn_if_sharded(framework, f"Leave out shard, or use {integration}.")
        self._rebuilt_by = framework, integration

    def _warn_if_sharded(self, again: str, advice: str) -> None:
        dataset = self._order.dataset
        if isinstance(dataset, Dataset) and any(count > 1 for count, _ in shards_in(dataset._plan)):
            warn(
                f"The loader's Dataset is sharded already, and {again} shards it again, so part of the data is "
                f"never seen. {advice}"
            )

    def _warn_if_every_rank_reads_all(self) -> None:
        if self._order.streamed and (ranks := world_size()) > 1 and not shards_in(self._order.dataset._plan):
            warn(
                f"Each of the {ranks} ranks reads the whole of this Dataset. Give each its part with "
                "shard(ranks, rank), or use feedline.integrations. If that is meant, say so with shard(1, 0)."
            )

    def check_worker_number_rationality(self) -> None:
        """torch's warning about many workers is left out: those that wait on I/O may well outnumber the cores."""

    def _collation(self) -> Callable[[Any], Any]:
        if self.collate_fn is data.default_collate and not has_custom_rules():
            return collate_tensors
        return super()._collation()

    def _shortcut(self) -> Callable[[Any, Any], Any] | None:
        if self._collation() is not collate_tensors:
            return None
        if holds_only_tensors(self.dataset):
            return gather_tensors
        if getattr(self.dataset, "__getitems__", None):
            return None
        return load_and_collate if is_stateful(self.dataset) else SampleLoader()

    def _draw_order_seed(self) -> int:
        drawn = self._stand_in.order_seed if isinstance(self._stand_in, OrderSampler) else None
        return _peek_order_seed(self.generator) if drawn is None else drawn

    def _next_worker_seed(self) -> int:
        if self.persistent_workers and self._worker_seed is not None:
            return self._worker_seed
        if self.seed is not None:
            return derive_key(self.seed, "workers", self._next_epoch) >> 2
        return _draw_seed(self.generator)

    def _sampler_state(self) -> SamplerState:
        order = self._order
        return SamplerState(
            {"generator": self.generator, "sampler": order.sampler, "batch_sampler": order.batch_sampler}
        )

    def _keeps_workers(self) -> bool:
        return self.persistent_workers

    def _has_work_for_workers(self) -> bool:
        custom = self.collate_fn not in (data.default_collate, data.default_convert)
        return custom or self.worker_init_fn is not None or bool(self.timeout)

    def _new_crew(self, fetch: Fetch, worker_seed: int | None) -> Crew:
        rules = dict(torch_collate.default_collate_fn_map) if has_custom_rules() else {}
        fetch.setup = _WorkerSetup(
            self.num_workers, worker_seed or 0, self.worker_init_fn, torch.get_default_dtype(), rules
        )
        return Crew(
            Job(fetch),
            self.num_workers,
            "DataLoader",
            persistent=self.persistent_workers,
            retries=not fetch.keeps_state,
            timeout=self.timeout or None,
            ahead=self._ahead,
            forking=self._fork_policy(),
        )

    def _start_method(self) -> str:
        """How torch would start workers."""
        chosen: str | None = (self.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
        return chosen or multiprocessing.get_all_start_methods()[0]

    def _fork_policy(self) -> ForkPolicy | None:
        if isinstance(self._order.dataset, Dataset) or self._start_method() != "fork":
            return None
        return self._forking if self.multiprocessing_context is None else ForkPolicy(None)

    def _finished(self, plan: Node) -> Node:
        return Pinning(plan, bool(self.num_workers)) if self.pin_memory and can_pin() else plan


def _stand_in(order: Order, seed: int | None, generator: torch.Generator | None) -> OrderSampler | StreamView | None:
    """What shows the loader's order to other code, unless the user's own objects decide it."""
    draw_seed = partial(_peek_order_seed, generator)
    if order.sampled or order.iterable or (order.shuffle and generator is not None and not order.streamed):
        return None
    if order.streamed and (order.dataset._plan.random_access() is None or order.dataset.cardinality() < 0):
        return StreamView(order.dataset, order, draw_seed())
    return sampler_of(order, seed, draw_seed)


def _warn_of_fresh_workers(reason: str) -> None:
    warn(
        f"The loader's workers are fresh interpreters and not forks, because {reason}. They get a pickle of the "
        "dataset, and do not inherit settings made in modules, open files or the process group's rank. "
        'Pass multiprocessing_context="spawn" to accept that, or "fork" to fork all the same.'
    )


def _refuse_if(condition: bool, message: str) -> None:
    if condition:
        raise InvalidArgumentError(message)


def _peek_order_seed(generator: torch.Generator | None) -> int:
    """A look at the next draw, so that `torch.manual_seed` decides the order and `state_dict` disturbs nothing."""
    source = torch.default_generator if generator is None else generator
    return derive_key(_draw_seed(torch.Generator(source.device).set_state(source.get_state())), "order")


def _draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes at each epoch, so that the draws after it are the same too."""
    device = None if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator).item())


@dataclass
class _WorkerSetup:
    """Makes one of our workers look, to the dataset, like one of torch's."""

    num_workers: int
    base_seed: int
    worker_init_fn: Callable[[int], None] | None
    default_dtype: torch.dtype
    collate_rules: dict[Any, Any]

    @contextmanager
    def __call__(self, number: int, dataset: Any) -> Iterator[None]:
        seed, rules = self.base_seed + number, torch_collate.default_collate_fn_map
        rules_before, dtype_before = dict(rules), torch.get_default_dtype()
        torch.set_num_threads(1)
        torch.set_default_dtype(self.default_dtype)
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self.base_seed, number))  # type: ignore[no-untyped-call]
        rules.update(self.collate_rules)
        if rules[torch.Tensor] is torch_collate.collate_tensor_fn:
            rules[torch.Tensor] = stack_in_private_memory
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=self.num_workers, seed=seed, dataset=dataset
        )
        try:
            if self.worker_init_fn is not None:
                self.worker_init_fn(number)
            yield
        finally:
            torch_worker._worker_info = None
            torch.set_default_dtype(dtype_before)
            rules.clear()
            rules.update(rules_before)
