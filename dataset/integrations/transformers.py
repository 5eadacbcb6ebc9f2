"""For Transformers: a `Trainer` whose datasets may be Feedline's, with their place saved in its checkpoints."""

from __future__ import annotations

import os
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from feedline.formats.arguments import require

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "transformers")
    require("accelerate", "transformers")

from feedline._dataset import Dataset
from feedline._loader.torch_device import as_tensors
from feedline._operators.order_checks import warn
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.integrations._accelerated import AcceleratedLoader, data_ranks
from feedline.integrations._feed import Ending, Feed, FeedPlace
from feedline.iterators.checkpoints.state import read_state, write_state

__all__ = ["Trainer"]

_STATE_FILE = "feedline.json"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be a `Dataset` of examples.

    They are sharded over the ranks, and batched by the arguments' batch sizes and `data_collator`.
    `train(resume_from_checkpoint=...)` goes on after the last batch trained on, without reading the earlier ones again.

    Args:
        *args: As in `transformers.Trainer`.
        batched: Whether the datasets give whole batches already.
        **kwargs: As in `transformers.Trainer`.

    Raises:
        InvalidArgumentError: From `train`, if a dataset has a `shard` that does not match the ranks.
        CheckpointError: From `train`, if the checkpoint is of another pipeline, or has no place in the data.

    >>> import tempfile, torch, transformers
    >>> from feedline.integrations.transformers import Trainer
    >>> rows = fl.Dataset.from_tensor_slices({"input": np.arange(6)})
    >>> args = transformers.TrainingArguments(tempfile.mkdtemp(), per_device_train_batch_size=4, use_cpu=True)
    >>> list(Trainer(torch.nn.Embedding(6, 2), args, train_dataset=rows).get_train_dataloader())
    [{'input': tensor([0, 1, 2, 3])}, {'input': tensor([4, 5])}]
    """

    def __init__(self, *args: Any, batched: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._batched = batched
        self._training: AcceleratedLoader | None = None
        # By the global step: the places before and after the batches that were last fetched.
        self._places: dict[int, FeedPlace] = {}
        self._rng_is_restored = False

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataset, Dataset):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        if self.get_sp_size() > 1:
            raise InvalidArgumentError("Sequence parallelism needs torch's own loader. Use context parallelism.")
        if self.args.dataloader_num_workers:
            warn("dataloader_num_workers has no effect on a Dataset. Give its maps num_parallel_calls, and prefetch().")
        ranks = data_ranks(self.accelerator, self.get_tp_size() * self.get_cp_size())
        training = kwargs.get("is_training", False)
        ending = Ending.SHORTEST if training else Ending.LONGEST
        if self._batched:
            used_columns = self._get_collator_with_removed_columns(itemgetter(0), description)
            feed = Feed(dataset, ranks, ending, None, lambda batch: as_tensors(used_columns([batch])))
        else:
            collate = self._get_collator_with_removed_columns(self.data_collator, description)
            feed = Feed(dataset, ranks, ending, batch_size, collate, training and self.args.dataloader_drop_last)
        return AcceleratedLoader(self.accelerator, feed, batch_size)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As in `transformers.Trainer`. It notes the loader that is trained on."""
        self._training = dataloader if isinstance(dataloader, AcceleratedLoader) else None
        self._places, self._rng_is_restored = {}, False
        if self._training is None and isinstance(self.train_dataset, Dataset):
            raise InvalidArgumentError(
                "get_train_dataloader has replaced the Dataset's loader, so its place could not be saved. Change the "
                "batches with Dataset.map or data_collator instead."
            )
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, num_epochs: int, checkpoint: str | None, trial: Any
    ) -> Any:
        counted = super()._init_training_state(max_steps, steps_per_epoch, num_epochs, checkpoint, trial)
        if (loader := self._training) is None or checkpoint is None or self.args.ignore_data_skip:
            return counted
        if not os.path.exists(path := os.path.join(checkpoint, _STATE_FILE)):
            raise CheckpointError(
                f"{path} is missing, so the place in the data is unknown. Set ignore_data_skip=True to start the "
                "epoch again."
            )
        saved, rows = read_state(path), self.get_total_train_batch_size(self.args)
        loader.load_state_dict(saved["train"])
        self._places = {self.state.global_step: loader.place}
        if saved["rows_per_step"] != rows:
            warn(
                f"A step had {saved['rows_per_step']} rows, and now has {rows}. The data goes on from its place, but "
                "the Trainer's schedule and its end count steps. Change the batch size or the accumulation to match."
            )
        # The Trainer takes this many from the epoch's length, in whole steps.
        accumulation = self.args.gradient_accumulation_steps
        done = loader.feed.steps_before(loader.place) // accumulation
        return loader.epoch, accumulation * (done if loader.feed.is_sized() else min(done, self.state.global_step))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """As in `transformers.Trainer`. A `Dataset` is at its place already, and skips nothing."""
        return dataloader if dataloader is self._training else super().get_resumed_dataloader(dataloader, num_batches)

    def _run_epoch(self, **kwargs: Any) -> Any:
        if self._training is not None and kwargs["epoch"] == kwargs["epochs_trained"]:
            # The Trainer would do this after collating the first batches, and a collator may draw, as for masking.
            self._load_rng_state(kwargs["resume_from_checkpoint"])
            self._rng_is_restored = True
        return super()._run_epoch(**kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._rng_is_restored:
            super()._load_rng_state(checkpoint)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """As in `transformers.Trainer`. These batches count as trained on once the optimizer has stepped."""
        if (loader := self._training) is None:
            return super().get_batch_samples(*args, **kwargs)
        before, samples = loader.place, super().get_batch_samples(*args, **kwargs)
        self._places = {self.state.global_step: before, self.state.global_step + 1: loader.place}
        return samples

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (loader := self._training) is not None:
            place = self._places.get(self.state.global_step, loader.place)
            state = loader.feed.saved(loader.feed.end_of(place) if self.control.should_epoch_stop else place)
            if self.args.should_save:
                folder = os.path.join(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
                os.makedirs(folder, exist_ok=True)
                fields = {"train": state, "rows_per_step": self.get_total_train_batch_size(self.args)}
                write_state(os.path.join(folder, _STATE_FILE), fields)
        super()._save_checkpoint(model, trial)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """As in `transformers.Trainer`. Each row of a `Dataset` counts once, and predictions are in its order."""
        if not isinstance(dataloader, AcceleratedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual: Any = self.gather_function  # type: ignore[has-type]
        self.gather_function = partial(
            dataloader.gather_rows, use_gather_object=self.args.eval_use_gather_object, interleave=not self._batched
        )
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = usual
