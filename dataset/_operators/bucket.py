"""`bucket_by_sequence_length`."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from feedline._operators.batch import batches_of, padded_spec
from feedline._operators.grouping import Grouping
from feedline._operators.order_checks import warn_if_shards_go_uneven
from feedline.formats.arguments import function, integer, real_number
from feedline.formats.columns.batching import LeafBatcher, dense_batches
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
    boundaries: list[float]
    batch_sizes: list[int]
    padding: Padding | None
    pad_to_boundary: bool
    drop_remainder: bool
    max_wait: int | None

    name = "bucket_by_sequence_length"

    def settings(self) -> dict[str, Any]:
        waiting = {} if self.max_wait is None else {"max_wait": self.max_wait}
        return (
            {
                "bucket_boundaries": self.boundaries,
                "bucket_batch_sizes": self.batch_sizes,
                "pad_to_bucket_boundary": self.pad_to_boundary,
                "drop_remainder": self.drop_remainder,
            }
            | ({"no_padding": True} if self.padding is None else self.padding.settings())
            | waiting
        )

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

    def longest_wait(self) -> int | None:
        return self.max_wait

    def finisher(self) -> Callable[[Any, list[Any]], Any]:
        batchers: dict[int, LeafBatcher] = {}

        def batch(bucket: int, elements: list[Any]) -> Any:
            if bucket not in batchers:
                batchers[bucket] = self._batcher(bucket, elements[0])
            return batches_of(ListBlock(elements), len(elements), batchers[bucket], self.input)[0]

        return batch

    def _batcher(self, bucket: int, element: Any) -> LeafBatcher:
        if self.padding is None or not self.pad_to_boundary:
            return self.padding or dense_batches
        length = int(self.boundaries[bucket]) - 1
        if self.padding.shapes is not None:
            return Padding(self.padding.shapes, self.padding.values, length)
        # After a Python function every size counts as unknown, though only the first is the sequence's length.
        spec = spec_while_running(self.input, element)
        first_axes = map_leaves(lambda leaf: leaf.shape and [leaf.shape[0] or length, *leaf.shape[1:]], spec)
        return Padding(first_axes, self.padding.values)


def make_bucket(
    source: Node,
    length_func: Any,
    boundaries: Any,
    sizes: Any,
    padding: Padding | None,
    to_boundary: Any,
    drop: Any,
    max_wait: Any,
) -> Node:
    if not isinstance(boundaries, Iterable) or not isinstance(sizes, Iterable):
        raise InvalidArgumentError("bucket_boundaries and bucket_batch_sizes must be lists of numbers")
    boundaries = [real_number("A bucket boundary", boundary, 0) for boundary in boundaries]
    if to_boundary:
        boundaries = [integer("With pad_to_bucket_boundary, a boundary", boundary) for boundary in boundaries]
    sizes = [integer("A bucket's batch size", size, 1) for size in sizes]
    if any(low >= high for low, high in pairwise(boundaries)):
        raise InvalidArgumentError(f"bucket_boundaries must rise, and {boundaries} do not")
    if len(sizes) != len(boundaries) + 1:
        raise InvalidArgumentError(
            f"{len(boundaries)} boundaries make {len(boundaries) + 1} buckets, but bucket_batch_sizes has {len(sizes)}"
        )
    if max_wait is not None:
        max_wait = integer("max_wait", max_wait, 0)
        if drop:
            raise InvalidArgumentError("max_wait gives short batches, and drop_remainder forbids them. Pass only one.")
    length_func = function("element_length_func", length_func)
    warn_if_shards_go_uneven(source, "bucket_by_sequence_length")
    return Bucket(source, length_func, boundaries, sizes, padding, bool(to_boundary), bool(drop), max_wait)
