"""The data-parallel ranks of a job, and a dataset's one `shard` over them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from feedline._operators.order_checks import warn_if_lanes_are_run_twice
from feedline._operators.shard import Shard
from feedline._sources.lanes import Lanes
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.iterators.plans.kinds import Partition, lanes_chosen_by, shards_in
from feedline.iterators.plans.nodes import Node


class DataRanks(NamedTuple):
    """Processes that hold parts of one model have one `number`, and read the same data."""

    size: int = 1
    number: int = 0

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, in order. Every process must call it."""
        if self.size == 1:
            return [value]
        # JAX and Keras shard by these ranks too, and need no torch.
        import torch

        if not torch.distributed.is_initialized():
            raise FailedPreconditionError(
                f"The job has {self.size} ranks, but torch.distributed is not running, and Feedline needs it to keep "
                "them in step. Save and iterate only while the framework's processes are up."
            )
        found: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(found, (self.number, value))
        by_rank = dict(reversed(found))
        return [by_rank[number] for number in range(self.size)]


class Sharded(NamedTuple):
    plan: Node
    # Whether all ranks have equally many elements, so that none need ask the others where an epoch ends.
    even: bool


def sharded_once(plan: Node, ranks: DataRanks, *, drop_remainder: bool) -> Sharded:
    if _is_sharded(plan, ranks):
        return Sharded(plan, ranks.size == 1)
    shard = Shard(plan, ranks.size, ranks.number, False)
    lanes = lanes_chosen_by(shard)
    # Lanes that end cannot be cut to one length without reading them all.
    cuttable = not isinstance(lanes, Lanes) or lanes.maker.plan_of(ranks.number % lanes.num_lanes).endless()
    warn_if_lanes_are_run_twice(shard)
    drops = drop_remainder and cuttable
    return Sharded(replace(shard, drop_remainder=drops), drops or ranks.size == 1)


def _is_sharded(plan: Node, ranks: DataRanks) -> bool:
    if isinstance(plan, Partition) and (plan.num_shards > 1 or ranks.size == 1):
        if (plan.num_shards, plan.index) != ranks:
            raise InvalidArgumentError(
                f"The dataset has shard({plan.num_shards}, {plan.index}), but this is rank {ranks.number} of "
                f"{ranks.size}, so elements would be lost or repeated. Leave shard out: it is added for you. For a "
                "part of the data, use split or take."
            )
        if ranks.size > 1 and any(count == ranks.size for count, _ in shards_in(plan.input)):
            raise InvalidArgumentError(
                f"The dataset is sharded twice over the {ranks.size} ranks, so elements would be lost. Leave shard "
                "out: it is added for you."
            )
        return True
    branches = [_is_sharded(source, ranks) for source in plan.inputs]
    if any(branches) and not all(branches) and ranks.size > 1:
        raise InvalidArgumentError(
            f"Only some inputs of {plan.name} are sharded, so every rank would read all of the others. Shard them "
            "all, or leave shard out: it is added for you."
        )
    return any(branches)
