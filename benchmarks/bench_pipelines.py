"""Fourteen whole pipelines, each beside the fastest of the libraries that can run it unaided."""

import importlib
from functools import partial

import bench_formats
import bench_images
import bench_tables
from harness import Ratio, rate


def workload_rate(library, workload, elements):
    return rate(getattr(importlib.import_module(f"with_{library}"), workload)(), elements)


def beside(workload, elements, peers, bar, name=None):
    """For a workload that is written once for each library, in the `with_*.py` files."""
    ours, *others = (partial(workload_rate, library, workload, elements) for library in ["feedline", *peers])
    return Ratio(name or workload, ours, dict(zip(peers, others, strict=True)), bar)


BENCHMARKS = [
    beside("arrays", 60_000, ["tf", "torch", "grain"], 2.5),
    beside("light_map", 300_000, ["tf", "torch", "grain"], 1.5),
    beside("python_map", 40_000, ["tf", "torch"], 1.2),
    beside("cifar", 50_000, ["tf", "torch"], 3.0),
    beside("clicks", 200_000, ["tf"], 5.0),
    beside("tokens", 200_000, ["tf"], 5.0),
    beside("text", 500_000, ["tf"], 4.0),
    bench_formats.beside("csv", ["pyarrow", "polars"], 0.8),
    bench_tables.beside("parquet", ["pyarrow", "polars"], 0.8),
    bench_formats.beside("jsonl", ["pyarrow", "polars"], 0.8),
    bench_formats.beside("tar", ["spdl"], 1.2),
    bench_formats.beside("tar_small", ["spdl"], 2.0),
    bench_images.beside("photos", "crops", "feedline", bench_images.PEERS, 1.15),
    bench_images.beside("imagenet", "imagenet", "feedline", bench_images.PEERS, 1.35),
    beside("csv", 400_000, ["tf"], 4.0, "csv_beside_tf"),
    beside("photos", 2_048, ["tf"], 1.0, "photos_in_tfrecords"),
]
