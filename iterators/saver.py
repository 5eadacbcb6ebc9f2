"""Numbered checkpoints of several objects in one folder."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from feedline.formats.arguments import integer
from feedline.formats.errors import CheckpointError, InvalidArgumentError
from feedline.formats.storage.files import is_file, join_path, list_folder, make_folder, path_text, remove_file
from feedline.formats.storage.urls import is_web
from feedline.iterators.checkpoints.state import PathArgument, read_state, seal, unseal, write_state
from feedline.iterators.iterator import Iterator

_FILE_NAME = re.compile(r"feedline-(0|[1-9]\d*)\.json")


class Saveable(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


_Saveable = TypeVar("_Saveable", bound=Saveable)


class Saver:
    """Saves named iterators, and anything else with a JSON `state_dict`, together in one atomic file per step.

    >>> it = iter(fl.Dataset.range(10))
    >>> saver = fl.Saver({"train": it})
    >>> saver.restore("checkpoints") is None
    True
    >>> _ = next(it), saver.save("checkpoints", 1), next(it)
    >>> saver.restore("checkpoints"), int(next(it))
    (1, 1)
    """

    def __init__(self, saveables: Mapping[str, Saveable], max_to_keep: int | None = 5) -> None:
        if not isinstance(saveables, Mapping) or not all(isinstance(name, str) for name in saveables):
            raise InvalidArgumentError('Saver takes a dict of names, such as Saver({"train": iterator})')
        self._saveables = {name: make_saveable_from_iterator(item) for name, item in saveables.items()}
        self._max_to_keep = None if max_to_keep is None else integer("max_to_keep", max_to_keep, 1)

    def save(self, directory: PathArgument, step: int) -> str:
        """Writes the checkpoint of `step` and returns its path. Only then are the lowest steps removed."""
        step = integer("step", step, 0)
        states = {name: _as_json(name, item.state_dict()) for name, item in self._saveables.items()}
        make_folder(directory)
        path = _path(directory, step)
        write_state(path, seal("saver", {"step": step, "states": states}))
        if self._max_to_keep is not None:
            steps = _steps(directory)
            if step not in steps and is_web(path):
                raise CheckpointError(
                    f"{path} was written, but the server does not list it, so `restore` would not find it. Turn on "
                    "its index pages, or pass max_to_keep=None and restore by step."
                )
            if steps and steps[-1] > step:
                warnings.warn(
                    f"{directory} has checkpoints of later steps than this one, and `restore` takes the highest. "
                    "If they are from an abandoned run, remove them.",
                    stacklevel=2,
                )
            others = [other for other in steps if other != step]
            for old in others[: max(0, len(others) + 1 - self._max_to_keep)]:
                remove_file(_path(directory, old))
        return path

    def restore(self, directory: PathArgument, step: int | None = None) -> int | None:
        """Restores `step`, or the highest, and returns it; None if there is none yet. It restores all or nothing.

        It also takes the path of one checkpoint, as `save` and `latest_checkpoint` return.
        """
        directory = path_text(directory)
        steps = _steps(directory)
        if step is None and not steps:
            if is_file(directory):
                return self._restore_file(directory)
            return None
        step = steps[-1] if step is None else integer("step", step, 0)
        if step not in steps and not is_file(_path(directory, step)):
            raise CheckpointError(f"{directory} has no checkpoint of step {step}; it has {steps or 'none'}")
        return self._restore_file(_path(directory, step))

    def _restore_file(self, path: str) -> int:
        state = read_state(path)
        try:
            fields = unseal("saver", state)
            self._load(fields["states"])
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from error.__cause__
        return int(fields["step"])

    def _load(self, states: dict[str, Any]) -> None:
        if missing := sorted(self._saveables.keys() - states.keys()):
            raise CheckpointError(f"The checkpoint has no state for {missing}; it has {sorted(states)}")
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
    """The path of the highest step that a `Saver` wrote in `directory`, or None."""
    steps = _steps(directory)
    return _path(directory, steps[-1]) if steps else None


def make_saveable_from_iterator(iterator: _Saveable) -> _Saveable:
    """What a `Saver` holds: the iterator itself, since every iterator can be saved."""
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


def _steps(directory: PathArgument) -> list[int]:
    names = [] if is_file(directory) else list_folder(directory)
    return sorted(int(match[1]) for name in names if (match := _FILE_NAME.fullmatch(name)))


def _path(directory: PathArgument, step: int) -> str:
    return join_path(directory, f"feedline-{step}.json")
