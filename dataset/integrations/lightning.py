"""For Lightning: a `DataModule` whose place is saved in the trainer's checkpoints."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from feedline.formats.arguments import require

if TYPE_CHECKING:
    import lightning
else:
    lightning = require("lightning", "lightning")

from feedline._dataset import Dataset
from feedline._operators.order_checks import warn
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.integrations._feed import Ending, Feed, FeedPlace, check_arguments
from feedline.integrations._ranks import DataRanks

__all__ = ["DataModule"]


class DataModule(lightning.LightningDataModule):  # type: ignore[misc]
    """Datasets for `Trainer.fit(model, datamodule)`, sharded over the ranks, and resumed at the last batch trained on.

    Args:
        train: The examples to train on. Epoch e is `train.with_epoch(e)`.
        val: The examples to validate on, each of which is seen once.
        test: The examples for `Trainer.test`.
        batch_size: For each device, or None if the datasets batch already.
        collate_fn: Makes a batch from a list of examples. Without it they are stacked, and numbers become tensors.

    Raises:
        InvalidArgumentError: If a dataset is not a `Dataset` or, from `fit`, has a `shard` that does not match.
        CheckpointError: From `fit`, if the checkpoint is of another pipeline.

    >>> from feedline.integrations.lightning import DataModule
    >>> data = DataModule(fl.Dataset.range(6), batch_size=4)
    >>> list(data.train_dataloader())
    [tensor([0, 1, 2, 3]), tensor([4, 5])]
    """

    def __init__(
        self,
        train: Dataset[Any],
        val: Dataset[Any] | None = None,
        test: Dataset[Any] | None = None,
        *,
        batch_size: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        check_arguments(train, batch_size, collate_fn, "train")
        for name, dataset in (("val", val), ("test", test)):
            hook = f"{name}_dataloader"
            if dataset is not None:
                check_arguments(dataset, None, None, name)
            elif getattr(type(self), hook) is getattr(DataModule, hook):
                # Lightning takes a hook that is not its own to mean that there is such data.
                setattr(self, hook, partial(getattr(lightning.LightningDataModule, hook), self))
        self.train, self.val, self.test = train, val, test
        self.batch_size, self.collate_fn = batch_size, collate_fn
        self._training: _TrainingLoader | None = None
        self._made_for: tuple[Any, ...] = ()
        # A loaded state and the trainer that loaded it, until its first epoch begins.
        self._loaded: tuple[dict[str, Any], Any] | None = None

    def train_dataloader(self) -> Any:
        """The rank's batches of `train`. Iterating over them yourself does not move the trainer's place."""
        if self.trainer is None:
            return self._loader(self.train, Ending.SHORTEST)
        made_for = (self.trainer, self.train, self.batch_size, self.collate_fn)
        if made_for != self._made_for:
            self._training, self._made_for = _TrainingLoader(self, self._feed(self.train, Ending.SHORTEST)), made_for
        return self._training

    def val_dataloader(self) -> Any:
        """The rank's batches of `val`. The ranks together have each row once."""
        return self._loader(self.val, Ending.OWN)

    def test_dataloader(self) -> Any:
        """The rank's batches of `test`. The ranks together have each row once."""
        return self._loader(self.test, Ending.OWN)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch trained on, for all ranks. Lightning calls it on each when it saves."""
        return self._pending_state() or {"train": None if self._training is None else self._training.saved()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Training goes on from that place. Lightning calls it for `fit(ckpt_path=...)`."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            self._loaded = state_dict, self.trainer

    def _pending_state(self) -> dict[str, Any] | None:
        return self._loaded[0] if self._loaded and self._loaded[1] in (None, self.trainer) else None

    def _feed(self, dataset: Any, ending: Ending) -> Feed:
        sampling = None if self.trainer is None else self.trainer.distributed_sampler_kwargs
        ranks = DataRanks(sampling["num_replicas"], sampling["rank"]) if sampling else DataRanks()
        return Feed(dataset, ranks, ending, self.batch_size, self.collate_fn)

    def _loader(self, dataset: Any, ending: Ending) -> _Loader:
        return _Loader(self._feed(dataset, ending), self.trainer)


class _Loader:
    """No torch `DataLoader`, which Lightning would build again around a `DistributedSampler`."""

    # Lightning reads it from whatever has a `sampler`.
    batch_sampler = None

    def __init__(self, feed: Feed, trainer: Any) -> None:
        self._feed, self._trainer = feed, trainer

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[Any]:
        return (step.batch for step in self._feed.steps(self._feed.start_of(0), alone=True))

    @property
    def sampler(self) -> _Loader:
        """Lightning calls its `set_epoch` before each epoch, once all of a checkpoint is restored."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if self._trainer is None:
            raise FailedPreconditionError(
                "This loader was made before its DataModule had a trainer, so it is neither sharded nor saved. Pass "
                "the DataModule itself: trainer.fit(model, datamodule=data)."
            )


