"""How Keras divides a step among processes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from keras import config, distribution

from feedline.formats.columns.trees import map_leaves
from feedline.integrations._ranks import DataRanks
from feedline.iterators.one_shot import OneShotIterator


class KerasRanks(NamedTuple):
    data: DataRanks = DataRanks()
    # False if the user has told Keras that each process has its own data already.
    shards: bool = True
    # Whether the batches of one step are the parts of a global array.
    joins: bool = False
    splits_model: bool = False


def current_ranks() -> KerasRanks:
    on_torch = config.backend() == "torch"
    if (active := distribution.distribution()) is not None and active.num_processes > 1:
        data = DataRanks(active.num_data_shards, active.data_shard_id)
        splits_model = not isinstance(active, distribution.DataParallel)
        return KerasRanks(data, active.auto_shard_dataset, splits_model or not on_torch, splits_model)
    if on_torch:
        import torch.distributed as group

        # Keras trains with DDP whenever there is a process group, with or without a distribution.
        if group.is_available() and group.is_initialized():
            return KerasRanks(DataRanks(group.get_world_size(), group.get_rank()))
    return KerasRanks()


def in_step(batches: OneShotIterator[Any], ranks: DataRanks) -> Iterator[Any]:
    """Keras sums its metrics over the ranks at every step, so one that has run out goes on with batches of no rows."""
    with batches:
        while True:
            own = next(batches, None)
            offered = ranks.gather(None if own is None else map_leaves(lambda leaf: leaf[:0], own))
            if (no_rows := next((batch for batch in offered if batch is not None), None)) is None:
                return
            yield no_rows if own is None else own
