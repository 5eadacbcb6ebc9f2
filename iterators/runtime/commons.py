"""What the lanes of one rank have in common, so that threads and processes do not multiply with their number."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from feedline.iterators.runtime.cancellation import Scope

T = TypeVar("T")


class Commons:
    """Each thing is made when a lane first asks for it, and lasts until `scope` is cancelled."""

    def __init__(self, parent: Scope, lanes: int = 1) -> None:
        self.scope, self.lanes = Scope(parent), lanes
        self._things: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._things:
                self._things[key] = make()
            thing: T = self._things[key]
            return thing

    def close(self) -> None:
        self.scope.cancel()
        things, self._things = self._things, {}
        for thing in things.values():
            if hasattr(thing, "join"):
                thing.join()
