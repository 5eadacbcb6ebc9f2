"""PaddlePaddle's readers. A reader is a callable of no arguments that returns an iterable of samples.

Each call of a reader made here starts a new epoch, and returns an iterator with an exact `state_dict`.

>>> numbers = fl.reader.shuffle(lambda: range(5), buf_size=5, seed=0)
>>> [len(samples) for samples in fl.reader.batch(numbers, 2)()]
[2, 2, 1]
"""

from feedline.reader import creator
from feedline.reader._decorators import (
    ComposeNotAligned,
    batch,
    buffered,
    chain,
    compose,
    firstn,
    map_readers,
    shuffle,
    xmap_readers,
)
from feedline.reader._pipe import PipeReader

__all__ = [
    "ComposeNotAligned",
    "PipeReader",
    "batch",
    "buffered",
    "chain",
    "compose",
    "creator",
    "firstn",
    "map_readers",
    "shuffle",
    "xmap_readers",
]
