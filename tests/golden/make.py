"""Writes the golden files of the current checkpoint version: `make golden`.

A released folder, which holds that release's api.txt, is never written again. A change of format then takes a new
version and a new folder.
"""

import gzip
import io
import json
import logging
import pickle
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from pyarrow import feather

import feedline as fl
from feedline.iterators.checkpoints.state import VERSION

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
import golden_cases as cases
from megatron_writer import write_megatron
from pictures import png
from recordio_writer import chunk


def write_data(folder):
    folder.mkdir()
    for name, count in {"a": 12, "b": 3, "c": 7}.items():
        (folder / f"{name}.txt").write_text("".join(f"{name}{n:02}\n" for n in range(count)))
    (folder / "lines.gz").write_bytes(gzip.compress((folder / "a.txt").read_bytes(), mtime=0))
    rows = [{"n": n, "word": "w" * (n % 3 + 1)} for n in range(12)]
    (folder / "table.csv").write_text("n,word\n" + "".join(f"{row['n']},{row['word']}\n" for row in rows))
    (folder / "table.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    fl.Dataset.from_sequence(rows).write_parquet(folder / "table.parquet")
    feather.write_feather(pq.read_table(folder / "table.parquet"), folder / "table.arrow", "uncompressed", chunksize=7)
    with fl.TFRecordWriter(folder / "examples.tfrecord") as writer:
        for n in range(12):
            writer.write(fl.encode_example({"n": n, "tokens": np.arange(n % 4 + 1)}))
    (folder / "records.recordio").write_bytes(b"".join(chunk([b"%d-%d" % (i, j) for j in range(4)]) for i in range(3)))
    write_megatron(folder / "tokens", [range(n, n + n % 4) for n in range(12)])
    for number, name in enumerate(["cat/1.png", "cat/2.png", "dog/1.png"]):
        (path := folder / "pictures" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(np.arange(48).reshape(6, 8, 1) * (number + 2), 8, 0))
    with gzip.GzipFile(folder / "samples.tar.gz", "wb", mtime=0) as file, tarfile.open(None, "w", file) as archive:
        for n in range(9):
            for field in ("cls", "txt"):
                member = tarfile.TarInfo(f"{n}.{field}")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"%d" % n))


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in entries.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    write_data(Path("data"))
    cases.pin_times()
    states, expected = {}, {}
    for name, make_program in cases.PROGRAMS.items():
        with cases.started(make_program) as program:
            program.begin()
            states[name] = program.saved.state_dict()
            expected[name] = program.go_on()
    with cases.started(cases.saver) as program:
        program.begin()
        program.saved.save("saver", 5)
        expected["saver"] = program.go_on()
    with iter(cases.numbers()) as iterator:
        cases.take(iterator, 5)
        iterator.save("iterator.json")
        expected["file"] = cases.take(iterator)
    for name, ds in cases.cached([]).items():
        expected[f"cache of {name}"] = cases.plain(ds)
    for name, ds in cases.indexed().items():
        expected[f"index of {name}"] = cases.plain(ds)
    Path("pickles").mkdir()
    for protocol in (2, 5):
        Path(f"pickles/own-types-{protocol}.pickle").write_bytes(pickle.dumps(cases.own_types(3), protocol))
    expected["pickles"] = cases.plain(cases.own_types(3))
    write_json("states.json", states)
    write_json("expected.json", expected)
    shutil.rmtree("scratch")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    target = Path(__file__).resolve().with_name(f"v{VERSION}")
    if (target / "api.txt").exists():
        sys.exit(f"Version {VERSION} is released, and {target} must stay as it is.")
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    with chdir(target):
        main()
