"""The workloads on Parquet and Arrow tables, for Feedline and for the few lines that people write around a bare reader.

Each function returns what starts an epoch. The bare readers shuffle a row group or a file at a time, and cannot resume.
"""

from concurrent.futures import ThreadPoolExecutor

import data
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import feedline as fl

FILES, FILE_ROWS, GROUP_ROWS, BATCH = 4, 131_072, 65_536, 1024
ROWS = FILES * FILE_ROWS
# The filters keep the rows whose number ends in 0 to 2, which lie in every row group.
KEPT_ROWS = FILES * sum(row % 10 < 3 for row in range(FILE_ROWS))
FILLS = {"count": -1, "price": np.float32("nan"), "tag": ""}


def _clicks(rng):
    """13 floats, 26 ids, and a list of 1 to 20 more."""
    edges = np.concatenate([[0], np.cumsum(rng.integers(1, 21, FILE_ROWS))])
    history = pa.ListArray.from_arrays(edges.astype(np.int32), rng.integers(1 << 20, size=edges[-1]))
    floats = {name: rng.random(FILE_ROWS, np.float32) for name in data.DENSE}
    return floats | {name: rng.integers(1 << 20, size=FILE_ROWS) for name in data.SPARSE} | {"history": history}


def _gaps(rng):
    """A tenth of each kind of column is missing."""
    tags = np.array([f"tag {n}" for n in range(1000)], object)
    columns = {
        "count": rng.integers(1000, size=FILE_ROWS),
        "price": rng.random(FILE_ROWS, np.float32),
        "tag": rng.choice(tags, FILE_ROWS),
    }
    gappy = {name: pa.array(values, mask=rng.random(FILE_ROWS) < 0.1) for name, values in columns.items()}
    return {"digit": np.arange(FILE_ROWS) % 10} | gappy


def _digits(rng):
    return {"digit": np.arange(FILE_ROWS) % 10} | _clicks(rng)


def files(make):
    folder = data.ROOT / "tables" / make.__name__.strip("_")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.parquet" for number in range(FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            pq.write_table(pa.table(make(np.random.default_rng(number))), path.with_suffix(".partial"), GROUP_ROWS)
            path.with_suffix(".partial").rename(path)
    return list(map(str, paths))


def _row_groups(make):
    return [(file, number) for file in map(pq.ParquetFile, files(make)) for number in range(file.num_row_groups)]


def _one_ahead(read, items):
    """`map`, with the next result being made on another thread."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read, items[0])
        for item in items[1:]:
            ready, coming = coming.result(), pool.submit(read, item)
            yield ready
        yield coming.result()


def _batches(tables):
    """Dicts of NumPy views. A list column is its values and offsets."""
    for table in tables:
        arrays, lists = {}, {}
        for name, chunked in zip(table.column_names, table.columns, strict=True):
            column = chunked.chunk(0) if chunked.num_chunks == 1 else chunked.combine_chunks()
            if column.type.num_fields:
                lists[name] = column.values.to_numpy(), column.offsets.to_numpy()
            else:
                arrays[name] = column.to_numpy(zero_copy_only=False)
        for start in range(0, len(table), BATCH):
            batch = {name: array[start : start + BATCH] for name, array in arrays.items()}
            for name, (values, offsets) in lists.items():
                edges = offsets[start : start + BATCH + 1]
                batch[name] = values[edges[0] : edges[-1]], edges - edges[0]
            yield batch


def parquet_feedline():
    return fl.ParquetDataset(files(_clicks)).shuffle(10_000, seed=0).ragged_batch(BATCH).prefetch().__iter__


def parquet_pyarrow():
    def shuffled(group):
        table = group[0].read_row_group(group[1])
        return table.take(np.random.permutation(len(table)))

    return lambda: _batches(_one_ahead(shuffled, _row_groups(_clicks)))


def parquet_polars():
    import polars as pl

    def shuffled(path):
        return pl.read_parquet(path).sample(fraction=1, shuffle=True).to_arrow()

    return lambda: _batches(_one_ahead(shuffled, files(_clicks)))


def fill_missing_feedline():
    return fl.ParquetDataset(files(_gaps)).fill_missing({"count": -1}).batch(BATCH).__iter__


def fill_missing_pyarrow():
    def filled(file, number):
        table = file.read_row_group(number)
        return pa.table({"digit": table["digit"]} | {name: table[name].fill_null(fill) for name, fill in FILLS.items()})

    return lambda: _batches(filled(*group) for group in _row_groups(_gaps))


def filters_feedline():
    return fl.ParquetDataset(files(_digits), filters=[("digit", "<", 3)]).ragged_batch(BATCH).__iter__


def filters_pyarrow():
    return lambda: _batches(pq.read_table(path, filters=[("digit", "<", 3)]) for path in files(_digits))


def vectorized_filter_feedline():
    kept = fl.ParquetDataset(files(_digits)).filter(lambda batch: batch["digit"] < 3, vectorized=True)
    return kept.ragged_batch(BATCH).__iter__


def vectorized_filter_pyarrow():
    def kept(file, number):
        table = file.read_row_group(number)
        return table.filter(pc.less(table["digit"], 3))

    return lambda: _batches(kept(*group) for group in _row_groups(_digits))
