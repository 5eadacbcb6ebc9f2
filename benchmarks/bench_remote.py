"""How well reads hide a distant store's delay. A loopback server in another process waits before it answers."""

import contextlib
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Bound, batch_size

import feedline as fl

DELAY_SECONDS = 0.05
SMALL_FILES, AT_ONCE = 64, 16
LARGE_BYTES = 1 << 29
ROUNDS = 3


class Handler(BaseHTTPRequestHandler):
    """Serves the current folder at /near/ at once, and at /far/ after the delay. To S3's client those are buckets."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        distance, _, name = self.path[1:].partition("/")
        if not name:
            return self.send_error(403, "no listings")
        time.sleep(DELAY_SECONDS * (distance == "far"))
        with open(name, "rb") as file:
            size = file.seek(0, io.SEEK_END)
            first, last = map(int, re.findall(r"\d+", self.headers["Range"] or f"0-{size}"))
            count = min(last + 1, size) - first
            self.send_response(206 if self.command == "GET" else 200)
            self.send_header("Content-Range", f"bytes {first}-{first + count - 1}/{size}")
            self.send_header("Content-Length", count)
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command == "GET":
                self.connection.sendfile(file, first, count)

    do_HEAD = do_GET


@contextlib.contextmanager
def served(scheme):
    """Yields an empty folder, and a function from a distance and a file's name to its URL."""
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([sys.executable, __file__], cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            host = server.stdout.readline().strip()
            forms = {
                "http": f"http://{host}/{{}}/{{}}",
                "s3": f"s3://anonymous@{{}}/{{}}?endpoint_override=http://{host}",
            }
            yield Path(folder), forms[scheme].format
        finally:
            server.kill()


def epoch_seconds(dataset, expected):
    start = time.perf_counter()
    if (found := sum(map(batch_size, dataset))) != expected:
        raise SystemExit(f"An epoch gave {found} elements, not {expected}")
    return time.perf_counter() - start


def small_files(scheme):
    """An epoch's time over the ideal, which is one delay for each 16 files."""
    with served(scheme) as (folder, url):
        for number in range(SMALL_FILES):
            (folder / f"{number}.txt").write_text(f"{'x' * 999}\n" * 100)
        urls = [url("far", f"{number}.txt") for number in range(SMALL_FILES)]
        dataset = fl.TextLineDataset(urls, num_parallel_reads=AT_ONCE).batch(100)
        seconds = statistics.median(epoch_seconds(dataset, 100 * SMALL_FILES) for _ in range(2 * ROUNDS + 1))
    return seconds / (SMALL_FILES / AT_ONCE * DELAY_SECONDS)


def write_tfrecord(path):
    record, count = np.random.default_rng(0).bytes(4096), LARGE_BYTES // 4096
    with fl.TFRecordWriter(path) as writer:
        for _ in range(count):
            writer.write(record)
    return fl.TFRecordDataset, count


def write_parquet(path):
    rng, rows = np.random.default_rng(0), 100_000
    group = pa.table({f"c{number}": rng.random(rows) for number in range(50)})
    with pq.ParquetWriter(path, group.schema, use_dictionary=False) as writer:
        for _ in range(groups := LARGE_BYTES // group.nbytes):
            writer.write_table(group)
    return fl.ParquetDataset, groups * rows


def large_file(scheme, kind):
    """The rate with the delay over the rate without. The two take turns."""
    with served(scheme) as (folder, url):
        source, count = {"tfrecord": write_tfrecord, "parquet": write_parquet}[kind](folder / "data")
        near, far = (source(url(distance, "data")).batch(1024) for distance in ("near", "far"))
        pairs = [(epoch_seconds(near, count), epoch_seconds(far, count)) for _ in range(ROUNDS)]
    print("MB/s without and with the delay:", [[round(LARGE_BYTES / 1e6 / took) for took in pair] for pair in pairs])
    return statistics.median(without / delayed for without, delayed in pairs)


BENCHMARKS = [
    *(Bound(f"{scheme}: small files", partial(small_files, scheme), at_most=1.5) for scheme in ("http", "s3")),
    *(
        Bound(f"{scheme}: large {kind}", partial(large_file, scheme, kind), at_least=0.7)
        for scheme in ("http", "s3")
        for kind in ("tfrecord", "parquet")
    ),
]

if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        print(f"127.0.0.1:{web.server_port}", flush=True)
        web.serve_forever()
