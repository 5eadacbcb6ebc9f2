"""No cliffs: the cost of an element as one size grows a hundredfold, and after changes that should be harmless."""

import json
import time
from functools import partial
from itertools import islice

import data
import numpy as np
from harness import Bound

import feedline as fl

D = fl.Dataset
FOLDER = data.ROOT / "cliffs"


def seconds_each(elements, clock=time.process_time):
    """For an endless dataset, after a warm-up. Both last long enough for many of the largest blocks."""
    with iter(elements) as it:
        for seconds in (0.5, 1.5):
            began, count = clock(), 0
            while (spent := clock() - began) < seconds:
                count += sum(1 for _ in islice(it, 1 + count // 16))
    return spent / count


def spread(cost, smallest):
    """The highest cost over the lowest, at one size, ten times that and a hundred times."""
    costs = [globals()[cost](smallest * factor) for factor in (1, 10, 100)]
    return max(costs) / min(costs)


def written(name, write):
    if not (path := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(partial_path := path.with_name(f"partial-{name}"))
        partial_path.rename(path)
    return str(path)


def text_files(count, lines=2000):
    return [written(f"{n}.txt", lambda path: path.write_text("a line of text\n" * lines)) for n in range(count)]


def member(number):
    return D.range(10_000).shuffle(100, seed=int(number)).repeat().map(lambda x: x)


def sampled(members):
    return seconds_each(D.sample_from_datasets(list(map(member, range(members))), seed=0).batch(256))


def sampled_by_one_of_eight(members):
    indexable = [D.range(10_000).shuffle(seed=number).repeat().map(lambda x: x) for number in range(members)]
    return seconds_each(D.sample_from_datasets(indexable, seed=0).shard(8, 3).batch(256))


def mixed(members):
    return seconds_each(D.mix({str(number): member(number) for number in range(members)}).batch(256))


def interleaved(cycle):
    return seconds_each(D.range(cycle).interleave(member, cycle).batch(256))


def files_in_turns(cycle):
    return seconds_each(D.from_sequence(text_files(cycle)).repeat().interleave(fl.TextLineDataset, cycle).batch(256))


def files_in_order(count):
    return seconds_each(fl.TextLineDataset(text_files(count)).repeat().batch(256))


def files_by_index(count):
    lines, rng = fl.TextLineDataset(text_files(count), index=True, index_dir=FOLDER), np.random.default_rng(0)
    length = len(lines)
    return seconds_each(D.counter().map(lambda _: lines[rng.integers(length)]))


def table_value(kind, columns):
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    def write(path):
        values = np.random.default_rng(0).integers(0, 1000, (columns, 4_000_000 // columns))
        table = pa.table({f"c{number}": column for number, column in enumerate(values)})
        if kind == "jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in table.slice(0, len(table) // 4).to_pylist()))
        else:
            (pyarrow.csv.write_csv if kind == "csv" else pyarrow.parquet.write_table)(table, path)

    source = {"csv": fl.CsvDataset, "parquet": fl.ParquetDataset, "jsonl": fl.JsonLinesDataset}[kind]
    return seconds_each(source(written(f"{columns}.{kind}", write)).repeat().batch(256)) / columns


parquet_value, csv_value, json_value = (partial(table_value, kind) for kind in ("parquet", "csv", "jsonl"))


def record_byte(size):
    def write(path):
        with fl.TFRecordWriter(path) as writer:
            for _ in range(32_000_000 // size):
                writer.write(bytes(size))

    records = fl.TFRecordDataset(written(f"{size}.tfrecord", write))
    return seconds_each(records.repeat().shuffle(256, seed=0).batch(32)) / size


def generated_over_listed(batch_size):
    """The cost of files whose paths come from a generator, over that of the same files in a list."""
    paths = text_files(4)

    def cost(names):
        lines = names.repeat().interleave(fl.TextLineDataset, 4).map(len)
        return seconds_each(lines.batch(batch_size) if batch_size else lines)

    return cost(D.from_generator(lambda: paths)) / cost(D.from_sequence(paths))


def small_prefetch_over_none():
    numbers = D.counter().map(lambda x: x)
    return seconds_each(numbers.prefetch(2).batch(256)) / seconds_each(numbers.batch(256))


def slow_calls_over_their_work(batch_size):
    """The time of a vectorized function that waits 15 ms and 0.1 ms for each row, over the latter alone."""
    rows = D.counter().map(lambda rows: time.sleep(0.015 + 1e-4 * len(rows)) or rows, vectorized=True)
    return seconds_each(rows.batch(batch_size) if batch_size else rows, time.perf_counter) / (batch_size or 1) / 1e-4


SWEEPS = {
    "sampled_members_3_to_300": ("sampled", 3),
    "sharded_members_3_to_300": ("sampled_by_one_of_eight", 3),
    "mixed_members_3_to_300": ("mixed", 3),
    "cycle_4_to_400": ("interleaved", 4),
    "cycle_of_files_2_to_200": ("files_in_turns", 2),
    "files_10_to_1000": ("files_in_order", 10),
    "indexing_files_10_to_1000": ("files_by_index", 10),
    "parquet_columns_10_to_1000": ("parquet_value", 10),
    "csv_columns_10_to_1000": ("csv_value", 10),
    "json_fields_10_to_1000": ("json_value", 10),
    "record_1_kb_to_100_kb": ("record_byte", 1000),
}

BENCHMARKS = [
    *(Bound(name, partial(spread, *sweep), at_most=3, unit="x") for name, sweep in SWEEPS.items()),
    Bound("generated_paths", partial(generated_over_listed, None), at_most=3, unit="x"),
    Bound("generated_paths_in_batches", partial(generated_over_listed, 32), at_most=3, unit="x"),
    Bound("prefetch_2_before_batch", small_prefetch_over_none, at_most=3, unit="x"),
    Bound("calls_of_15_ms", partial(slow_calls_over_their_work, None), at_most=3, unit="x"),
    Bound("calls_of_15_ms_in_batches", partial(slow_calls_over_their_work, 64), at_most=3, unit="x"),
]
