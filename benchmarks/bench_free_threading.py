"""A map in pure Python, on threads and on processes. Threads gain only on free-threaded Python.

It needs no peers and no files, so it also runs alone: python benchmarks/bench_free_threading.py
"""

import statistics
import sys
from functools import partial

from harness import Bound, rate
from work import featurize

import feedline as fl

LINES = [f"line {number} of a text, with about as many letters as a sentence of a book has" for number in range(5000)]
FREE_THREADED = "t" in sys.abiflags


def against_no_workers(workers, executor):
    def measure(calls):
        ds = fl.Dataset.from_tensor_slices(LINES).map(featurize, calls, executor=executor).batch(64)
        return rate(ds.__iter__, len(LINES), epochs=1)

    return statistics.median(measure(workers) / measure(None) for _ in range(5))


def speed_up(name, workers, executor, at_least):
    return Bound(name, partial(against_no_workers, workers, executor), at_least=at_least, unit="x no workers")


BENCHMARKS = [
    speed_up("python_map_2_threads", 2, "thread", 1.5 if FREE_THREADED else None),
    speed_up("python_map_autotune", fl.AUTOTUNE, "thread", 1.5 if FREE_THREADED else None),
    speed_up("python_map_2_processes", 2, "process", None),
]

if __name__ == "__main__":
    for benchmark in BENCHMARKS:
        print(f"{benchmark.name:28} {benchmark.run()[1]}", flush=True)
