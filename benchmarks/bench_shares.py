"""What a rank reads of the files that its lanes share."""

import gzip
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import data
import numpy as np
from bench_checkpoints import seconds
from bench_distributed import bytes_read
from harness import Bound

import feedline as fl
from feedline._sources.file_shares import share_of_files

RANKS, LANES = 8, 64
DOCUMENTS = 64_000


def corpus(kind, files, documents=DOCUMENTS):
    """Files of unequal sizes. A document has 2 KB on average, and a row group 100 of them."""
    folder = data.ROOT / f"shares-{files}-{kind}"
    paths = [folder / f"part-{number:05}.{kind}" for number in range(files)]
    if not paths[-1].exists():
        import pyarrow as pa
        import pyarrow.parquet as pq

        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        weights = rng.lognormal(0, 0.75, files)
        for path, count in zip(paths, rng.multinomial(documents, weights / weights.sum()), strict=True):
            rows = [{"text": rng.bytes(int(size) + 1).hex()} for size in rng.exponential(1000, count)]
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path, 100, write_statistics=False)
            else:
                text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
                path.write_bytes(gzip.compress(text, 1) if kind.endswith("gz") else text)
    return paths


def source(kind, paths):
    return (fl.ParquetDataset if kind == "parquet" else fl.JsonLinesDataset)(paths).shuffle_files(seed=0)


def lanes_of(ds, rank, ranks=RANKS, lanes=LANES):
    return [ds._with(share_of_files(ds._plan, lane, lanes)) for lane in range(rank, lanes, ranks)]


def most_read(ds, total, counter):
    """The most bytes that a rank reads in one pass, over an eighth of all."""
    next(iter(ds))
    read, found = [], 0
    for rank in range(RANKS):
        before = counter()
        found += sum(1 for lane in lanes_of(ds, rank) for _ in lane.prefetch())
        read.append(counter() - before)
    assert found == DOCUMENTS
    return max(read) * RANKS / total


def local(kind, files):
    """Counts what the kernel hands over."""
    paths = corpus(kind, files)
    return most_read(source(kind, paths), sum(path.stat().st_size for path in paths), bytes_read)


def remote(kind, files):
    """Counts what is asked of a web server."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
    from remote_servers import WebServer, serving

    with serving(WebServer()) as server:
        server.files = {path.name: path.read_bytes() for path in corpus(kind, files)}

        def requested():
            ranges = [(name, *map(int, wanted[6:].split("-"))) for _, name, wanted, _ in server.requests]
            return sum(min(last + 1, len(server.files[name])) - first for name, first, last in ranges)

        ds = source(kind, [f"{server.url}/{name}" for name in server.files])
        return most_read(ds, sum(map(len, server.files.values())), requested)


def opening_with_many_lanes_over_few():
    """The time to the first record of 8 lanes over 10,000 files, where there are 8,192 lanes over where 64."""
    ds = source("jsonl", corpus("jsonl", 10_000))

    def first(ranks):
        lanes = fl.Dataset.zip(*lanes_of(ds, 3, ranks, 8 * ranks))
        return seconds(lambda: next(iter(lanes)))

    return statistics.median(first(1024) / first(8) for _ in range(9))


BENCHMARKS = [
    Bound("share_of_json_lines", partial(local, "jsonl", 3), at_most=1.2, unit="x"),
    Bound("share_of_parquet", partial(local, "parquet", 3), at_most=1.2, unit="x"),
    Bound("share_of_640_gzip_files", partial(local, "jsonl.gz", 10 * LANES), at_most=1.2, unit="x"),
    Bound("share_of_remote_json_lines", partial(remote, "jsonl", 3), at_most=1.2, unit="x"),
    Bound("share_of_remote_parquet", partial(remote, "parquet", 3), at_most=1.2, unit="x"),
    Bound("share_of_remote_gzip_files", partial(remote, "jsonl.gz", 10 * LANES), at_most=1.2, unit="x"),
    Bound("opening_8192_over_64_lanes", opening_with_many_lanes_over_few, at_most=1.5, unit="x"),
]
