"""The methods of tf.data that `Dataset` leaves out on purpose."""

from __future__ import annotations

from typing import Any, NoReturn

_INSTEAD = {
    "fingerprint": "Leave it out: each checkpoint holds one, and a restore checks it.",
    "load": "Write fl.TFRecordDataset(paths) or fl.ParquetDataset(path), after write_tfrecords or write_parquet.",
    "options": "Leave it out: the order is always deterministic, and explain() shows how each stage will run.",
    "random": "Write Dataset.counter().random_map(lambda _, rng: rng.integers(2**32), seed).",
    "save": "Write ds.write_tfrecords(prefix) or ds.write_parquet(path). For a place in the data, iter(ds).save(path).",
    "snapshot": "Write ds.cache(path).",
    "sparse_batch": "Write ds.ragged_batch(batch_size).",
    "with_options": "Leave it out: the order is always deterministic. For threads, pass num_parallel_calls to map.",
}


class _LeftOut:
    """Unlike `__getattr__`, it answers for the class too, and hides no `AttributeError` from inside a property."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise AttributeError(f"Feedline's Dataset has no {self._name}, which tf.data has. {_INSTEAD[self._name]}")


def explain_what_is_left_out(cls: type) -> None:
    for name in _INSTEAD:
        setattr(cls, name, _LeftOut(name))
