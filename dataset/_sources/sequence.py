"""`from_sequence`: a map from indexes to items, so that only the items that are wanted get looked up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from feedline._operators.map import Map
from feedline._sources.range import Range
from feedline.formats.columns.blocks import Block, ListBlock
from feedline.formats.columns.trees import copy_arrays
from feedline.formats.errors import InvalidArgumentError
from feedline.formats.pickling import content_checksum
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import Source
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.parallelism import SERIAL
from feedline.iterators.runtime.aliasing import Loan, secured_attribute
from feedline.iterators.runtime.borrowers import borrowing
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import EachElement, Outcome, Transform


@dataclass(eq=False)
class _Lookup:
    sequence: Any

    def __call__(self, index: Any) -> Any:
        return copy_arrays(self.sequence[int(index)])

    def secure(self, lent: Loan) -> None:
        # A class with a look-up of its own is code, as a function is, and may refer to a whole corpus.
        kind = type(self.sequence)
        if hasattr(kind, "nbytes") or not isinstance(getattr(kind, "__getitem__", None), FunctionType):
            self.sequence = secured_attribute(self, "sequence", lent)

    def all_at_once(self, block: Block, labels: Sequence[int]) -> Outcome:
        try:
            return ListBlock(list(map(self, block.elements()))), None
        except Exception:
            return EachElement(self)(block, labels)


@node
class FromSequence(Map, Source):
    name = "from_sequence"

    def transform(self, context: Context, labels: Labels) -> Transform:
        assert isinstance(self.function, _Lookup)
        # A look-up in these runs no code that could write over an earlier item.
        is_inert = type(self.function.sequence) in (list, tuple, dict, np.ndarray)
        return self.function.all_at_once if is_inert else super().transform(context, labels)

    def content_key(self) -> str:
        assert isinstance(self.function, _Lookup)
        return str(content_checksum(self.function.sequence))

    def details(self) -> dict[str, Any]:
        assert isinstance(self.function, _Lookup)
        return {"function": type(self.function.sequence).__name__}


def make_sequence(obj: Any) -> Node:
    if not (hasattr(obj, "__len__") and hasattr(obj, "__getitem__")):
        raise InvalidArgumentError(
            f"from_sequence needs __len__ and __getitem__, which {type(obj).__name__} lacks. Use from_generator."
        )
    if isinstance(obj, Mapping) and obj and 0 not in obj:
        raise InvalidArgumentError(
            "from_sequence looks up 0, 1, 2 and so on. For a dict of columns, use from_tensor_slices."
        )
    return FromSequence(Range(0, len(obj), 1), borrowing(_Lookup(obj)), SERIAL)
