"""`bucket_by_sequence_length`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from feedline._operators.batch import padded_spec, typing_empty_lists
from feedline._operators.grouping import Grouping
from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import function, integer
from feedline.formats.columns.batching import LeafBatcher, dense_batches, make_batches
from feedline.formats.columns.blocks import ListBlock
from feedline.formats.columns.padding import Padding
from feedline.formats.columns.trees import map_leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.nodes import INFINITE, UNKNOWN, Node, node
from feedline.iterators.plans.prose import function_name
from feedline.iterators.plans.specs import with_first_axis
from feedline.iterators.probing import spec_while_running


@node
class Bucket(Grouping):
    length_func: Callable[..., Any]
    boundaries: list[int]
    batch_sizes: list[int]
    padding: Padding | None
    pad_to_boundary: bool
    drop_remainder: bool

    name = "bucket_by_sequence_length"

    def settings(self) -> dict[str, Any]:
        return {
            "bucket_boundaries": self.boundaries,
            "bucket_batch_sizes": self.batch_sizes,
            "pad_to_bucket_boundary": self.pad_to_boundary,
            "drop_remainder": self.drop_remainder,
        } | ({"no_padding": True} if self.padding is None else self.padding.settings())

    def details(self) -> dict[str, Any]:
        return {"function": function_name(self.length_func)}

    def spec(self) -> Any:
        spec = self.input.spec()
        return with_first_axis(spec if self.padding is None else padded_spec(spec, self.padding), None)

    def cardinality(self) -> int:
        return count if (count := self.input.cardinality()) in (0, INFINITE) else UNKNOWN

    def key_function(self) -> Callable[..., Any]:
        length_func, boundaries = self.length_func, self.boundaries
        last = len(boundaries) if self.pad_to_boundary else -1

        def bucket_of(*arguments: Any) -> int:
            length = length_func(*arguments)
            bucket = bisect_right(boundaries, length)
            if bucket == last:
                raise InvalidArgumentError(
                    f"With pad_to_bucket_boundary, lengths must be below the last of {boundaries}, and one is {length}"
                )
            return bucket

        return bucket_of

    def size_for(self, key: Any) -> int:
        return self.batch_sizes[int(key)]

    def keeps_remainder(self) -> bool:
        return not self.drop_remainder

    def finisher(self) -> Callable[[Any, list[Any]], Any]:
        batchers: dict[int, LeafBatcher] = {}

        def batch(bucket: int, elements: list[Any]) -> Any:
            if bucket not in batchers:
                batchers[bucket] = typing_empty_lists(self._batcher(bucket, elements[0]), self.input)
            return make_batches(ListBlock(elements), len(elements), batchers[bucket])[0]

        return batch

    def _batcher(self, bucket: int, element: Any) -> LeafBatcher:
        if self.padding is None or not self.pad_to_boundary:
            return self.padding or dense_batches
        length = self.boundaries[bucket] - 1
        if self.padding.shapes is not None:
            return Padding(self.padding.shapes, self.padding.values, length)
        # After a Python function every size counts as unknown, though only the first is the sequence's length.
        spec = spec_while_running(self.input, element)
        first_axes = map_leaves(lambda leaf: leaf.shape and [leaf.shape[0] or length, *leaf.shape[1:]], spec)
        return Padding(first_axes, self.padding.values)


def make_bucket(
    source: Node, length_func: Any, boundaries: Any, sizes: Any, padding: Padding | None, to_boundary: Any, drop: Any
) -> Node:
    if not isinstance(boundaries, Iterable) or not isinstance(sizes, Iterable):
        raise InvalidArgumentError("bucket_boundaries and bucket_batch_sizes must be lists of integers")
    boundaries = [integer("A bucket boundary", boundary, 0) for boundary in boundaries]
    sizes = [integer("A bucket's batch size", size, 1) for size in sizes]
    if any(low >= high for low, high in pairwise(boundaries)):
        raise InvalidArgumentError(f"bucket_boundaries must rise, and {boundaries} do not")
    if len(sizes) != len(boundaries) + 1:
        raise InvalidArgumentError(
            f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, but bucket_batch_sizes has {len(sizes)}"
        )
    length_func = function("element_length_func", length_func)
    warn_if_shards_go_uneven(source, "bucket_by_sequence_length")
    return Bucket(source, length_func, boundaries, sizes, padding, bool(to_boundary), bool(drop))
