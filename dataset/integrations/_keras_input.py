"""A dataset's epochs, in the form that Keras reads on each backend."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from keras.src.trainers.data_adapters import data_adapter_utils as conversion
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from feedline._dataset import Dataset
from feedline._operators.order_checks import warn
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.integrations._keras_calls import KerasCall, current_call
from feedline.integrations._keras_ranks import current_ranks, each_row_once
from feedline.integrations._ranks import sharded_once
from feedline.iterators.checkpoints.state import State
from feedline.iterators.one_shot import OneShotIterator, start_run
from feedline.iterators.plans.kinds import refreshed
from feedline.iterators.plans.nodes import INFINITE, Node, checked_length, random_stages
from feedline.iterators.program import Program
from feedline.iterators.run import Run

# TensorFlow takes the sizes that so many batches agree on to be fixed.
_SIGNATURE_BATCHES = 8
# With their number, if it is known.
_Batches = tuple[Iterator[Any], int | None]


class KerasEpoch:
    """The batches of one epoch, from `first_step` on. Keras may read further than it has trained."""

    def __init__(self, iterator: OneShotIterator[Any], number: int, first_step: int = 0) -> None:
        self.iterator, self.number, self.first_step = iterator, number, first_step
        self.given, self.exhausted = 0, False
        self.bookmarks: deque[tuple[int, Callable[[], State]]] | None = None

    def batches(self, steps: int | None, length: int | None) -> Iterator[Any]:
        with self.iterator:
            for batch in islice(self.iterator, None if steps is None else max(0, steps - self.first_step)):
                self.given += 1
                if self.bookmarks is not None:
                    self.bookmarks.append((self.given, self.iterator._bookmark()))
                # Keras does not ask for more than it was promised, and `assert_cardinality` must see the end.
                if self.given == length:
                    self.exhausted = steps is not None or next(self.iterator, None) is None
                yield batch
        count, self.exhausted = self.first_step + self.given, True
        if count < (steps or 1):
            raise FailedPreconditionError(
                f"The dataset ended after {count} batches"
                + (f", and steps is {steps}. Lower it, or repeat()." if steps else ".")
            )


class KerasInput(DataAdapter):  # type: ignore[misc]
    batch_size = None

    def __init__(self, ds: Dataset[Any], steps: int | None) -> None:
        self.ranks, self.steps, self._first_epoch = current_ranks(), steps, ds._epoch or 0
        self._dataset, plan, self._even = ds, ds._plan, self.ranks.data.size == 1
        if self.ranks.shards:
            plan, self._even = sharded_once(plan, self.ranks.data, drop_remainder=True)
        # One for all epochs, so that what is unseeded goes on after a restore as it would have.
        self.program: Program = start_run(plan, self._first_epoch).program
        # A checkpoint sets these: the epoch that it has restored, and what it wants to be told of each that begins.
        self.restored: KerasEpoch | None = None
        self.on_training: Callable[[KerasEpoch], None] | None = None
        self._batches: Iterator[Any] | None = None

    @property
    def num_batches(self) -> int | None:
        return self._batches_in(self.program)

    def opened(self, epoch: int) -> OneShotIterator[Any]:
        return OneShotIterator(Run(self.program, self._first_epoch + epoch))

    def on_epoch_begin(self) -> None:
        call = current_call()
        if current_ranks() != self.ranks:
            raise FailedPreconditionError(
                "The processes that Keras runs on have changed since keras.dataset(ds) was called, so its sharding is "
                "wrong. Call it after set_distribution or init_process_group."
            )
        if not self.steps and not call.loop.steps_per_epoch and _length(self.program.plan) == INFINITE:
            raise InvalidArgumentError("The dataset is endless, so say what an epoch is: keras.dataset(ds, steps).")
        if call.epoch is not None:
            self._batches, length = self._training(call.epoch)
        elif self.ranks.data.size == 1:
            self._batches, length = self._first_pass(self.program)
        else:
            self._batches, length = self._first_pass_of_many(call)
        # Keras would hold every epoch to the length of the first, which may be short or resumed.
        call.loop._num_batches = length

    def get_numpy_iterator(self) -> Any:
        return conversion.get_numpy_iterator(self._batches)

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        # This backend probes without beginning an epoch.
        begun, self._batches = self._batches, None
        batches = conversion.get_jax_iterator(begun or self._probe())
        return conversion.super_batch_iterator(batches, super_batch) if super_batch else batches

    def get_torch_dataloader(self) -> Any:
        return conversion.get_torch_dataloader(self._batches)

    def get_tf_dataset(self) -> Any:
        from keras.src.utils.module_utils import tensorflow

        first = islice(conversion.get_numpy_iterator(self._probe()), _SIGNATURE_BATCHES)
        signature = conversion.get_tensor_spec(list(first))
        return tensorflow.data.Dataset.from_generator(self.get_numpy_iterator, output_signature=signature)

    def _probe(self) -> Iterator[Any]:
        return KerasEpoch(self.opened(0), 0).batches(None, None)

    def _training(self, number: int) -> _Batches:
        self._refuse_unequal_epochs()
        if number == 1:
            self._warn_if_epochs_repeat()
        restored, self.restored = self.restored, None
        if restored is not None and restored.number == number:
            epoch, length = restored, self.steps and self.steps - restored.first_step
        else:
            epoch, length = KerasEpoch(self.opened(number), number), self.num_batches
        if self.on_training is not None:
            self.on_training(epoch)
        return epoch.batches(self.steps, length), length

    def _first_pass(self, program: Program) -> _Batches:
        epoch, length = KerasEpoch(OneShotIterator(Run(program, self._first_epoch)), 0), self._batches_in(program)
        return epoch.batches(self.steps, length), length

    def _first_pass_of_many(self, call: KerasCall) -> _Batches:
        (data, shards, joins, _), plan = self.ranks, self._dataset._plan
        if not joins and call.name != "evaluate":
            # Keras does not collect predictions from other processes.
            return self._first_pass(start_run(plan, self._first_epoch).program)
        if shards and not self.steps:
            if not joins and call.loop.steps_per_execution == 1:
                return each_row_once(self._dataset, data, call.model), None
            if call.name != "fit" and ((length := _length(plan)) < 0 or length % data.size):
                warn(
                    f"A step takes a batch from each of the {data.size} processes, so the last few may be left out. "
                    f"For every row to count, make the number of batches a known multiple of {data.size}."
                )
        self._refuse_unequal_epochs()
        return self._first_pass(self.program)

    def _batches_in(self, program: Program) -> int | None:
        count = self.steps or _length(program.plan)
        return count if count > 0 else None

    def _refuse_unequal_epochs(self) -> None:
        if not self._even and not self.steps:
            raise InvalidArgumentError(
                f"The {self.ranks.data.size} processes may have unequally many batches, and would then wait for each "
                "other for ever. Say how many each takes, with keras.dataset(ds, steps), or leave shard out and "
                "repeat() inside any lanes."
            )

    def _warn_if_epochs_repeat(self) -> None:
        is_cut = self.steps and not 0 <= _length(self.program.plan) <= self.steps
        if is_cut and not any(drawn.reorders and drawn.varies for _, drawn in random_stages(self.program.plan)):
            warn(
                f"Each epoch starts the dataset again, and nothing in it shuffles, so all epochs are the same "
                f"{self.steps} batches. Add a shuffle, or train for one long epoch."
            )


def _length(plan: Node) -> int:
    return checked_length(refreshed(plan))
