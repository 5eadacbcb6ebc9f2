"""What a checkpoint costs, and how much memory and start-up time the library needs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import data
import numpy as np
import with_feedline
from harness import Beside, Bound, batch_size, isolated, peak_megabytes

import feedline as fl


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def clicks():
    return with_feedline.clicks().__self__


def halfway_through_clicks():
    it = iter(clicks())
    list(islice(it, 200))
    return it


def state_bytes():
    return len(json.dumps(halfway_through_clicks().state_dict()))


def state_milliseconds():
    """The 99th percentile over an epoch, as a training loop would call it."""
    it = iter(clicks())
    return 1000 * np.percentile([seconds(it.state_dict) for _ in it], 99)


def cost_of_a_state_at_every_batch():
    """Epochs with and without take turns, so that the machine's drift falls on both alike."""
    ds = clicks()

    def epoch(saving):
        it = iter(ds)
        for _ in it:
            if saving:
                it.state_dict()

    return 100 * statistics.median(
        1 - seconds(partial(epoch, False)) / seconds(partial(epoch, True)) for _ in range(41)
    )


def large_records(count):
    path = data.ROOT / "large" / f"{count}.tfrecord"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        with fl.TFRecordWriter(path) as writer:
            for _ in range(count):
                writer.write(rng.bytes(50_000))
    return str(path)


def midway(library, records):
    """An iterator behind a 10,000-element shuffle, with functions that save it to a path and restore it."""
    # Far enough in for a restore to read all the buffers that it ever does.
    files = data.files("clicks") if records == "clicks" else [large_records(12_000)] * 10
    if library == "feedline":
        it = iter(fl.TFRecordDataset(files).shuffle(10_000, seed=0).batch(512))
        save, restore = it.save, it.restore
    else:
        import tensorflow as tf

        it = iter(tf.data.TFRecordDataset(files).shuffle(10_000, seed=0).batch(512))
        checkpoint = tf.train.Checkpoint(it=it)
        save, restore = checkpoint.write, checkpoint.read
    for _ in range(200):
        next(it)
    return it, save, restore


def checkpoint_cost(library, records, measure):
    it, save, restore = midway(library, records)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/it"
        save(path)
        if measure == "size":
            return sum(file.stat().st_size for file in Path(folder).iterdir())
        action = partial(save, path) if measure == "save" else lambda: (restore(path), next(it))
        return 1000 * statistics.median(seconds(action) for _ in range(5))


def peak_memory(copies):
    source = Path(data.files("clicks")[0])
    with tempfile.NamedTemporaryFile() as file:
        for _ in range(copies):
            subprocess.run(["cat", source], stdout=file, check=True)
        features = {name: fl.FixedLenFeature((), np.int64) for name in data.SPARSE}
        ds = fl.TFRecordDataset(file.name).shuffle(10_000).parse_example(features).batch(512).prefetch()
        assert sum(map(batch_size, ds)) == 25_000 * copies
    return peak_megabytes()


def memory_growth():
    return isolated(partial(peak_memory, 40)) / isolated(partial(peak_memory, 4))


def import_seconds():
    """From bytecode, as `pip install` leaves it. An editable install has none if Python may not write any."""
    program = "import numpy, time; start = time.perf_counter(); import feedline; print(time.perf_counter() - start)"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        times = [float(subprocess.check_output([sys.executable, "-c", program], env=environment)) for _ in range(10)]
    return statistics.median(times[1:])


BENCHMARKS = [
    Bound("state_size", state_bytes, at_most=8000, unit=" bytes"),
    Bound("state_size_large_records", partial(checkpoint_cost, "feedline", "large", "size"), 8000, unit=" bytes"),
    Bound("state_time", state_milliseconds, at_most=1, unit=" ms"),
    Bound("state_at_every_batch", cost_of_a_state_at_every_batch, at_most=5, unit="%"),
    *(
        Beside(
            f"checkpoint_{measure}_{records}",
            {library: partial(checkpoint_cost, library, records, measure) for library in ("feedline", "tf")},
            unit,
        )
        for records in ("clicks", "large")
        for measure, unit in {"size": " bytes", "save": " ms", "restore": " ms"}.items()
    ),
    Bound("memory_at_ten_times_the_file", memory_growth, at_most=1.15, unit="x"),
    Bound("import_time", import_seconds, at_most=0.1, unit=" s"),
]
