"""`profile`: running a pipeline for a while to find what limits it."""

from __future__ import annotations

from itertools import islice
from time import perf_counter
from typing import Any

from feedline._dataset import Dataset
from feedline._profile.recording import GilProbe, Recorder, TracingMeter
from feedline._profile.report import Profile, StageProfile
from feedline._profile.trace import slices_of
from feedline._profile.verdict import Diagnosis, delays, find_bottleneck
from feedline.formats.arguments import integer
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.storage.files import AnyPath


def profile(ds: Dataset[Any], batches: int = 100, *, trace: AnyPath | None = None) -> Profile:
    """Finds the stage that limits a pipeline's speed, and says what to change.

    Args:
        ds: The dataset to run.
        batches: How many of its elements to take, as fast as they come.
        trace: A file to write a timeline to, which Perfetto opens.

    Returns:
        A report that prints as a table, with `stages`, `bottleneck`, `cause` and `advice` for programs to read.

    >>> import time
    >>> def download(x):
    ...     time.sleep(0.01)
    ...     return x
    >>> report = fl.profile(fl.Dataset.range(100).map(download).batch(4), batches=5)
    >>> report.bottleneck.label, report.advice[0].text
    ('map(download)', 'Run it on threads: num_parallel_calls=fl.AUTOTUNE.')
    """
    if not isinstance(ds, Dataset):
        raise InvalidArgumentError(f"profile takes a Dataset, not {type(ds).__name__}. A running iterator has stats().")
    wanted = integer("batches", batches, 1)
    with ds._elements() as elements:
        program = elements._running().program
        plan = program.optimized
        program.meters = recorder = Recorder(plan)
        with GilProbe() as probe:
            began = perf_counter()
            count = sum(1 for _ in islice(elements, 1))
            first_seconds = perf_counter() - began
            count += sum(1 for _ in islice(elements, wanted - 1))
            seconds = perf_counter() - began
            # Threads that read ahead go on, and what they do from here held nobody up.
            delay = delays(recorder, probe.held_share)
            rows = {meter: _row(meter, own / (sum(delay.values()) or 1)) for meter, own in delay.items()}
            slowest = find_bottleneck(plan, recorder, delay)
            diagnosis = Diagnosis(plan, slowest, delay[slowest], probe.held_share)
    report = Profile(
        list(rows.values()),
        rows[slowest],
        diagnosis.cause,
        diagnosis.advice(),
        count,
        seconds,
        first_seconds,
        diagnosis.explanation(),
        slices_of(recorder.spans.copy(), began),
    )
    if trace is not None:
        report.save_trace(trace)
    return report


def _row(meter: TracingMeter, share: float) -> StageProfile:
    depth, owner = 0, meter.owner
    while owner is not None:
        depth, owner = depth + 1, owner.owner
    return StageProfile(meter.stage.name, meter.label, depth, meter.elements, meter.seconds, share)
