"""A `Dataset` as an `IterableDataset`, for torch's own loader and its workers."""

from __future__ import annotations

import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import finalize

from torch.utils.data import IterableDataset, get_worker_info

from feedline._dataset import Dataset
from feedline._loader.nodes import seeded_iterator
from feedline._operators.shard import Shard
from feedline.formats.arguments import integer
from feedline.iterators.plans.nodes import Node, node, unseeded_tokens
from feedline.iterators.plans.random_keys import derive_key, draw_entropy

_WORD = struct.Struct("<Q")
# Marks the word that holds the first epoch.
_START = 1 << 63


class TorchIterable(IterableDataset[Any]):
    """Each pass is a new epoch, in which worker w of n gives elements w, w + n and so on."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset
        self._seed = draw_entropy()
        self._epochs = _EpochLog(dataset._epoch or 0)
        self._passes = 0
        # For our own loader, which runs `dataset` itself.
        self.chosen_epoch: int | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`."""
        self.chosen_epoch = integer("epoch", epoch, 0)
        self._epochs.restart(self.chosen_epoch)

    def __iter__(self) -> Iterator[Any]:
        worker, plan = get_worker_info(), self.dataset._plan
        if worker is None:
            return seeded_iterator(plan, self._epochs.epoch_of(draw_entropy()), self._seed)
        # The workers of one pass share a base seed. Persistent ones keep theirs, and count their passes.
        self._passes += 1
        epoch = self._epochs.epoch_of(derive_key(worker.seed - worker.id, self._passes))
        return self._share(plan, epoch, worker.num_workers, worker.id)

    def _share(self, plan: Node, epoch: int, workers: int, number: int) -> Iterator[Any]:
        return seeded_iterator(_WorkersShare(plan, workers, number, False), epoch, self._seed)


class _EpochLog:
    """Numbers the passes, which happen in copies of the dataset that never report back to the original.

    A file holds the first epoch, and then a token from every worker of every pass. Appending is atomic, so all the
    workers of a pass find their token at the same place, with no lock.
    """

    def __init__(self, first_epoch: int) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="feedline-epochs-")
        os.close(descriptor)
        finalize(self, _remove, self._path, os.getpid())
        self.restart(first_epoch)

    def restart(self, epoch: int) -> None:
        with open(self._path, "wb") as file:
            file.write(_WORD.pack(_START | epoch))

    def has_passes(self) -> bool:
        """Since the last `restart`."""
        return os.path.exists(self._path) and os.path.getsize(self._path) > _WORD.size

    def epoch_of(self, token: int) -> int:
        token &= _START - 1
        with open(self._path, "a+b", 0) as file:
            file.write(_WORD.pack(token))
            file.seek(0)
            words = [word for (word,) in _WORD.iter_unpack(file.readall())]
        # A copy that outlives the original, or is on another machine, finds no file and counts from 0.
        first_epoch = words.pop(0) - _START if words[0] >= _START else 0
        return int(first_epoch) + list(dict.fromkeys(words)).index(token)


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(FileNotFoundError):
            os.remove(path)


@node
class _WorkersShare(Shard):
    """A shard that may follow an unseeded shuffle, because all the workers are given one seed for those."""

    def __post_init__(self) -> None:
        pass

    def check_child(self, child: Node) -> None:
        """An unseeded shuffle that never reshuffles draws its seed where it is built: for a child, in the worker."""
        if any(token.pinned for token in unseeded_tokens(child)):
            super().check_child(child)
