"""Nine whole pipelines, written once for each library in the `with_*.py` files."""

import importlib
from functools import partial

from harness import Ratio, rate

# name: (elements in an epoch, bar, peers that can read it unaided)
WORKLOADS = {
    "arrays": (60_000, 2.5, ["tf", "torch", "grain"]),
    "light_map": (300_000, 1.5, ["tf", "torch", "grain"]),
    "cifar": (50_000, 3.0, ["tf", "torch"]),
    "clicks": (200_000, 4.0, ["tf"]),
    "tokens": (200_000, 4.0, ["tf"]),
    "text": (500_000, 3.0, ["tf"]),
    "csv": (400_000, 4.0, ["tf"]),
    "photos": (2_048, 1.0, ["tf"]),
    "python_map": (40_000, 1.2, ["tf", "torch"]),
}


def workload_rate(library, name):
    return rate(getattr(importlib.import_module(f"with_{library}"), name)(), WORKLOADS[name][0])


BENCHMARKS = [
    Ratio(
        name,
        partial(workload_rate, "feedline", name),
        {peer: partial(workload_rate, peer, name) for peer in peers},
        bar,
    )
    for name, (_, bar, peers) in WORKLOADS.items()
]
