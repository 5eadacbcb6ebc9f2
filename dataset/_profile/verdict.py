"""From a recording to a verdict: how much each stage held the pipeline up, which limits it, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from feedline._operators.batch import Batch
from feedline._operators.cache import Cache
from feedline._operators.grouping import GroupByWindow
from feedline._operators.interleave import Interleave
from feedline._operators.map import Map, VectorizedMap
from feedline._operators.prefetch import Prefetch
from feedline._operators.shuffle import Shuffle
from feedline._profile.recording import Recorder, TracingMeter
from feedline._sources.files import Files
from feedline._sources.sequence import FromSequence
from feedline._wording import counted, duration
from feedline.iterators.plans.kinds import Impure, Transparent
from feedline.iterators.plans.nodes import AUTOTUNE, Node, random_stages, walk
from feedline.iterators.plans.parallelism import usable_cores

# A reader that waits for `prefetch` for more of its time than this is held up by what lies before it.
_STARVED = 0.2
# A stage that uses a core for less of its time than this is waiting for something.
_IDLE = 0.15
# With the GIL held for more of the time than this, it is what every thread waits for.
_GIL_SATURATED = 0.8
# Threads that only compete for cores delay the probe too, though less than this.
_GIL_BOUND = 0.6
# Below this, calling a function costs about as much as what it does.
_TINY_CALL = 30e-6


class Advice(NamedTuple):
    """`change` is "threads", "processes", "vectorized", "cache", "prefetch" or "rewrite"."""

    change: str
    text: str


def delays(recorder: Recorder, gil_held: float) -> dict[TracingMeter, float]:
    """How long each stage held up its reader, in the order of the table. Work done in parallel counts once."""
    found: dict[TracingMeter, float] = {}
    for meter in recorder.outer.values():
        found |= _delays(recorder, meter)
    if gil_held < _GIL_SATURATED:
        return found
    # Whatever such a stage took beyond its CPU time, it spent in the queue for the GIL.
    return {meter: delay if meter.in_workers else min(delay, meter.cpu_seconds) for meter, delay in found.items()}


def _delays(recorder: Recorder, meter: TracingMeter) -> dict[TracingMeter, float]:
    if isinstance(meter.stage, Prefetch):
        # Its wait is the time of the stages before it.
        return {meter: meter.seconds}
    inside: dict[TracingMeter, float] = {}
    for child in recorder.inside(meter):
        inside |= _delays(recorder, child)
    here = meter.seconds - meter.ahead - meter.in_workers
    if not (inside and meter.ahead):
        return {meter: here + meter.waited} | inside
    # The children ran side by side, and share the time for which they were waited for.
    scale = min(1.0, meter.waited / (meter.ahead + sum(inside.values())))
    return {meter: here + meter.ahead * scale} | {child: seconds * scale for child, seconds in inside.items()}


def find_bottleneck(plan: Node, recorder: Recorder, delay: dict[TracingMeter, float]) -> TracingMeter:
    """`prefetch` cuts a pipeline into parts that run at once. This is the slowest stage of the slowest part."""
    while True:
        part = list(dict.fromkeys(recorder.outer[stage] for stage in _same_thread(plan, recorder)))
        part += [meter for meter in delay if meter.owner is not None and _outermost(meter) in part]
        cuts = [meter for meter in part if isinstance(meter.stage, Prefetch) and meter.owner is None]
        cut = max(cuts, key=lambda meter: meter.waited, default=None)
        work = sum(delay[meter] for meter in part if meter not in cuts)
        if cut is None or cut.waited <= _STARVED * (cut.waited + work):
            return max(part, key=delay.__getitem__)
        plan = cut.stage.inputs[0]


def _same_thread(plan: Node, recorder: Recorder) -> Iterator[Node]:
    pending = [plan]
    while pending:
        yield (stage := pending.pop())
        if not (isinstance(stage, Prefetch) and recorder.outer[stage].ahead):
            pending += stage.inputs


def _outermost(meter: TracingMeter) -> TracingMeter:
    return meter if meter.owner is None else _outermost(meter.owner)


class Diagnosis:
    """Why the bottleneck is slow. `cause` is "waiting", "python", "native" or "workers"."""

    def __init__(self, plan: Node, meter: TracingMeter, delay: float, gil_held: float) -> None:
        self._plan, self._meter, self._stage = plan, meter, meter.stage
        self._each = meter.seconds / max(meter.elements, 1)
        self._cores_used = meter.cpu_seconds / max(delay, 1e-9)
        parallelism = getattr(meter.stage, "parallelism", None)
        self._calls = parallelism.calls if parallelism else 0
        if parallelism and parallelism.executor != "thread":
            self.cause = "workers"
        elif self._cores_used < _IDLE and gil_held < _GIL_SATURATED:
            self.cause = "waiting"
        else:
            self.cause = "python" if gil_held > _GIL_BOUND else "native"

    def explanation(self) -> str:
        doing = {
            "waiting": "mostly waiting, as for a disk or a network",
            "python": "holding the GIL, as Python code does",
            "native": "computing in a way that lets other threads run",
            "workers": "in its workers, sending and starting up included",
        }
        return f"It takes {duration(self._each)} for each element that it gives, {doing[self.cause]}."

    def advice(self) -> list[Advice]:
        return [*self._for_the_stage(), *self._to_cache(), *self._to_prefetch()]

    def _for_the_stage(self) -> Iterator[Advice]:
        stage, owner = self._stage, self._meter.owner
        if owner is not None and isinstance(owner.stage, Interleave) and self.cause != "python":
            yield from _read_side_by_side(owner.stage)
        if isinstance(stage, FromSequence) and self._each < _TINY_CALL:
            yield Advice("vectorized", "Items are looked up one by one. For arrays, use from_tensor_slices.")
        elif isinstance(stage, FromSequence):
            how = ', executor="process"' if self.cause == "python" else ""
            call = f"Dataset.range(len(obj)).map(obj.__getitem__, num_parallel_calls=fl.AUTOTUNE{how})"
            yield Advice("processes" if how else "threads", f"Look items up in parallel, with {call}.")
        elif isinstance(stage, Map):
            yield from self._for_a_map(stage)
        elif isinstance(stage, Files):
            more = f"more than {stage.cycle_length}" if stage.cycle_length > 1 else "several"
            yield Advice("threads", f"Read {more} files at once, with num_parallel_reads. That changes the order.")
        elif isinstance(stage, Interleave):
            text = "Making and opening its datasets takes the time. Do less in its function, or make fewer and larger."
            yield Advice("rewrite", text)
        elif isinstance(stage, Batch) and type(stage.input) is Map and self._each < stage.size * _TINY_CALL / 10:
            yield Advice("vectorized", "It joins a map's results one by one. Give that map vectorized=True.")
        elif isinstance(stage, Batch):
            yield Advice("rewrite", "Batching copies every byte. Keep elements small until then: cast after batch.")
        elif isinstance(stage, Shuffle):
            yield Advice("rewrite", "Shuffle records before decoding them, or shuffle() an indexable source.")
        elif isinstance(stage, Impure) or "function" in stage.details():
            change = "processes" if self.cause == "python" else "threads"
            text = f"{stage.name} runs on one thread. Move its slow work to a map, which can run in {change}."
            yield Advice(change, text)

    def _for_a_map(self, stage: Map) -> Iterator[Advice]:
        processes = Advice("processes", 'Run it in processes: num_parallel_calls=fl.AUTOTUNE, executor="process".')
        cores = usable_cores()
        if self.cause != "waiting" and self._each < _TINY_CALL:
            if type(stage) is Map:
                yield Advice("vectorized", "The calls cost more than their work. Give it batches: vectorized=True.")
            elif not isinstance(stage, VectorizedMap):
                yield Advice("vectorized", "The calls cost more than their work. Move it after batch.")
        elif self.cause == "workers":
            if 0 < self._calls < cores or stage.parallelism.executor != "process":
                yield Advice("processes", "Give it more workers: raise num_parallel_calls.")
            else:
                limit = f"It has workers for all of {counted(cores, 'core')}"
                yield Advice("rewrite", f"{limit}. Make the function cheaper or its results smaller, or add cores.")
        elif self.cause == "python":
            yield processes
            if type(stage) is Map:
                yield Advice("vectorized", "Or write it with NumPy for whole batches, and pass vectorized=True.")
        elif not self._calls:
            yield Advice("threads", "Run it on threads: num_parallel_calls=fl.AUTOTUNE.")
        elif self.cause == "waiting":
            yield Advice("threads", "Give it more threads: a larger number for num_parallel_calls.")
        elif self._calls != AUTOTUNE and self._calls < cores:
            yield Advice("threads", f"Give it a thread for each core: num_parallel_calls={cores}.")
        elif self._cores_used < 0.6 * cores:
            yield processes._replace(text=f"Its threads keep only {self._cores_used:.1f} cores busy. {processes.text}")
        else:
            yield Advice("rewrite", "Its threads keep the cores busy. Make the function cheaper, or add cores.")

    def _to_cache(self) -> Iterator[Advice]:
        stage = _outermost(self._meter).stage
        if any(isinstance(other, Cache) and stage in walk(other) for other in walk(self._plan)):
            if not isinstance(stage, Cache):
                yield Advice("cache", "A cache follows it, so only the first whole pass is this slow.")
        elif isinstance(stage, Batch) or stage.endless() or _draws(stage) or _draws(self._stage):
            return
        elif stage.inputs or isinstance(stage, Impure):
            random = random_stages(stage)
            # A shuffle can move behind the cache. Random augmentation would be frozen by it.
            if all(drawn.reorders for _, drawn in random):
                where = "after it, and shuffle after the cache" if random else "after it"
                yield Advice("cache", f"If its results are the same in every epoch and fit, put .cache() {where}.")

    def _to_prefetch(self) -> Iterator[Advice]:
        last = self._plan
        while isinstance(last, Transparent) and not isinstance(last, Prefetch):
            last = last.inputs[0]
        if not (isinstance(last, Prefetch) and last.buffer_size):
            yield Advice("prefetch", "End with .prefetch(), so that batches are made while the model trains.")


def _draws(stage: Node) -> bool:
    return any(stage is other for other, _ in random_stages(stage))


def _read_side_by_side(stage: Interleave) -> Iterator[Advice]:
    if stage.parallelism:
        yield Advice("threads", "Read more datasets at once: raise num_parallel_calls and cycle_length of interleave.")
    elif stage.turns is not None:
        yield Advice("threads", "Read the datasets of interleave side by side: num_parallel_calls=fl.AUTOTUNE.")
    elif not isinstance(stage.input, GroupByWindow):
        yield Advice("threads", "Replace flat_map with interleave and num_parallel_calls. That changes the order.")
