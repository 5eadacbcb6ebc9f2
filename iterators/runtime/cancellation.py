"""Cancellation: how closing an iterator reaches the threads that work for it."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable

from feedline.iterators.runtime.interrupts import Registry

# Closing waits this long for idle threads to go. One that is busy in users' code leaves when that returns.
_JOIN_SECONDS = 0.25


class Cancelled(BaseException):
    """Unwinds a thread whose scope was cancelled. Users never see it."""


class Scope:
    """A flag that any thread may raise. Raising it calls the listeners, and cancels the scopes within."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.cancelled = False
        self._parent = parent
        self._listeners: dict[Callable[[], None], None] = {}
        if parent is not None:
            parent.listen(self.cancel)

    def listen(self, listener: Callable[[], None]) -> None:
        self._listeners[listener] = None
        if self.cancelled:
            listener()

    def cancel(self) -> None:
        self.cancelled = True
        if self._parent is not None:
            self._parent._listeners.pop(self.cancel, None)
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.copy():
            listener()


_running: Registry[threading.Thread] = Registry()
_scopes: Registry[Scope] = Registry()


def start_thread(scope: Scope, name: str, target: Callable[[], None]) -> threading.Thread:
    """A daemon thread, so that users' code cannot hold up the exit. It must end when `scope` is cancelled."""
    thread = threading.Thread(target=target, name=f"feedline-{name}", daemon=True)
    _scopes.add(scope)
    _running.add(thread)
    thread.start()
    return thread


def join_briefly(threads: Iterable[threading.Thread]) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


@atexit.register
def _stop_threads() -> None:
    # Native libraries can crash if the interpreter is torn down under a thread that is calling them.
    for scope in _scopes:
        scope.cancel()
    join_briefly(list(_running))


def _forget_threads() -> None:
    """In a forked child they are gone, and a listener could wait for ever for a lock that one of them held."""
    for scope in _scopes:
        scope.cancelled, scope._listeners = True, {}


os.register_at_fork(after_in_child=_forget_threads)
