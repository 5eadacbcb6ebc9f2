"""CSV, JSON Lines and Parquet: speed beside bare pyarrow, and what ten times the file costs."""

import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import data
import numpy as np
from harness import Bound, Ratio, rate

BATCH = 512
PARQUET_ROWS = 2_000_000
SMALL_ROWS = {"csv": 400_000, "jsonl": 60_000, "parquet": 1_000_000}


def _table(rows, rng):
    import pyarrow as pa

    floats = {f"x{n}": rng.random(rows, np.float32) for n in range(8)}
    return pa.table(floats | {f"k{n}": rng.integers(0, 1000, rows) for n in range(4)})


def _file(kind, rows):
    """Twelve numeric columns, like the `csv` workload. A Parquet file is one row group, the hardest to stream."""
    import pyarrow.csv
    import pyarrow.parquet as pq

    path = data.ROOT / "tables" / f"{rows}.{kind}"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished, rng = path.with_suffix(".partial"), np.random.default_rng(0)
        if kind == "parquet":
            pq.write_table(_table(rows, rng), unfinished, row_group_size=rows)
        elif kind == "csv":
            pyarrow.csv.write_csv(_table(rows, rng), unfinished)
        else:
            lines = "".join(json.dumps(row) + "\n" for row in _table(10_000, rng).to_pylist())
            unfinished.write_text(lines * (rows // 10_000))
        unfinished.rename(path)
    return str(path)


def _shuffled(kind, path):
    import feedline as fl

    source = {"csv": fl.CsvDataset, "jsonl": fl.JsonLinesDataset, "parquet": fl.ParquetDataset}[kind]
    return source(path).shuffle(10_000, seed=0).batch(BATCH)


def parquet_feedline():
    return rate(partial(iter, _shuffled("parquet", _file("parquet", PARQUET_ROWS))), PARQUET_ROWS)


def parquet_pyarrow():
    import pyarrow.parquet as pq

    path = _file("parquet", PARQUET_ROWS)
    return rate(lambda: pq.ParquetFile(path).iter_batches(BATCH), PARQUET_ROWS, len)


def one_pass(kind, path):
    """Seconds and peak megabytes, after a first batch has paid for the imports."""
    from harness import peak_megabytes

    ds = _shuffled(kind, path)
    next(iter(ds))
    start = time.process_time()
    for _ in ds:
        pass
    return time.process_time() - start, peak_megabytes()


def _growth(kind, figure):
    figures = []
    for rows in SMALL_ROWS[kind], 10 * SMALL_ROWS[kind]:
        program = f"import bench_tables; print(*bench_tables.one_pass({kind!r}, {_file(kind, rows)!r}))"
        printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
        figures.append(float(printed.split()[figure]))
    return figures[1] / figures[0]


def _time_growth(kind):
    return statistics.median(_growth(kind, 0) for _ in range(5))


def csv_time():
    return _time_growth("csv")


def csv_memory():
    return _growth("csv", 1)


def json_lines_time():
    return _time_growth("jsonl")


def json_lines_memory():
    return _growth("jsonl", 1)


def parquet_time():
    return _time_growth("parquet")


def parquet_memory():
    return _growth("parquet", 1)


def columnar_rate(workload, library):
    import columnar

    expected = columnar.KEPT_ROWS if "filter" in workload else columnar.ROWS
    return rate(getattr(columnar, f"{workload}_{library}")(), expected)


def beside(workload, peers, bar):
    others = {peer: partial(columnar_rate, workload, peer) for peer in peers}
    return Ratio(workload, partial(columnar_rate, workload, "feedline"), others, at_least=bar)


def sliding_window_seconds():
    """For a million rows of two columns, with the windows of 32 taken one by one."""
    import feedline as fl

    rows = fl.Dataset.from_tensor_slices({"x": np.ones((1_000_000, 4), np.float32), "y": np.arange(1_000_000)})
    start = time.perf_counter()
    if sum(1 for _ in rows.sliding_window(32)) != 1_000_000 - 31:
        raise SystemExit("Windows were lost")
    return time.perf_counter() - start


def first_row_of_wide_file(library):
    """Columns a second, in opening a file of 10,000 and reading its first row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    import feedline as fl

    path = data.ROOT / "tables" / "wide.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({f"c{n}": np.arange(100.0) for n in range(10_000)}), path)
    if library == "pyarrow":
        return rate(lambda: next(pq.ParquetFile(path).iter_batches()).slice(0, 1).to_pylist(), 10_000, len)
    return rate(lambda: fl.ParquetDataset(path).take(1), 10_000, len)


BENCHMARKS = [
    *(beside(workload, ["pyarrow"], 0.5) for workload in ("fill_missing", "filters", "vectorized_filter")),
    Bound("sliding_window", sliding_window_seconds, at_most=2, unit=" s"),
    Ratio(
        "wide_parquet",
        partial(first_row_of_wide_file, "feedline"),
        {"pyarrow": partial(first_row_of_wide_file, "pyarrow")},
        at_least=0.5,
    ),
    Ratio("parquet_shuffled", parquet_feedline, {"iter_batches": parquet_pyarrow}, at_least=0.5),
    *(Bound(f"{f.__name__}_at_10x", f, at_most=12, unit="x") for f in (csv_time, json_lines_time, parquet_time)),
    *(Bound(f"{f.__name__}_at_10x", f, at_most=1.2, unit="x") for f in (csv_memory, json_lines_memory, parquet_memory)),
]
