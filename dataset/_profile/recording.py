"""What `profile` collects beyond `stats()`: every piece of work, its CPU time, and whether the GIL was free."""

from __future__ import annotations

import resource
import sys
import threading
from time import perf_counter, process_time, thread_time
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from feedline.iterators.plans.kinds import makes_children
from feedline.iterators.plans.nodes import Node, stages
from feedline.iterators.runtime.stats import Clock, Meter, claim

# About 30 MB. Later work still counts in the table, and is left out of the trace.
_MOST_SPANS = 200_000
_PROBE_SECONDS = 0.001


class Span(NamedTuple):
    """`thread` is None for a worker's task."""

    meter: TracingMeter
    kind: str
    thread: threading.Thread | None
    start: float
    seconds: float
    elements: int


class _Working(threading.local):
    """The stages that a thread is inside, outermost first, and the CPU time that it has given to stages."""

    def __init__(self) -> None:
        self.meters: list[TracingMeter] = []
        self.cpu_given = 0.0


class _Begun(NamedTuple):
    own: Any
    wall: float
    cpu: float
    depth: int


class TracingMeter(Meter):
    """`owner` is the stage whose function made the datasets that this stage is part of, if one did."""

    def __init__(self, recorder: Recorder, stage: Node, owner: TracingMeter | None) -> None:
        super().__init__(recorder.clock)
        self.stage, self.owner, self._recorder = stage, owner, recorder
        # The parts of `seconds` that were spent reading ahead and in workers, and the CPU time of it all.
        self.ahead = self.in_workers = self.cpu_seconds = 0.0

    @property
    def label(self) -> str:
        function = self.stage.details().get("function")
        return f"{self.stage.name}({function})" if function else self.stage.name

    def begin(self) -> _Begun:
        working = self._recorder.working
        working.meters.append(self)
        return _Begun(super().begin(), perf_counter(), thread_time() - working.cpu_given, len(working.meters) - 1)

    def record(self, began: _Begun, elements: int) -> None:
        super().record(began.own, elements)
        self._finish(began, "work", elements)

    def record_ahead(self, began: _Begun) -> None:
        seconds = claim(began.own)
        self.seconds += seconds
        self.ahead += seconds
        self._finish(began, "read ahead")

    def record_wait(self, began: _Begun) -> None:
        super().record_wait(began.own)
        self._finish(began, "wait")

    def record_task(self, started_at: float, seconds: float, cpu_seconds: float) -> None:
        super().record_task(started_at, seconds, cpu_seconds)
        self.in_workers += seconds
        self.cpu_seconds += cpu_seconds
        self._recorder.add(Span(self, "task", None, started_at, seconds, 0))

    def pass_on(self, other: Meter, seconds: float, cpu_seconds: float, waited: float | None) -> None:
        super().pass_on(other, seconds, cpu_seconds, waited)
        assert isinstance(other, TracingMeter)
        for meter, sign in ((self, -1), (other, 1)):
            meter.cpu_seconds += sign * cpu_seconds
            meter.in_workers += 0.0 if waited is None else sign * seconds

    def _new_part(self, number: int, stage: Any) -> Meter:
        return self._recorder.inner(self, number, stage)

    def _finish(self, began: _Begun, kind: str, elements: int = 0) -> None:
        working = self._recorder.working
        cpu_seconds = thread_time() - working.cpu_given - began.cpu
        working.cpu_given += cpu_seconds
        self.cpu_seconds += cpu_seconds
        # Work that raised was never recorded, and goes with it.
        del working.meters[began.depth :]
        seconds = perf_counter() - began.wall
        self._recorder.add(Span(self, kind, threading.current_thread(), began.wall, seconds, elements))


class Recorder(dict[Node, Meter]):
    """A program's meters. It also has some for the datasets that functions return: one for all alike stages."""

    def __init__(self, plan: Node) -> None:
        self.clock, self.working = Clock(), _Working()
        self.spans: list[Span] = []
        self.outer = {stage: TracingMeter(self, stage, None) for stage in stages(plan)}
        super().__init__(self.outer)
        self._inner: dict[tuple[TracingMeter, int, str, Any], TracingMeter] = {}
        self._children: WeakKeyDictionary[Node, TracingMeter] = WeakKeyDictionary()
        self._lock = threading.RLock()

    def get(self, plan: Node, default: Any = None) -> Any:
        with self._lock:
            if (meter := self.outer.get(plan) or self._children.get(plan)) is not None:
                return meter
            opening = self.working.meters
            if not opening or not makes_children(opening[-1].stage):
                return default
            for number, stage in enumerate(stages(plan)):
                if stage not in self.outer:
                    self._children[stage] = self.inner(opening[-1], number, stage)
            return self._children[plan]

    def inner(self, owner: TracingMeter, number: int, stage: Node) -> TracingMeter:
        """For the stage at this place in any dataset that the function of `owner` returns."""
        with self._lock:
            key = (owner, number, stage.name, stage.details().get("function"))
            if key not in self._inner:
                self._inner[key] = TracingMeter(self, stage, owner)
            return self._inner[key]

    def inside(self, owner: TracingMeter) -> list[TracingMeter]:
        """The stages of the datasets that the function of `owner` has returned."""
        with self._lock:
            return [meter for meter in self._inner.values() if meter.owner is owner]

    def add(self, span: Span) -> None:
        if len(self.spans) < _MOST_SPANS:
            self.spans.append(span)


class GilProbe:
    """A thread that takes short naps. While another runs Python, each ends in a second wait, for the GIL."""

    def __init__(self) -> None:
        self._held = self._free = 0.0
        self._last = (perf_counter(), process_time())
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="feedline-profile", daemon=True)

    @property
    def held_share(self) -> float:
        """The part of the time in which some thread kept the GIL."""
        # Without one, a long nap only means that the cores were taken.
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            return 0.0
        return self._held / (self._held + self._free) if self._held else 0.0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        switch, waits = sys.getswitchinterval(), _waits_of_this_thread()
        while not self._done.wait(_PROBE_SECONDS):
            (before, cpu_before), self._last = self._last, (perf_counter(), process_time())
            nap, cpu_seconds = self._last[0] - before, self._last[1] - cpu_before
            waits_before, waits = waits, _waits_of_this_thread()
            # A shorter delay is the GIL's if the probe blocked again after its nap, with one core at work.
            queued = waits > waits_before + 1 and nap > 2 * _PROBE_SECONDS and cpu_seconds < 1.25 * nap
            if queued or nap >= _PROBE_SECONDS + switch:
                # A stall in which this process did not run, as on a busy machine, says nothing of the GIL.
                self._held += min(nap, max(cpu_seconds, 2 * switch))
            else:
                self._free += nap


def _waits_of_this_thread() -> int:
    """How often it has blocked, which leaves out waits for a core. Only Linux counts that."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if sys.platform == "linux" else 0
