"""The iterator that advances whichever other iterator it is fed the handle of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from feedline.formats.errors import CheckpointError, FailedPreconditionError, InvalidArgumentError
from feedline.iterators.checkpoints.state import State
from feedline.iterators.handles import find_iterator
from feedline.iterators.iterator import Iterator, T_co
from feedline.iterators.plans.placeholders import Feeds, Placeholder
from feedline.iterators.plans.specs import spec_difference


class FeedableIterator(Iterator[T_co]):
    """Without a feed, as in `next(it)` and `it.epoch`, it stands for the iterator that it was last fed."""

    _kind = "feedable iterator"

    def __init__(self, handle: Placeholder, spec: Any) -> None:
        if not isinstance(handle, Placeholder):
            raise InvalidArgumentError(f"from_string_handle takes fl.placeholder(str), not {handle!r}")
        super().__init__()
        self._handle, self._spec = handle, spec
        self._current: str | None = None
        self._members: dict[str, Iterator[T_co]] = {}
        # Where each stood when first fed: a checkpoint from before that takes it back there.
        self._first_states: dict[str, State | CheckpointError] = {}
        # Newer iterators that had a member's name at the last restore. One that is fed next takes the member's place.
        self._heirs: dict[str, Iterator[T_co] | None] = {}

    def __next__(self) -> T_co:
        return next(self._member())

    @property
    def element_spec(self) -> Any:
        return self._member().element_spec if self._spec is None else self._spec

    @property
    def epoch(self) -> int:
        return 0 if self._current is None else self._member().epoch

    @property
    def elastic(self) -> bool:
        return bool(self._members) and all(member.elastic for member in self._members.values())

    def next_epoch(self) -> None:
        self._member().next_epoch()

    def stats(self) -> list[dict[str, Any]]:
        return [] if self._current is None else self._member().stats()

    def close(self) -> None:
        for member in list(self._members.values()):
            member.close()

    def _member(self) -> Iterator[T_co]:
        if self._current is None:
            raise FailedPreconditionError("Feed a handle first: get_next({handle: iterator.string_handle()})")
        return self._members[self._current]

    def _fed(self, feed_dict: Feeds | None) -> Iterator[T_co]:
        if feed_dict is None:
            return self._member()
        handle = feed_dict.get(self._handle) if isinstance(feed_dict, Mapping) else None
        if not isinstance(handle, str):
            raise InvalidArgumentError(f"Feed {self._handle} a string from iterator.string_handle(), not {handle!r}")
        member: Iterator[T_co] | None = find_iterator(handle)
        if member is None or member is self:
            raise InvalidArgumentError(f"No other iterator has the handle {handle!r}. Get one from string_handle().")
        with self._lock:
            heir = self._heirs.pop(handle, None)
            if self._members.get(handle) is not member:
                self._check(handle, member)
                if member is heir:
                    member.load_state_dict(self._members[handle].state_dict())
                self._enrol(str(handle), member)
            self._current = str(handle)
        return member

    def _check(self, name: str, member: Iterator[T_co]) -> None:
        with suppress(FailedPreconditionError):
            if self._spec is not None and (difference := spec_difference(self._spec, member.element_spec)):
                raise InvalidArgumentError(f"The iterator {name!r} has another structure: its {difference}")

    def _enrol(self, name: str, member: Iterator[T_co]) -> None:
        self._members[name] = member
        try:
            self._first_states[name] = member.state_dict()
        except CheckpointError as error:
            self._first_states[name] = error

    def _fields(self) -> State:
        return {
            "current": self._current,
            "iterators": {name: member.state_dict() for name, member in list(self._members.items())},
        }

    def _prepare(self, fields: State) -> Callable[[], None]:
        members, commits = dict(self._members), []
        for name, state in (self._first_states | fields["iterators"]).items():
            if isinstance(state, CheckpointError):
                raise state
            member = members[name] = members.get(name) or find_iterator(name)
            if member is None:
                raise CheckpointError(
                    f"The checkpoint has an iterator with the handle {name!r}, and this process has none. Call "
                    "string_handle(name) on each iterator, with the same names, before saving and before restoring."
                )
            commits.append((member, member._prepare_restore(state)))

        def commit() -> None:
            for name in members.keys() - self._members.keys():
                self._enrol(name, members[name])
            for member, step in commits:
                with member._lock:
                    step()
            self._current = fields["current"]
            self._heirs = {name: find_iterator(name) for name in fields["iterators"]}

        return commit
