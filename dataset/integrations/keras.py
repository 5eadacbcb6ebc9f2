"""For Keras 3, on any backend: a dataset for `fit`, `evaluate` and `predict`, and a callback that resumes `fit`."""

from __future__ import annotations

import re
from collections import deque
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from feedline.formats.arguments import require

if TYPE_CHECKING:
    import keras
else:
    keras = require("keras", "keras")

from feedline._dataset import Dataset
from feedline.formats.arguments import integer
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.storage.files import path_text
from feedline.integrations._keras_input import KerasEpoch, KerasInput
from feedline.iterators.checkpoints.folders import SavedSteps
from feedline.iterators.checkpoints.state import State
from feedline.iterators.saver import Saver

__all__ = ["Checkpoint", "dataset"]

_WEIGHTS = re.compile(r"feedline-(\d+)\.weights\.h5")


def dataset(ds: Dataset[Any], steps: int | None = None) -> KerasInput:
    """The batches of `ds` in a form that Keras reads. On several processes, they are dealt out among them.

    Epoch e of `fit` is `ds.with_epoch(e)`, in order, whatever `shuffle=` says. Other calls read epoch 0.

    Args:
        ds: Batches of `inputs`, `(inputs, targets)` or `(inputs, targets, weights)`.
        steps: Makes an epoch the first `steps` batches. It takes the place of `fit(steps_per_epoch=)`.

    Returns:
        An input for `fit`, `evaluate`, `predict` and `validation_data`.

    Raises:
        InvalidArgumentError: If `ds` is not a `Dataset`, or has a `shard` that does not match the processes.

    >>> import keras
    >>> from feedline.integrations.keras import dataset
    >>> rows = fl.Dataset.from_tensor_slices(np.ones((10, 3), np.float32))
    >>> keras.Sequential([keras.layers.Dense(1)]).predict(dataset(rows.batch(4)), verbose=0).shape
    (10, 1)
    """
    if not isinstance(ds, Dataset):
        raise InvalidArgumentError(f"dataset takes a feedline Dataset of batches, not a {type(ds).__name__}")
    return KerasInput(ds, None if steps is None else integer("steps", steps, 1))


