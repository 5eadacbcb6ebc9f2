"""What `to_device` and Keras's input cost beside the bare pipeline, and reading a Hugging Face dataset."""

import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np
from harness import Bound

import feedline as fl

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TURNS = 7


def rate_over(ours, theirs):
    """The median over alternating turns, in CPU time of all threads, so that work done ahead is counted too."""

    def seconds(epoch):
        start = time.process_time()
        count = sum(1 for _ in epoch())
        return (time.process_time() - start) / count

    seconds(ours), seconds(theirs)
    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(TURNS))


def huggingface(kind):
    import datasets

    rng, count = np.random.default_rng(0), 20_000
    columns = {
        "numbers": lambda: {f"x{n}": rng.random(count, np.float32) for n in range(8)},
        "tokens": lambda: {"ids": rng.integers(50_000, size=(count, 128), dtype=np.int32)},
        "text": lambda: {"text": ["word " * n for n in rng.integers(10, 200, count)]},
    }[kind]()
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset.from_dict(columns | {"label": rng.integers(10, size=count)}).save_to_disk(folder)
        table = datasets.load_from_disk(folder)
        ours = fl.Dataset.from_huggingface(table).shuffle(seed=0).batch(64)
        return rate_over(ours.__iter__, partial(table.shuffle(seed=0).with_format("numpy").iter, 64))


BENCHMARKS = [
    *(
        Bound(f"huggingface_{kind}", partial(huggingface, kind), at_least=2.0, unit=" of its own")
        for kind in ("numbers", "tokens", "text")
    ),
]
