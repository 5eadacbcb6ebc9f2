"""JSON Lines, CSV, tar and gzip, beside a few lines around the bare readers. Those shuffle less, and cannot resume."""

import gzip
import io
import json
import random
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby, islice

import data
import numpy as np
from harness import Ratio, rate

SHARDS = 4
# name: (records, the shuffle's buffer, batch size)
SIZES = {
    "jsonl": (60_000, 10_000, 256),
    "csv": (400_000, 10_000, 512),
    "tar": (8_000, 1_000, 64),
    "tar_small": (20_000, 1_000, 64),
}
WIDE_COLUMNS = 10_000


def _texts(count, rng):
    """About 2 KB each, of words with Zipf's frequencies. Some have quotes, line breaks or letters beyond ASCII."""
    vocabulary = [bytes(rng.integers(97, 123, size, np.uint8)).decode() for size in rng.integers(2, 10, 20_000)]
    vocabulary[8:400:100] = "done.\n", '"yes"', "naïve", "don\u2019t"
    words = np.array(vocabulary, object)[rng.zipf(1.1, 600 * count) % len(vocabulary)]
    return [" ".join(words[600 * n :][:size]) for n, size in enumerate(rng.integers(60, 600, count))]


def _json_lines(count, rng):
    rows = ({"id": n, "text": text, "meta": {"score": rng.random()}} for n, text in enumerate(_texts(count, rng)))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _archive(field, contents):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for number, content in enumerate(contents):
            for suffix, value in (field, content), ("cls", b"7"), ("json", b'{"id": %d}' % number):
                member = tarfile.TarInfo(f"{number:06}.{suffix}")
                member.size = len(value)
                archive.addfile(member, io.BytesIO(value))
    return out.getvalue()


def _shard(kind, rng):
    import pyarrow as pa

    count = SIZES[kind if kind in SIZES else "jsonl"][0] // SHARDS
    if kind == "jsonl":
        return pa.compress(_json_lines(count, rng), "zstd", asbytes=True)
    if kind == "gzip":
        return gzip.compress(_json_lines(count // 4, rng), 6) * 4
    if kind == "tar":
        return _archive("jpg", map(rng.bytes, rng.integers(30_000, 70_000, count)))
    return _archive("txt", map(str.encode, _texts(count, rng)))


def _files(kind):
    if kind == "csv":
        return data.files("csv")
    paths = [data.ROOT / "formats" / f"{kind}-{number}{'.zst' * (kind == 'jsonl')}" for number in range(SHARDS)]
    for number, path in enumerate(paths):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_bytes(_shard(kind, np.random.default_rng(number)))
            path.with_suffix(".partial").rename(path)
    return list(map(str, paths))


def feedline(kind):
    import feedline as fl

    source = {
        "jsonl": partial(fl.JsonLinesDataset, columns=["text"]),
        "csv": partial(fl.CsvDataset, record_defaults=[0.0] * 8 + [0] * 4),
    }.get(kind, fl.TarDataset)
    records, buffer, size = SIZES[kind]
    return rate(source(_files(kind)).shuffle(buffer, seed=0).batch(size).prefetch().__iter__, records)


def _table_rate(kind, shuffled_columns):
    """Each file is read and shuffled whole, while the one before is cut into batches."""
    records, _, size = SIZES[kind]

    def epoch():
        with ThreadPoolExecutor(1) as reader:
            for columns in reader.map(shuffled_columns, _files(kind)):
                arrays = [column.to_numpy() for column in columns]
                yield from ([array[at : at + size] for array in arrays] for at in range(0, len(arrays[0]), size))

    return rate(epoch, records)


def pyarrow(kind):
    import pyarrow as pa
    from pyarrow import csv
    from pyarrow import json as arrow_json

    types = {f"f{n}": pa.float32() if n < 8 else pa.int64() for n in range(12)}
    text_only = arrow_json.ParseOptions(pa.schema({"text": pa.string()}), unexpected_field_behavior="ignore")

    def shuffled_columns(path):
        if kind == "jsonl":
            table = arrow_json.read_json(path, parse_options=text_only)
        else:
            table = csv.read_csv(
                path, csv.ReadOptions(column_names=[*types]), None, csv.ConvertOptions(column_types=types)
            )
        return table.take(np.random.permutation(len(table))).columns

    return _table_rate(kind, shuffled_columns)


def polars(kind):
    import polars as pl

    types = {f"f{n}": pl.Float32 if n < 8 else pl.Int64 for n in range(12)}
    read = {
        "jsonl": partial(pl.read_ndjson, schema={"text": pl.String}),
        "csv": partial(pl.read_csv, has_header=False, schema=types),
    }[kind]
    return _table_rate(kind, lambda path: read(path).sample(fraction=1, shuffle=True).get_columns())


def spdl(kind):
    from spdl.io import iter_tarfile

    records, buffer, size = SIZES[kind]

    def samples():
        for path in _files(kind):
            with open(path, "rb") as file:
                members = ((*name.split(".", 1), content) for name, content in iter_tarfile(file))
                for key, group in groupby(members, lambda member: member[0]):
                    yield {"__key__": key} | {field: content for _, field, content in group}

    def epoch():
        remaining = samples()
        while held := list(islice(remaining, buffer // size * size)):
            random.shuffle(held)
            for at in range(0, len(held), size):
                yield {field: [sample[field] for sample in held[at : at + size]] for field in held[0]}

    return rate(epoch, records, lambda batch: len(batch["cls"]))


def whole_rows():
    import feedline as fl

    return rate(fl.JsonLinesDataset(_files("jsonl")).batch(256).prefetch().__iter__, SIZES["jsonl"][0])


def whole_rows_by_json():
    import feedline as fl

    rows = fl.TextLineDataset(_files("jsonl")).map(json.loads)
    return rate(rows.batch(256).prefetch().__iter__, SIZES["jsonl"][0])


def gzip_lines():
    import feedline as fl

    return rate(fl.TextLineDataset(_files("gzip"), encoding=None).batch(256).__iter__, SIZES["jsonl"][0])


def gzip_lines_by_zlib():
    def epoch():
        for path in _files("gzip"):
            with gzip.open(path) as file:
                yield from iter(partial(file.read, 1 << 20), b"")

    return rate(epoch, SIZES["jsonl"][0], lambda piece: np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))


def wide_csv(library):
    """How often a second a file of 10,000 columns gives its first row."""
    import pyarrow.csv

    import feedline as fl

    path, names = data.ROOT / "wide.csv", ",".join(f"c{n}" for n in range(WIDE_COLUMNS))
    np.savetxt(path, np.random.default_rng(0).random((100, WIDE_COLUMNS)), "%.4f", ",", header=names, comments="")
    first_row = {
        "feedline": lambda: next(iter(fl.CsvDataset(path))),
        "pyarrow": lambda: pyarrow.csv.read_csv(path).slice(0, 1).to_pylist()[0],
    }[library]
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        assert len(first_row()) == WIDE_COLUMNS
        seconds.append(time.perf_counter() - start)
    return 1 / min(seconds)


def beside(kind, peers, bar):
    return Ratio(kind, partial(feedline, kind), {peer: partial(globals()[peer], kind) for peer in peers}, bar)


BENCHMARKS = [
    Ratio("whole_json_rows", whole_rows, {"json.loads": whole_rows_by_json}, 2.0),
    Ratio("gzip_lines", gzip_lines, {"zlib": gzip_lines_by_zlib}, 1.8),
    Ratio("wide_csv", partial(wide_csv, "feedline"), {"pyarrow": partial(wide_csv, "pyarrow")}, 0.5),
]