class Checkpoint(keras.callbacks.Callback):  # type: ignore[misc]
    """Saves the weights, the optimizer and the place in the data together, and resumes `fit` from the last save.

    It saves after each epoch, and when a callback stops training.

    Args:
        dataset: The result of `keras.dataset`, and the same object that `fit` is given.
        directory: A local or mounted folder, shared by all processes. Only the last checkpoint is kept.
        save_freq: A number, to save after every so many batches too.

    Raises:
        InvalidArgumentError: If the model is split among several processes.
        CheckpointError: From `fit`, if the checkpoint is of another pipeline.

    >>> import keras, tempfile
    >>> from feedline.integrations.keras import Checkpoint, dataset
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> x = np.ones((10, 1), np.float32)
    >>> train = dataset(fl.Dataset.from_tensor_slices((x, x)).batch(4))
    >>> saving = Checkpoint(train, tempfile.mkdtemp())
    >>> [model.fit(train, epochs=epochs, callbacks=[saving], verbose=0).epoch for epochs in (2, 3)]
    [[0, 1], [2]]
    """

    def __init__(
        self, dataset: KerasInput, directory: str | PathLike[str], *, save_freq: int | Literal["epoch"] = "epoch"
    ) -> None:
        super().__init__()
        if not isinstance(dataset, KerasInput):
            raise InvalidArgumentError(
                f"Checkpoint takes what keras.dataset(ds) returns, not a {type(dataset).__name__}. Give fit the same."
            )
        if "://" in path_text(directory):
            raise InvalidArgumentError("Keras writes weights to a local or mounted folder, so directory must be one")
        if dataset.ranks.splits_model:
            raise InvalidArgumentError(
                "Checkpoint needs each process to hold the whole model. Under ModelParallel, save the model yourself "
                "after each epoch, and resume with fit(initial_epoch=), which the dataset follows."
            )
        self._input, self._directory = dataset, Path(directory)
        self._every = None if save_freq == "epoch" else integer("save_freq", save_freq, 1)
        self._data, self._training = _Held(), _Held()
        size, self._rank = dataset.ranks.data
        saveables = {"data": self._data, "training": self._training}
        self._saver = Saver(saveables, max_to_keep=1, rank=self._rank, num_ranks=size)

    def on_train_begin(self, logs: Any = None) -> None:
        """Restores the last checkpoint, if there is one."""
        self._epoch: KerasEpoch | None = None
        self._input.on_training, self._input.restored = self._follow, None
        self._step = self._saved_step = self._saver.restore(self._directory) or 0
        if not self._step:
            return
        model, training = self.model, self._training.state
        number = self._restore_data(training["epoch"], training["step"])
        if not model.built:
            raise CheckpointError("The model must be built to be restored. Give it a keras.Input, or call it once.")
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(self._weights(self._step))
        for variable, value in zip(_seed_states(model), training["seeds"], strict=True):
            variable.assign(np.array(value, variable.dtype))
        model._initial_epoch = number

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Notes the place after this batch, and saves if that is due."""
        if self._epoch is None or not self._epoch.bookmarks:
            raise InvalidArgumentError("fit is not reading this Checkpoint's dataset. Give both the same object.")
        # With `steps_per_execution`, `batch` is the last of several, and may lie past the end.
        while self._epoch.bookmarks and self._epoch.bookmarks[0][0] <= batch + 1:
            self._trained, self._bookmark = self._epoch.bookmarks.popleft()
            self._step += 1
        if self._every is not None and self._step // self._every > self._saved_step // self._every:
            self._save(self._epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Saves. Keras also calls this when training is stopped in the middle of an epoch."""
        if self._epoch is not None and self._step > self._saved_step:
            self._save(self._epoch)

    def on_train_end(self, logs: Any = None) -> None:
        """Leaves the model and the dataset fit for another `fit`."""
        self._input.on_training = self._input.restored = self.model._initial_epoch = None

    def _follow(self, epoch: KerasEpoch) -> None:
        self._epoch, epoch.bookmarks = epoch, deque()

    def _save(self, epoch: KerasEpoch) -> None:
        """The state is written last, so a checkpoint is whole or absent."""
        model = self.model
        if epoch.exhausted and self._trained == epoch.given:
            number, step, self._data.state = epoch.number + 1, 0, self._input.opened(epoch.number + 1).state_dict()
        else:
            number, step, self._data.state = epoch.number, epoch.first_step + self._trained, self._bookmark()
        seeds = [variable.numpy().tolist() for variable in _seed_states(model)]
        self._training.state = {"epoch": number, "step": step, "seeds": seeds}
        if self._rank == 0:
            self._directory.mkdir(parents=True, exist_ok=True)
            model.save_weights(self._weights(self._step))
        self._saver.save(self._directory, self._step)
        self._saved_step = self._step
        if self._rank == 0:
            self._remove_old_weights()

    def _remove_old_weights(self) -> None:
        """Other processes may not have saved this step yet, and then the one before is still needed."""
        whole = max((saved.step for saved in SavedSteps(self._directory).whole), default=0)
        for path in self._directory.iterdir():
            if (named := _WEIGHTS.fullmatch(path.name)) and int(named[1]) not in (whole, self._step):
                path.unlink()

    def _restore_data(self, number: int, step: int) -> int:
        """Returns the epoch to go on with. Keras cannot run one that has no batch left."""
        source, iterator = self._input, self._input.opened(number)
        iterator.load_state_dict(self._data.state)
        source.program = iterator._running().program
        if step and (step >= (source.steps or np.inf) or not iterator._running().refill()):
            iterator.close()
            return number + 1
        source.restored = KerasEpoch(iterator, number, step)
        return number

    def _weights(self, step: int) -> Path:
        return self._directory / f"feedline-{step}.weights.h5"


class _Held:
    """A state on its way to or from a `Saver`."""

    def __init__(self) -> None:
        self.state: State = {}

    def state_dict(self) -> State:
        return self.state

    def load_state_dict(self, state: State) -> None:
        self.state = state


def _seed_states(model: Any) -> list[Any]:
    """Those of dropout and its like, which a file of weights leaves out."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
