"""Writes a `.bin` and its `.idx` in the layout of Megatron-LM's `megatron/core/datasets/indexed_dataset.py`."""

import struct
from pathlib import Path

import numpy as np

CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "u2": 8}


def write_megatron(prefix, sequences, dtype="u2", *, modes=False):
    count, lengths = len(sequences), np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], count, count + 1)
    tables = [lengths, offsets, np.arange(count + 1, dtype="<i8"), np.zeros(count * modes, "i1")]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    np.array([token for sequence in sequences for token in sequence], f"<{dtype}").tofile(f"{prefix}.bin")
