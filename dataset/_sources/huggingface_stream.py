"""`from_huggingface` for a `datasets.IterableDataset`, which is a tree of stages that each keep a state."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from feedline._sources.generator import FromGenerator
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context, drawing_path
from feedline.iterators.plans.kinds import Impure
from feedline.iterators.plans.nodes import Node, Randomness, node
from feedline.iterators.probing import probe_spec
from feedline.iterators.runtime.stream import Cursor, Stream

# Stages whose own state is known to be exact. Any other, such as a shuffle buffer, is restored by replay.
_EXACT = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}


@node
class HuggingFaceStream(Impure):
    dataset: Any

    name = "from_huggingface"

    def settings(self) -> dict[str, Any]:
        generators = [stage.generator for stage in _stages(self.dataset) if hasattr(stage, "generator")]
        seeds = zlib.crc32(repr([generator.bit_generator.state for generator in generators]).encode())
        return {"shards": self.dataset.num_shards, "first_epoch": self.dataset.epoch, "seeds": seeds}

    def randomness(self) -> Randomness:
        # From epoch 1 on, the library shuffles the shards even of a dataset that does not ask for it.
        return Randomness(0, reorders=True)

    def spec(self) -> Any:
        return probe_spec(self)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        dataset = _with_its_own_state(self.dataset)
        # Each pass of a `repeat` needs an order of its own too.
        epoch = context.key(self, "epoch") >> 34 if drawing_path(context.path) else context.epoch
        dataset.set_epoch(dataset.epoch + epoch)
        is_exact = _EXACT.issuperset(type(stage).__name__ for stage in _stages(dataset))
        return FromGenerator(_Resumable if is_exact else _rows, (dataset,)).open(context, cursor)


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """Inside one of torch's workers, `iter(dataset)` would give only that worker's shards."""
    return ({name: column[0] for name, column in batch.items()} for batch in dataset.iter(1))


class _Resumable:
    def __init__(self, dataset: Any) -> None:
        self._rows, self.state_dict, self.load_state_dict = _rows(dataset), dataset.state_dict, dataset.load_state_dict

    def __iter__(self) -> _Resumable:
        return self

    def __next__(self) -> dict[str, Any]:
        return next(self._rows)


def _stages_in(value: Any) -> list[Any]:
    return [item for item in (value if type(value) is list else [value]) if hasattr(type(item), "_init_state_dict")]


def _stages(holder: Any) -> Iterator[Any]:
    for value in vars(holder).values():
        for stage in _stages_in(value):
            yield stage
            yield from _stages(stage)


def _with_its_own_state(holder: Any) -> Any:
    """A copy of the stages and the epoch. A deep copy would also copy the data and the users' functions."""
    twin = object.__new__(type(holder))
    for name, value in vars(holder).items():
        if stages := list(map(_with_its_own_state, _stages_in(value))):
            value = stages if type(value) is list else stages[0]
        vars(twin)[name] = int(value) if name == "_epoch" else value
    return twin


def make_stream(ds: Any) -> Node:
    if ds._formatting is not None and ds._formatting.is_table:
        raise InvalidArgumentError(
            "from_huggingface gives rows, and this stream gives tables. Use ds.with_format(None)."
        )
    return HuggingFaceStream(_with_its_own_state(ds))
