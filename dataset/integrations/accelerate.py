"""For Accelerate: `prepare` makes a `Dataset` a loader that `save_state` and `load_state` cover."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.formats.arguments import require

if TYPE_CHECKING:
    import accelerate
else:
    accelerate = require("accelerate", "accelerate")

from feedline._dataset import Dataset
from feedline.formats.errors import InvalidArgumentError
from feedline.integrations._accelerated import AcceleratedLoader, data_ranks
from feedline.integrations._feed import Ending, Feed

__all__ = ["prepare"]


def prepare(
    accelerator: Any,
    ds: Dataset[Any],
    batch_size: int | None = None,
    *,
    collate_fn: Callable[[Any], Any] | None = None,
    drop_remainder: bool = False,
) -> AcceleratedLoader:
    """Makes a loader of this rank's batches of `ds`, on its device.

    All ranks take the same number of steps. One that runs out early gets a copy of another's batch, which
    `accelerator.gather_for_metrics` leaves out.

    Args:
        accelerator: The `Accelerator` whose `save_state` and `load_state` will cover the loader.
        ds: The examples.
        batch_size: For each device, or None if `ds` batches already.
        collate_fn: Makes a batch from a list of examples. Without it they are stacked, and numbers become tensors.
        drop_remainder: For training: drops the last few examples that do not divide among the ranks, and copies none.

    Returns:
        A loader. Each iteration is an epoch, and `loader.epoch` says which is next.

    Raises:
        InvalidArgumentError: If `ds` is not a `Dataset`, or has a `shard` that does not match the ranks.

    >>> from accelerate import Accelerator
    >>> from feedline.integrations.accelerate import prepare
    >>> list(prepare(Accelerator(cpu=True), fl.Dataset.range(6), 4))
    [tensor([0, 1, 2, 3]), tensor([4, 5])]
    """
    if not isinstance(accelerator, accelerate.Accelerator):
        raise InvalidArgumentError(f"prepare takes an Accelerator first, not a {type(accelerator).__name__}")
    ranks = data_ranks(accelerator, _processes_per_model(accelerator))
    ending = Ending.SHORTEST if drop_remainder else Ending.LONGEST
    loader = AcceleratedLoader(accelerator, Feed(ds, ranks, ending, batch_size, collate_fn), batch_size)
    accelerator.register_for_checkpointing(loader)
    # Accelerate can only cut a surplus from the end of equal batches, and ours may differ in length.
    accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
    return loader


def _processes_per_model(accelerator: Any) -> int:
    mesh = accelerator._prepare_device_mesh()
    sharing = {"tp", "cp"}.intersection(() if mesh is None else mesh.mesh_dim_names)
    return math.prod(int(mesh[name].size()) for name in sharing)


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if isinstance(loader, AcceleratedLoader):
        return loader.gather_rows(input_data, use_gather_object)
    return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
