"""Random access, sharding and Ray."""

import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import data
import numpy as np
from bench_checkpoints import seconds
from bench_pipelines import workload_rate
from harness import Bound, Ratio, batch_size, rate

import feedline as fl

CLICKS = 200_000


def indexed_clicks(index_dir=data.ROOT / "indexes"):
    return fl.TFRecordDataset(data.files("clicks"), index=True, index_dir=index_dir)


def parsed(records):
    features = {name: fl.FixedLenFeature((), np.float32) for name in data.DENSE}
    return records.parse_example(
        features | {name: fl.FixedLenFeature((), np.int64) for name in [*data.SPARSE, "label"]}
    )


def full_shuffle():
    return rate(parsed(indexed_clicks().shuffle(seed=0)).batch(512).prefetch().__iter__, CLICKS)


def index_build():
    def build():
        with tempfile.TemporaryDirectory() as folder:
            return [len(indexed_clicks(folder))]

    return rate(build, CLICKS, int)


def scan():
    return rate(fl.TFRecordDataset(data.files("clicks")).batch(4096).__iter__, CLICKS)


def late_restore_over_early():
    ds = parsed(indexed_clicks().shuffle(seed=0)).batch(100)
    it = iter(ds)
    states = [it.state_dict() for _ in it]

    def restore(state):
        return seconds(lambda: (it.load_state_dict(state), next(it)))

    return statistics.median(
        restore(states[len(states) * 99 // 100]) / restore(states[len(states) // 100]) for _ in range(99)
    )


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def largest_share_of_eight_ranks():
    """Of the bytes that the kernel handed over, or of the records decoded, whichever is larger."""
    total, shares = sum(Path(path).stat().st_size for path in data.files("clicks")), []
    ds = parsed(indexed_clicks().shuffle(seed=0))
    list(ds.take(1000))
    for rank in range(8):
        before, it = bytes_read(), iter(ds.shard(8, rank).batch(512))
        assert sum(map(batch_size, it)) == CLICKS // 8
        decoded = next(stage["elements"] for stage in it.stats() if stage["stage"] == "parse_example")
        shares += [(bytes_read() - before) / total, decoded / CLICKS]
    return max(shares)


def first_batch_of_ten_billion():
    return 1000 * seconds(lambda: next(iter(fl.Dataset.range(10**10).shuffle(seed=0).batch(1024))))


def million_records_in_many_files():
    folder = data.ROOT / "many"
    if not (folder / "part-1999").exists():
        folder.mkdir(exist_ok=True)
        for number in range(2000):
            with fl.TFRecordWriter(folder / f"part-{number}") as writer:
                for record in range(500):
                    writer.write(b"%d" % (number * 500 + record))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    ds = fl.TFRecordDataset(folder, index=True, index_dir=data.ROOT / "indexes").shuffle(seed=0).batch(1024)
    return rate(ds.__iter__, 10**6, epochs=1)


def millisecond(x):
    end = time.thread_time() + 0.001
    while time.thread_time() < end:
        pass
    return x


def two_workers(executor):
    return rate(fl.Dataset.range(4000).map(millisecond, 2, executor=executor).batch(50).__iter__, 4000)


def two_ray_workers():
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
    from local_ray import cluster_of

    with cluster_of(1, 1):
        return two_workers("ray")


BENCHMARKS = [
    Ratio("full_shuffle", full_shuffle, {"tf buffered": partial(workload_rate, "tf", "clicks", 200_000)}, 2.0),
    Ratio("index_build", index_build, {"reading": scan}, 0.8),
    Bound("restore_at_99_over_1_percent", late_restore_over_early, at_most=1.2, unit="x"),
    Bound("share_read_by_one_of_8", largest_share_of_eight_ranks, at_most=0.13),
    Bound("first_batch_of_ten_billion", first_batch_of_ten_billion, unit=" ms"),
    Bound("shuffle_of_2000_files", million_records_in_many_files, unit="/s"),
    Ratio("ray", two_ray_workers, {"processes": partial(two_workers, "process")}, 0.7),
]
