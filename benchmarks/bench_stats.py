"""What collecting `stats()` costs: the same pipelines with their meters, and with none."""

import statistics
import time
from functools import partial

import with_feedline
from harness import Bound

import feedline as fl

SECONDS = 8


def generated():
    """A generator is read only as far as each batch needs, so its blocks are the smallest that a pipeline has."""
    rows = fl.Dataset.from_generator(lambda: ((number, 0.5) for number in range(20_000)))
    return rows.map(lambda number, weight: number * weight).batch(32).__iter__


def epoch_seconds(start, metered):
    iterator = start()
    if not metered:
        # The keys stay, since they also say which stages may take a thread.
        iterator._run.program.meters = dict.fromkeys(iterator._run.program.meters)
    began = time.process_time()
    for _ in iterator:
        pass
    return time.process_time() - began


def overhead_percent(name):
    """Epochs alternate, and so does which of a pair goes first, so that the machine's drift cancels out."""
    start = generated() if name == "generated" else getattr(with_feedline, name)()
    epoch_seconds(start, True)
    ratios, deadline = [], time.monotonic() + SECONDS
    while time.monotonic() < deadline or len(ratios) % 2:
        seconds = {metered: epoch_seconds(start, metered) for metered in (len(ratios) % 2 == 0, len(ratios) % 2 == 1)}
        ratios.append(seconds[True] / seconds[False])
    return 100 * (statistics.median(ratios) - 1)


BENCHMARKS = [
    Bound(f"stats: {name}", partial(overhead_percent, name), at_most=2, unit="%")
    for name in ("arrays", "light_map", "cifar", "text", "generated")
]
