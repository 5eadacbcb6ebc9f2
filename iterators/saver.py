"""Numbered checkpoints of several objects in one folder, from one rank or many."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar

from feedline.formats.arguments import integer
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.storage.background import map_in_parallel
from feedline.formats.storage.files import base_name, folder_of, is_file, is_remote, make_folder, path_text, remove_file
from feedline.formats.storage.urls import is_web
from feedline.iterators.checkpoints.folders import SavedStep, SavedSteps, could_be_listed, parsed_name, run_name
from feedline.iterators.checkpoints.merging import merged_parts
from feedline.iterators.checkpoints.ranks import Rank
from feedline.iterators.checkpoints.state import PathArgument, State, is_state, read_state, seal, unseal, write_state
from feedline.iterators.iterator import Iterator


class Saveable(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_Saveable = TypeVar("_Saveable", bound=Saveable)


class Saver:
    """Keeps numbered checkpoints of several iterators in one folder, for one rank or many.

    With many ranks, each writes its part of a step and waits for no other. A step exists once all its parts do.

    Args:
        saveables: A dict by name of iterators, loaders, and anything else whose `state_dict()` is JSON.
        max_to_keep: How many of the highest whole steps to keep. `None` keeps all.
        rank: This process's rank, from 0.
        num_ranks: How many ranks save to the same folder or bucket.
        run_id: A name for this launch, such as the job's id and its restart count. Only parts with the same name
            are joined into a step. Without one, all ranks must restore before any of them saves.

    >>> it = iter(fl.Dataset.range(10))
    >>> saver = fl.Saver({"train": it})
    >>> saver.restore("checkpoints") is None
    True
    >>> _ = next(it), saver.save("checkpoints", 1), next(it)
    >>> saver.restore("checkpoints"), int(next(it))
    (1, 1)
    """

    def __init__(
        self,
        saveables: Mapping[str, Saveable],
        max_to_keep: int | None = 5,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        run_id: str | int | None = None,
    ) -> None:
        if not isinstance(saveables, Mapping) or not all(isinstance(name, str) for name in saveables):
            raise InvalidArgumentError('Saver takes a dict of names, such as Saver({"train": iterator})')
        self._saveables = {name: make_saveable_from_iterator(item) for name, item in saveables.items()}
        self._max_to_keep = None if max_to_keep is None else integer("max_to_keep", max_to_keep, 1)
        self._rank, self._num_ranks = integer("rank", rank, 0), integer("num_ranks", num_ranks, 1)
        if self._rank >= self._num_ranks:
            raise InvalidArgumentError(f"rank must be below num_ranks, which is {num_ranks}, and it is {rank}")
        if not isinstance(run_id, str | int | None):
            raise InvalidArgumentError(f"run_id must be a string or an integer, the same on all ranks, not {run_id!r}")
        self._run = run_name(run_id) if self._num_ranks > 1 else ""

    def save(self, directory: PathArgument, step: int) -> str:
        """Writes this rank's checkpoint, and only then removes the steps beyond `max_to_keep`.

        Args:
            directory: The folder or URL to save in. It is made if it is missing.
            step: The checkpoint's number, such as the training step.

        Returns:
            The path of the file that was written.

        Raises:
            CheckpointError: A state is not JSON.
            OSError: The file cannot be written.
        """
        saved = self._own(integer("step", step, 0))
        states = {name: _as_json(name, item.state_dict()) for name, item in self._saveables.items()}
        make_folder(directory)
        path = saved.path(directory, self._rank)
        write_state(path, seal("saver", {"step": saved.step, "states": states}))
        if self._max_to_keep is not None:
            found = SavedSteps(directory, must_list=not is_web(path))
            if saved not in found.ranks and is_web(path):
                raise CheckpointError(
                    f"{path} was written, but the server does not list it, so `restore` would not find it. Turn on "
                    "its index pages, or pass max_to_keep=None and restore by step."
                )
            if found.whole and found.whole[-1].step > saved.step:
                warnings.warn(
                    f"{directory} has checkpoints of later steps than this one, and `restore` takes the highest. "
                    "If they are from an abandoned run, remove them.",
                    stacklevel=2,
                )
            for old in self._outdated(found, saved, self._max_to_keep):
                for rank in found.ranks[old]:
                    remove_file(old.path(directory, rank))
        return path

    def restore(self, directory: PathArgument, step: int | None = None) -> int | None:
        """Restores all the saveables or, if any of them fails, none.

        The parts of iterators and loaders are merged as by `fl.merge_states`, whatever number of ranks wrote them.
        Other saveables get this rank's state, or rank 0's if that number has changed.

        Args:
            directory: The folder or URL that was saved in, or the path of one checkpoint.
            step: The step to restore; by default the highest whole one.

        Returns:
            The step, or `None` if there is no checkpoint yet.

        Raises:
            CheckpointError: The step is missing or damaged, or belongs to other pipelines.
        """
        directory, step = path_text(directory), None if step is None else integer("step", step, 0)
        found = SavedSteps(directory, must_list=step is None)
        whole = [saved for saved in found.whole if step in (None, saved.step)]
        if whole:
            # Two runs may have saved one step.
            paths = _paths(directory, max(whole, key=lambda saved: (saved.step, saved == self._own(saved.step))))
        elif step is None:
            paths = parts_beside(directory) if is_file(directory) else []
            if not paths and not could_be_listed(directory):
                warnings.warn(
                    f"{directory} and the folders above it have no index pages, so any checkpoints there were not "
                    "found. Turn on the server's index pages, or restore by step.",
                    stacklevel=2,
                )
        elif not all(map(is_file, paths := _paths(directory, self._own(step)))):
            steps = sorted({saved.step for saved in found.whole})
            partly = ", only some ranks' parts of it" * any(saved.step == step for saved in found.unfinished)
            raise CheckpointError(f"{directory} has no checkpoint of step {step}{partly}; it has {steps or 'none'}")
        restored = self._restore_parts(paths) if paths else None
        # Left there, a part from before a crash could be joined with those that other ranks write from now on.
        for saved in found.unfinished if self._num_ranks > 1 and not self._run else ():
            if not saved.run and self._rank in found.ranks[saved]:
                remove_file(saved.path(directory, self._rank))
        return restored

    def _own(self, step: int) -> SavedStep:
        return SavedStep(step, self._num_ranks, self._run)

    def _outdated(self, found: SavedSteps, saved: SavedStep, max_to_keep: int) -> list[SavedStep]:
        """Neither the step just saved, nor the highest whole one, nor one that some rank may still finish."""
        ours = [one.step for one in found.whole if one == self._own(one.step) and one.step <= saved.step]
        replaced = [one for one in found.whole if one.step in ours and one != self._own(one.step)]
        whole = [one for one in found.whole if one not in replaced]
        surplus = [one for one in whole[:-1] if one != saved][: max(0, len(whole) - max_to_keep)]
        return replaced + surplus + [one for one in found.unfinished if one.step < max(ours, default=0)]

    def _restore_parts(self, paths: Sequence[str]) -> int:
        parts = read_parts(paths)
        try:
            self._load([part["states"] for part in parts])
        except CheckpointError as error:
            raise CheckpointError(f"{paths[self._rank % len(paths)]}: {error}") from error.__cause__
        return int(parts[0]["step"])

    def _state_for(self, name: str, parts: Sequence[State]) -> Any:
        own = parts[self._rank if len(parts) == self._num_ranks else 0][name]
        if len(parts) == 1 or not is_state(own):
            return own
        return merged_parts([part.get(name) for part in parts], Rank(self._num_ranks, self._rank))

    def _load(self, parts: Sequence[State]) -> None:
        states = parts[self._rank if len(parts) == self._num_ranks else 0]
        if missing := sorted(self._saveables.keys() - states.keys()):
            raise CheckpointError(f"The checkpoint has no state for {missing}; it has {sorted(states)}")
        states = {name: self._state_for(name, parts) for name in self._saveables}
        ours = {name: item for name, item in self._saveables.items() if isinstance(item, Iterator)}
        commits = [(item, item._prepare_restore(states[name])) for name, item in ours.items()]
        undo = []
        try:
            for name, other in self._saveables.items():
                if name not in ours:
                    undo.append((other, _as_json(name, other.state_dict())))
                    other.load_state_dict(states[name])
        except Exception:
            for other, before in undo:
                other.load_state_dict(before)
            raise
        for item, commit in commits:
            with item._lock:
                commit()


def latest_checkpoint(directory: PathArgument) -> str | None:
    """Finds the highest whole step that a `Saver` wrote.

    Args:
        directory: The folder or URL that was saved in.

    Returns:
        The step's path (rank 0's, if many ranks wrote it), or `None` if there is none.

    >>> path = fl.Saver({"train": iter(fl.Dataset.range(10))}).save("run", 7)
    >>> fl.latest_checkpoint("run") == path
    True
    """
    whole = SavedSteps(directory).whole
    return whole[-1].path(directory, 0) if whole else None


def parts_beside(path: str) -> list[str]:
    """The paths of all the parts of the step that `path` is one of."""
    parsed = parsed_name(base_name(path))
    if parsed is None or parsed[0].num_ranks == 1:
        return [path]
    paths = _paths(folder_of(path), parsed[0])
    if missing := [rank for rank, part in enumerate(paths) if not is_file(part)]:
        raise CheckpointError(
            f"{path} is part of a step that rank {missing[0]} has not saved. Name its folder instead."
        )
    return paths


def read_parts(paths: Sequence[str]) -> list[State]:
    def read(path: str) -> State:
        state = read_state(path)
        try:
            return unseal("saver", state)
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from None

    return map_in_parallel(read, paths) if is_remote(paths[0]) else list(map(read, paths))


def make_saveable_from_iterator(iterator: _Saveable) -> _Saveable:
    """Exists for programs from TensorFlow 1. A `Saver` takes iterators as they are.

    Args:
        iterator: Anything with `state_dict` and `load_state_dict`.

    Returns:
        The same object.

    Raises:
        InvalidArgumentError: It lacks those methods.
    """
    if not (hasattr(iterator, "state_dict") and hasattr(iterator, "load_state_dict")):
        raise InvalidArgumentError(
            f"A {type(iterator).__name__} has no state_dict and load_state_dict. For a dataset, pass iter(dataset)."
        )
    return iterator


def _as_json(name: str, state: Any) -> Any:
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"The state_dict of {name!r} is not JSON ({error}). Save it by other means.") from None


def _paths(directory: PathArgument, saved: SavedStep) -> list[str]:
    return [saved.path(directory, rank) for rank in range(saved.num_ranks)]
