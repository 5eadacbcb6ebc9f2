"""A feed as one of Accelerate's loaders, and metrics gathered from it. Transformers is built on Accelerate too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NoReturn

import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device

from feedline.formats.arguments import integer
from feedline.formats.columns.trees import leaves
from feedline.integrations._feed import Feed, FeedStep
from feedline.integrations._ranks import DataRanks
from feedline.iterators.checkpoints.state import State


def data_ranks(accelerator: Any, processes_per_model: int) -> DataRanks:
    """Accelerate's meshes put the processes that share a batch next to each other."""
    return DataRanks(accelerator.num_processes // processes_per_model, accelerator.process_index // processes_per_model)


class AcceleratedLoader:
    """Each iteration is the next epoch, or the rest of the one that was restored."""

    # Accelerate's own `gather_for_metrics` has nothing to cut.
    remainder = -1

    def __init__(self, accelerator: Any, feed: Feed, batch_size: int | None) -> None:
        self._accelerator, self.feed, self.dataset, self.batch_size = accelerator, feed, feed.dataset, batch_size
        # After the last batch given out.
        self.place = self.feed.start_of(0)
        self.end_of_dataloader = False
        self._step: FeedStep | None = None
        self._just_restored = self._epoch_is_over = False

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[Any]:
        if self._epoch_is_over:
            self._epoch_is_over = False
            return
        if not self._just_restored:
            self.place = self.feed.end_of(self.place)
        self._just_restored = self.end_of_dataloader = False
        accelerator = self._accelerator
        moves = accelerator.device_placement and accelerator.device.type != "cpu"
        # `accumulate` and `gather_for_metrics` ask the loader that was added last.
        accelerator.gradient_state._add_dataloader(self)
        try:
            for step in self.feed.steps(self.place):
                self._step, self.place, self.end_of_dataloader = step, step.after, step.last
                yield send_to_device(step.batch, accelerator.device, accelerator.non_blocking) if moves else step.batch
        finally:
            self._step = None
            accelerator.gradient_state._remove_dataloader(self)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or after its last batch, the next."""
        return self.place.epoch

    def set_epoch(self, epoch: int) -> None:
        """The next iteration is this epoch: what is left of it, if a restored state was saved in it."""
        epoch, place = integer("epoch", epoch, 0), self.place
        self._epoch_is_over = self._just_restored and not place.dealt and epoch == place.epoch - 1
        if not (self._epoch_is_over or (self._just_restored and epoch == place.epoch)):
            self.place, self._just_restored = self.feed.start_of(epoch), False

    def state_dict(self) -> State:
        """The place after the last batch given out, for all ranks. Every process must call it."""
        return self.feed.saved(self.place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.place, self._just_restored, self._epoch_is_over = self.feed.restored(state), True, False

    @property
    def sampler(self) -> NoReturn:
        raise AttributeError(
            "A Feedline loader has no sampler. Leave skip_first_batches out: load_state has restored its place."
        )

    def gather_rows(self, data: Any, use_gather_object: bool = False, *, interleave: bool = False) -> Any:
        """Every rank's `data` for the current batch, which may have unequal lengths, and nothing for a stand-in.

        With `interleave`, the ranks' rows take turns, as they did when `shard` dealt them out.
        """
        if use_gather_object or not _is_all_tensors(data):
            return _joined(gather_object([self._own_rows(list(data))]), interleave)

        def gathered(tensor: torch.Tensor) -> Any:
            accelerator, own = self._accelerator, self._own_rows(tensor if tensor.ndim else tensor[None])
            counts = accelerator.gather(torch.tensor([len(own)], device=tensor.device)).tolist()
            padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])])
            rows = [range(rank * len(padded), rank * len(padded) + count) for rank, count in enumerate(counts)]
            return accelerator.gather(padded)[_joined(rows, interleave)]

        return recursively_apply(gathered, data)

    def _own_rows(self, values: Any) -> Any:
        assert self._step is not None
        processes_per_model = self._accelerator.num_processes // self.feed.ranks.size
        if self._step.stand_in or self._accelerator.process_index % processes_per_model:
            return values[:0]
        # A loss is often repeated `batch_size` times, whatever rows the batch has.
        return values[: _rows_in(self._step.batch)] if len(values) == self.batch_size else values


def _is_all_tensors(data: Any) -> bool:
    if isinstance(data, Mapping | list | tuple):
        return all(map(_is_all_tensors, data.values() if isinstance(data, Mapping) else data))
    return isinstance(data, torch.Tensor)


def _rows_in(batch: Any) -> int | None:
    """torch's collation makes a list of a tuple."""
    fields = leaves(tuple(batch) if isinstance(batch, list) else batch)
    return next((len(field) for _, field in fields if getattr(field, "ndim", 0)), None)


def _joined(parts: list[Any], interleave: bool) -> list[Any]:
    if not interleave:
        return list(chain(*parts))
    return [part[row] for row in range(max(map(len, parts))) for part in parts if row < len(part)]
