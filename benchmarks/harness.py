"""What a benchmark is. Each `bench_*.py` lists its own in `BENCHMARKS`, and `run.py` runs them.

A measurement is a module-level function that returns one number, or a `partial` of one with literal arguments. Each
runs in a process of its own.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Measurement = Callable[[], float]
ROUNDS = 3


@dataclass
class Ratio:
    """Our figure over the best of the others' in the same run. Figures are rates: higher is better.

    A shared machine's speed changes from second to second, so ours and the best other take turns, and medians count.
    """

    name: str
    ours: Measurement
    others: dict[str, Measurement]
    at_least: float
    unit: str = "/s"

    def run(self):
        measures = {"feedline": self.ours, **self.others}
        rates = {name: [isolated(measure)] for name, measure in measures.items()}
        best = max(self.others, key=rates.get)
        for name in ["feedline", best] * (ROUNDS - 1):
            rates[name].append(isolated(measures[name]))
        medians = {name: statistics.median(found) for name, found in rates.items()}
        ratio = medians["feedline"] / max(medians[name] for name in self.others)
        rounds = ", ".join(f"{ours / theirs:.2f}" for ours, theirs in zip(rates["feedline"], rates[best], strict=True))
        report = f"{listed(medians, self.unit)}  ratio {ratio:.2f} (bar {self.at_least}; rounds {rounds})"
        return ratio >= self.at_least, report


@dataclass
class Beside:
    """One cost in several libraries, with no bar."""

    name: str
    measures: dict[str, Measurement]
    unit: str

    def run(self):
        return True, listed({name: isolated(measure) for name, measure in self.measures.items()}, self.unit)


@dataclass
class Bound:
    """One figure, such as a size or a ratio taken within the measurement. With no bound it is only reported."""

    name: str
    measure: Measurement
    at_most: float | None = None
    at_least: float | None = None
    unit: str = ""

    def run(self):
        value = isolated(self.measure)
        met = (self.at_most is None or value <= self.at_most) and (self.at_least is None or value >= self.at_least)
        bounds = {"at most": self.at_most, "at least": self.at_least}
        bar = "".join(f" ({word} {bound:,})" for word, bound in bounds.items() if bound is not None)
        return met, f"{number(value)}{self.unit}{bar}"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def listed(figures, unit):
    return "  ".join(f"{name} {number(value)}{unit}" for name, value in figures.items())


def isolated(measurement):
    function, arguments = getattr(measurement, "func", measurement), getattr(measurement, "args", ())
    module = Path(sys.modules[function.__module__].__file__).stem
    program = f"import {module}; print('\\n', {module}.{function.__name__}(*{arguments!r}))"
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "PYTHONWARNINGS": "ignore"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr}\n{module}.{function.__name__}{arguments} failed")
    return float(done.stdout.split()[-1])


def batch_size(batch):
    while isinstance(batch, tuple | list | dict):
        batch = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
    return len(batch)


def rate(epoch, expected, count=batch_size, epochs=3):
    """Elements a second: the median of `epochs` calls of `epoch`, after one that warms the caches."""
    rates = []
    for _ in range(epochs + 1):
        start = time.perf_counter()
        found = sum(map(count, epoch()))
        rates.append(found / (time.perf_counter() - start))
        if found != expected:
            raise SystemExit(f"An epoch gave {found} elements, not {expected}")
    return statistics.median(rates[1:])


def peak_megabytes():
    """The most memory that this process has had resident."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
