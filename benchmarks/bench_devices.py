"""What `to_device` and Keras's input cost beside the bare pipeline, and reading a Hugging Face dataset."""

import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np
from bench_frameworks import BATCH, pictures, slices, tokens
from harness import Bound

import feedline as fl

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TURNS = 7
PIPELINES = {"pictures": (pictures, 0.9), "tokens": (tokens, 0.9), "slices": (slices, None)}


def seconds(epoch):
    """For each batch, in CPU time of all threads, so that work done ahead is counted too."""
    start = time.process_time()
    count = sum(1 for _ in epoch())
    return (time.process_time() - start) / count


def rate_over(ours, theirs):
    """The median over alternating turns."""
    seconds(ours), seconds(theirs)
    return statistics.median(seconds(theirs) / seconds(ours) for _ in range(TURNS))


def batches_of(pipeline):
    return PIPELINES[pipeline][0]().batch(BATCH).with_epoch(0)


def under_torch(pipeline):
    from feedline.torch import to_device

    return over_prefetch(batches_of(pipeline), to_device("cpu"))


def under_jax(pipeline):
    from feedline.integrations.jax import to_device

    return over_prefetch(batches_of(pipeline), to_device())


def jax_over_its_own_copy():
    """Every JAX loop pays for this copy somewhere."""
    import jax

    from feedline.integrations.jax import to_device

    batches = batches_of("pictures")
    return rate_over(batches.apply(to_device()).__iter__, batches.map(jax.device_put).prefetch(2).__iter__)


def over_prefetch(batches, to_device):
    """`to_device` takes the place of a pipeline's last `prefetch`."""
    return rate_over(batches.apply(to_device).__iter__, batches.prefetch(2).__iter__)


def under_keras(pipeline):
    """The batches as `fit` gets them, with a checkpoint following, and without Keras's work for each step."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    from feedline.integrations.keras import Checkpoint, dataset

    class Idle(keras.Model):
        def call(self, batch):
            return batch["labels"]

        def compute_loss(self, *args, **kwargs):
            return keras.ops.zeros(())

    batches, ratios = batches_of(pipeline), []
    data = dataset(batches)
    read_epoch = data.get_jax_iterator

    def timed_epoch(super_batch=None):
        ratios.append(seconds(batches.__iter__) / seconds(read_epoch))
        return iter(batches.take(1))

    data.get_jax_iterator, model = timed_epoch, Idle()
    model.compile("sgd")
    with tempfile.TemporaryDirectory() as folder:
        model.fit(data, epochs=TURNS, callbacks=[Checkpoint(data, folder)], verbose=0)
    return statistics.median(ratios[1:])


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
        Bound(f"{name}_over_bare_{pipeline}", partial(measure, pipeline), at_least=bar, unit="x")
        for name, measure in (("torch", under_torch), ("jax", under_jax), ("keras", under_keras))
        for pipeline, (_, bar) in PIPELINES.items()
    ),
    Bound("jax_over_its_own_copy", jax_over_its_own_copy, unit="x"),
    *(
        Bound(f"huggingface_{kind}", partial(huggingface, kind), at_least=2.0, unit=" of its own")
        for kind in ("numbers", "tokens", "text")
    ),
]
