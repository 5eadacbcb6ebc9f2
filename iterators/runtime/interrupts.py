"""Keeping Ctrl-C from being lost. Python ignores an exception that is raised in a finalizer or a weakref's callback."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")


@cache
def resend_ignored_interrupts() -> None:
    """From now on, an interrupt that strikes a finalizer of ours, or one that our code set off, comes again."""
    previous = sys.unraisablehook

    def hook(ignored: sys.UnraisableHookArgs) -> None:
        caller = sys._getframe().f_back
        frames = [*traceback.walk_tb(ignored.exc_traceback), *(traceback.walk_stack(caller) if caller else ())]
        ours = any(frame.f_globals.get("__name__", "").startswith("feedline.") for frame, _ in frames)
        if ours and ignored.exc_type is KeyboardInterrupt and threading.current_thread() is threading.main_thread():
            # Sent from here, it would be raised in this hook, and ignored again.
            _thread.start_new_thread(signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        else:
            previous(ignored)

    sys.unraisablehook = hook


class Registry(Generic[T]):
    """A weak set that, unlike `WeakSet`, runs no Python code when a member dies."""

    def __init__(self) -> None:
        self._members: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def __iter__(self) -> Iterator[T]:
        return iter([member for reference in self._members.copy() if (member := reference()) is not None])
