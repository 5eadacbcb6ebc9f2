"""Iterators that start, and start again, when an initializer is called."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from feedline.formats.errors import CheckpointError, FailedPreconditionError, InvalidArgumentError
from feedline.formats.storage.urls import holds_secret
from feedline.iterators.checkpoints.json_values import decode_value, encode_value
from feedline.iterators.checkpoints.state import State
from feedline.iterators.iterator import Iterator, T_co
from feedline.iterators.plans.nodes import Node, pinned_seeds
from feedline.iterators.plans.placeholders import Feeds, bind, placeholders_of
from feedline.iterators.plans.random_keys import derive_key, draw_entropy
from feedline.iterators.plans.specs import spec_difference
from feedline.iterators.program import Program
from feedline.iterators.run import Run


class _Target:
    """One initializer's dataset, and what it remembers between calls."""

    def __init__(self, plan: Node, first_epoch: int) -> None:
        self.plan = plan
        self.next_epoch = first_epoch
        self.holders = placeholders_of(plan)
        self.feeds: Feeds = {}
        # The seeds drawn when the dataset was built. A restore replaces them, for later epochs too.
        self.pinned = pinned_seeds(plan)


class _Initialized(Iterator[T_co]):
    def __init__(self) -> None:
        super().__init__()
        self._targets: list[_Target] = []
        self._active: int | None = None
        self._entropy = draw_entropy()
        self._saved_feeds: list[Any] = []
        self._publish()

    def next_epoch(self) -> None:
        with self._lock:
            super().next_epoch()
            assert self._active is not None
            self._targets[self._active].next_epoch = self.epoch + 1
            self._publish()

    def _initialize(self, number: int, feed_dict: Feeds | None) -> None:
        with self._lock:
            target, feeds = self._targets[number], {} if feed_dict is None else feed_dict
            program = Program(bind(target.plan, feeds), derive_key(self._entropy, number) >> 16, target.pinned)
            self._check(program.plan if target.holders else None)
            self._adopt(Run(program, target.next_epoch))
            target.next_epoch += 1
            target.feeds, self._active = dict(feeds), number
            self._saved_feeds = [_saved_feed(feeds[holder]) for holder in target.holders]
            self._publish()

    def _check(self, plan: Node | None) -> None:
        """Raises if this iterator cannot run a plan that has just been fed."""

    def _fields(self) -> State:
        run, own = self._published
        if run is None:
            return dict.fromkeys(("epoch", "cursor", "pipeline", "seeds")) | own
        return {"cursor": run.cursor()} | run.fixed_fields() | own

    def _publish(self) -> None:
        """Called last in every change, so that a save in the middle of one gives the state before it."""
        own: State = {
            "active": self._active,
            "entropy": self._entropy,
            "feeds": self._saved_feeds,
            "initializers": [[target.next_epoch, *target.pinned] for target in self._targets],
        }
        self._published = self._run, own

    def _prepare(self, fields: State) -> Callable[[], None]:
        saved, active = fields["initializers"], fields["active"]
        shapes = [1 + len(target.pinned) for target in self._targets]
        if [len(entry) for entry in saved] != shapes[: len(saved)]:
            raise CheckpointError(
                f"The checkpoint is of {len(saved)} initializers that differ from this iterator's {len(shapes)}. "
                "Make the same initializers, in the same order, before restoring."
            )
        run, feeds = None, {}
        if active is not None:
            feeds = _restored_feeds(self._targets[active], fields["feeds"])
            try:
                plan = bind(self._targets[active].plan, feeds)
            except InvalidArgumentError as error:
                raise CheckpointError(f"The checkpoint's feeds do not suit this pipeline: {error}") from error
            run = Run.restored(plan, fields)

        def commit() -> None:
            self._adopt(run)
            self._active, self._entropy, self._saved_feeds = active, fields["entropy"], fields["feeds"]
            for target, (next_epoch, *pinned) in zip(self._targets, saved, strict=False):
                target.next_epoch, target.pinned = next_epoch, pinned
            if active is not None:
                self._targets[active].feeds = feeds
            self._publish()

        return commit


class InitializableIterator(_Initialized[T_co]):
    _kind = "initializable iterator"

    def __init__(self, plan: Node, first_epoch: int) -> None:
        super().__init__()
        self._targets.append(_Target(plan, first_epoch))
        self._publish()

    @property
    def element_spec(self) -> Any:
        return self._targets[0].plan.spec() if self._run is None else super().element_spec

    def initialize(self, feed_dict: Feeds | None = None) -> None:
        """Starts from the beginning, as a new epoch.

        Args:
            feed_dict: A value for each of the dataset's placeholders.

        Raises:
            InvalidArgumentError: A value is missing, or does not fit its placeholder.
        """
        self._initialize(0, feed_dict)

    initializer = initialize


class ReinitializableIterator(_Initialized[T_co]):
    _kind = "reinitializable iterator"

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self._spec = spec

    @property
    def element_spec(self) -> Any:
        return self._spec

    def make_initializer(self, dataset: Any) -> Callable[..., None]:
        """Makes a function that points this iterator at the start of a dataset.

        Each such function counts its own epochs, so make it once and call it in every epoch.

        Args:
            dataset: A dataset of this iterator's structure.

        Returns:
            The function. It takes a `feed_dict` for the dataset's placeholders.

        Raises:
            InvalidArgumentError: The dataset has another structure.
        """
        if not isinstance(getattr(dataset, "_plan", None), Node):
            raise InvalidArgumentError(f"make_initializer takes a Dataset, not {type(dataset).__name__}")
        self._check(dataset._plan)
        with self._lock:
            number = len(self._targets)
            self._targets.append(_Target(dataset._plan, dataset._epoch or 0))
            self._publish()

        def initializer(feed_dict: Feeds | None = None) -> None:
            self._initialize(number, feed_dict)

        return initializer

    def _check(self, plan: Node | None) -> None:
        # An empty dataset fits any structure, and one that waits for feeds is checked when it has them.
        with suppress(FailedPreconditionError):
            if plan is not None and (difference := spec_difference(self._spec, plan.spec())):
                raise InvalidArgumentError(f"The dataset does not have the iterator's structure: its {difference}")


def _saved_feed(value: Any) -> Any:
    """Scalars, strings and lists of them are saved. A checkpoint never holds arrays, or URLs with credentials."""
    is_list = isinstance(value, list | tuple)
    items = list(map(_plain, value if is_list else [value]))
    if not all(map(_may_be_saved, items)):
        return ["unsaved"]
    return ["value", encode_value(items if is_list else items[0], "A feed")]


def _plain(item: Any) -> Any:
    if isinstance(item, Enum) and isinstance(item, int | float):
        return item.value
    return os.fspath(item) if isinstance(item, os.PathLike) else item


def _may_be_saved(item: Any) -> bool:
    if isinstance(item, str):
        return not holds_secret(item)
    return isinstance(item, int | float | bytes | np.generic) or (isinstance(item, np.ndarray) and not item.ndim)


def _restored_feeds(target: _Target, saved: list[Any]) -> dict[Any, Any]:
    if len(saved) != len(target.holders):
        raise CheckpointError(f"The checkpoint has {len(saved)} feeds, and this pipeline {len(target.holders)}.")
    feeds = {}
    for holder, (tag, *value) in zip(target.holders, saved, strict=True):
        if tag == "unsaved" and holder not in target.feeds:
            raise CheckpointError(
                f"{holder} was fed an array or a secret, which no checkpoint holds. "
                "Initialize with it again, then restore."
            )
        feeds[holder] = target.feeds[holder] if tag == "unsaved" else decode_value(value[0])
    return feeds
