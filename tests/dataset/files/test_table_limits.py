"""Hostile files are refused, and bulky ones streamed, in a process whose memory is capped."""

import gzip
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs RLIMIT_DATA")

CAPPED = """
import resource
import feedline as fl
import pyarrow.compute, pyarrow.csv, pyarrow.parquet

used = int(open("/proc/self/status").read().partition("VmData:")[2].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20),) * 2)
"""
SMALL_POOLS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1"}


def test_bombs_are_refused_at_the_limit(tmp_path, run_python):
    for name, start, filler in [("endless", b"", b"x"), ("quote", b'a,b\n1,2\n3,"', b"x" * 31 + b"\n")]:
        member = gzip.compress(filler * ((1 << 22) // len(filler)))
        (tmp_path / name).write_bytes(gzip.compress(start) + member * 256)
    script = """
for source, name in [(fl.CsvDataset, "endless"), (fl.CsvDataset, "quote"), (fl.JsonLinesDataset, "endless")]:
    try:
        list(source(name, max_record_bytes=8 << 20))
    except fl.DataLossError as error:
        print(error)
"""
    messages = run_python(CAPPED + script, env=SMALL_POOLS).stdout.splitlines()
    assert [message.partition(":")[0] for message in messages] == [
        "endless, line 1",
        "quote, line 3",
        "endless, line 1",
    ]
    assert all("max_record_bytes=8388608" in message for message in messages)


def test_a_repeated_parquet_value_is_not_expanded_all_at_once(tmp_path, run_python):
    column = pa.DictionaryArray.from_arrays([0] * 2000, [b"x" * 250_000])
    pq.write_table(pa.table({"blob": column}), tmp_path / "plain", store_schema=False)
    pq.write_table(pa.table({"blob": column}), tmp_path / "coded")
    script = 'print(sum(len(row["blob"]) for row in fl.ParquetDataset(["plain", "coded"])))'
    assert int(run_python(CAPPED + script, env=SMALL_POOLS).stdout) == 4000 * 250_000
