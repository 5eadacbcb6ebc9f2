"""How Keras divides a step among processes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from keras import config, distribution

from feedline._dataset import Dataset
from feedline._loader.fetch import unchanged
from feedline.integrations._ranks import DataRanks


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


def each_row_once(ds: Dataset[Any], ranks: DataRanks, model: Any) -> Iterator[Any]:
    """For `evaluate` on torch, where all ranks must take every step, since Keras sums the metrics at each.

    A rank that has run out gets stand-ins, and its metrics are then put back as they were before those.
    """
    from feedline.integrations._feed import Ending, Feed

    feed, own = Feed(ds, ranks, Ending.LONGEST, None, unchanged), None
    for step in feed.steps(feed.start_of(0)):
        if step.stand_in and own is None:
            own = [(variable, variable.numpy().copy()) for variable in model.metrics_variables]
        yield step.batch
    for variable, value in own or ():
        variable.assign(value)
