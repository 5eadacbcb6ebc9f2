"""When a fork is not safe, and what is then told to the user."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception

# A child has none of these threads, and would wait for them for ever. Importing a runtime does not start them.
_RUNTIMES = {
    "JAX or TensorFlow": re.compile(r"tf_"),
    "Polars": re.compile(r"polars-\d"),
    "gRPC": re.compile(r"grpc|event_engine"),
}
# The words of torch's devices and autograd, of CUDA through torch, CuPy and Numba, and of fsspec.
_BLAMES_FORK = re.compile(
    r"in forked subprocess|fork-based multiprocessing|CUDA( driver)? error: initialization error"
    r"|cudaErrorInitializationError|CUDA initialized before forking|not fork-safe"
)


def running_runtime() -> str | None:
    """One that does not survive a fork, known by the names of its threads."""
    names = set()
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            names.add((thread / "comm").read_text(errors="replace"))
    if names:
        # Threads that have no name of their own have the program's.
        names.discard(Path("/proc/self/comm").read_text(errors="replace"))
    return next((runtime for runtime, pattern in _RUNTIMES.items() if any(map(pattern.match, names))), None)


def blames_fork(error: BaseException) -> bool:
    return bool(_BLAMES_FORK.search("".join(format_exception(error))))


@dataclass
class ForkPolicy:
    """Allows forks until there is a reason not to, and gives that to `warn` once. Without `warn` it always allows."""

    warn: Callable[[str], None] | None
    _reason: str | None = None
    _warned: bool = False

    def allows(self) -> bool:
        if self.warn is None:
            return True
        if self._reason is None and (runtime := running_runtime()):
            self._reason = f"{runtime} is running, which does not survive a fork"
        if self._reason is not None and not self._warned:
            self._warned = True
            self.warn(self._reason)
        return self._reason is None

    def gives_up_for(self, error: Exception) -> bool:
        """Whether a forked worker's error is a reason to stop forking."""
        if self.warn is None or not blames_fork(error):
            return False
        self._reason = self._reason or f"a forked worker failed with {error!r:.200}"
        return True