class _TrainingLoader(_Loader):
    """Follows the fit loop, which starts iterating before it has restored its counters, and may read a batch ahead."""

    def __init__(self, module: DataModule, feed: Feed) -> None:
        super().__init__(feed, module.trainer)
        self._module, self._loop = module, module.trainer.fit_loop
        # The last few places, by the number of batches that Lightning has processed when it gets there.
        self._places: dict[int, FeedPlace] = {}
        self._start: FeedPlace | None = None
        self._asked_too_early = False

    @property
    def _progress(self) -> Any:
        return self._loop.epoch_loop.batch_progress

    def saved(self) -> dict[str, Any] | None:
        return self._feed.saved(self._trained()) if self._places else None

    def set_epoch(self, epoch: int) -> None:
        if "dataloader_iter" in inspect.signature(self._trainer.lightning_module.training_step).parameters:
            raise InvalidArgumentError(
                "A training_step that takes dataloader_iter hides which batches were trained on, so the place could "
                "not be saved. Let it take a batch."
            )
        place, progress, loop = self._next_place(epoch), self._progress, self._loop
        self._places = {progress.total.processed: place}
        asked, self._asked_too_early = self._asked_too_early, False
        if progress.is_last_batch and loop.restarted_mid_epoch and not loop.epoch_loop.restarted_on_train_batch_end:
            # Saved after an epoch's last batch. Lightning enters that epoch again, only to run its closing hooks.
            self._start = None
            return
        self._start = place
        # Lightning's count decides where the epoch ends. It is off after a last batch, or on other ranks.
        self._count_as_done(self._feed.steps_before(place))
        progress.is_last_batch = False
        if asked:
            iter(loop._data_fetcher)

    def __iter__(self) -> Iterator[Any]:
        feed, start, fetcher = self._feed, self._start, self._loop._data_fetcher
        if not self._lightning_is_asking():
            yield from (step.batch for step in feed.steps(feed.start_of(start.epoch if start else 0), alone=True))
        elif start is None:
            self._asked_too_early = True
        else:
            count = before = self._progress.total.processed
            for count, step in enumerate(feed.steps(start), before + 1):
                self._places[count] = step.after
                self._places.pop(count - 3, None)
                if step.last and fetcher.length is not None and feed.is_sized():
                    # Lightning validates, and steps on a short accumulation, only at the batch that it counts as last.
                    fetcher.fetched = fetcher.length - 1
                    self._count_as_done(fetcher.fetched)
                yield step.batch
            if count == before:
                # What was left of a restored epoch was too little for this many ranks.
                self._places[count] = feed.end_of(start)

    def _lightning_is_asking(self) -> bool:
        """A callback may be looking at a few batches instead. Then the generator that is running is not the loop's."""
        iteration = getattr(self._loop._combined_loader, "_iterator", None)
        return any(getattr(each, "gi_running", False) for each in getattr(iteration, "iterators", ()))

    def _next_place(self, epoch: int) -> FeedPlace:
        state, self._module._loaded = self._module._pending_state(), None
        if state is not None and state["train"] is not None:
            return self._feed.restored(state["train"])
        if state is None and self._places:
            return self._trained()
        if self._loop.restarted_mid_epoch and self._progress.current.processed:
            warn(
                f"The checkpoint has no state for {type(self._module).__qualname__}, so its epoch starts again. "
                "Lightning saves a DataModule under the name of its class."
            )
        return self._feed.start_of(epoch)

    def _trained(self) -> FeedPlace:
        progress = self._progress
        place = self._places[progress.total.processed]
        # `limit_train_batches` ends an epoch for good. After `max_steps`, the rest of it is still to come.
        ended = progress.is_last_batch and progress.current.processed == progress.current.ready
        return self._feed.end_of(place) if ended else place

    def _count_as_done(self, batches: int) -> None:
        self._progress.current.increment_by(batches - self._progress.current.processed)
