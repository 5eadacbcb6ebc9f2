"""`fill_missing`."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from feedline._operators.order_checks import warn
from feedline.formats.columns.blocks import Block, join_results
from feedline.formats.columns.failures import until_failure
from feedline.formats.columns.filling import DEFAULT, ITEM, BadValuesError, Filler, batches_alike, note_examples
from feedline.formats.columns.padding import plain_option
from feedline.formats.columns.trees import Path, branch_of, copy_values, describe_path, map_leaves
from feedline.formats.errors import InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import is_impure
from feedline.iterators.plans.nodes import Node, node
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.probing import declared_spec, probe_spec
from feedline.iterators.program import Program
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Outcome, Transform, WholeBlockError
from feedline.iterators.stages.calls import Transforming

# Where nothing declares a type, so many of the first elements show it. A rare column is looked for among more.
_SAMPLE, _LONG_SAMPLE = 1000, 100_000


class _Examples:
    """A value of each column, which is the same wherever a run begins: from the spec, or from the first elements."""

    def __init__(self, plan: Node) -> None:
        self._plan = plan
        self._known: dict[tuple[Path, bool], Any] = {}
        self._sample: dict[Path, Any] | None = None

    def __call__(self, path: Path, needed: bool) -> Any:
        if (path, needed) not in self._known:
            declared = _example_in(declared_spec(self._plan), path)
            self._known[path, needed] = self._sampled(path, needed) if declared is None else declared
        return self._known[path, needed]

    def _sampled(self, path: Path, needed: bool) -> Any:
        found = self._sample = self._first(_SAMPLE, None) if self._sample is None else self._sample
        return (self._first(_LONG_SAMPLE, path) if needed and path not in found else found).get(path)

    def _first(self, count: int, until: Path | None) -> dict[Path, Any]:
        found: dict[Path, Any] = {}
        # The run itself reports what goes wrong, or drops it.
        with suppress(Exception), closing(self._elements()) as elements:
            for element in islice(elements, count):
                note_examples(element, found)
                if until in found:
                    break
        return found

    def _elements(self) -> Generator[Any, None, None]:
        program = Program(self._plan)
        with closing(program.context(0, serial=True).open(program.optimized, None)) as stream:
            while chunk := stream.read(_SAMPLE // 10):
                yield from chunk.block.elements()

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Examples, (self._plan,))


def _example_in(spec: Any, path: Path) -> Any:
    for key in path:
        if isinstance(spec, TensorSpec):
            spec = TensorSpec(spec.shape[1:], spec.dtype) if key is ITEM and spec.shape else None
        else:
            branch = branch_of(spec)
            spec = branch and dict(zip(branch.keys, branch.children(spec), strict=True)).get(key)
    return None if spec is None else map_leaves(_example_of, spec)


def _example_of(spec: TensorSpec) -> Any:
    shape, dtype = spec.shape, spec.dtype
    if not shape:
        return (
            None
            if shape is None or dtype is object
            else dtype()
            if isinstance(dtype, type)
            else np.zeros((), dtype)[()]
        )
    if dtype is object or None in shape[1:]:
        return []
    return np.zeros([size or 0 for size in shape], object if isinstance(dtype, type) else dtype)


@node
class FillMissing(Transforming):
    values: Any

    name = "fill_missing"

    def settings(self) -> dict[str, Any]:
        return {} if self.values is DEFAULT else {"values": plain_option(self.values)}

    def spec(self) -> Any:
        return declared_spec(self.input) or probe_spec(self)

    @cached_property
    def _examples(self) -> _Examples:
        return _Examples(self.input)

    def transform(self, context: Context, labels: Labels) -> Transform:
        if is_impure(self.input):
            return partial(self._fill_by_what_was_seen, {}, {})
        return partial(self._fill, Filler(self._examples))

    def _fill_by_what_was_seen(
        self, seen: dict[Path, Any], unconverted: dict[Path, Any], block: Block, labels: Sequence[int]
    ) -> Outcome:
        """A generator cannot be read a second time, so nothing is known at its start, or just after a restore."""

        def example(path: Path, needed: bool) -> Any:
            for element in block.elements() if path not in seen else ():
                note_examples(element, seen)
            return seen.get(path)

        note_examples(block.slice(0, 1).elements()[0], seen)
        filler = Filler(example)
        for path, given in list(unconverted.items()):
            if (found := example(path, False)) is not None:
                del unconverted[path]
                if not batches_alike(given, found, path):
                    warn(
                        f"fill_missing put {given!r:.80} in {describe_path(path)} before the generator had shown a "
                        f"value there, and so with another type than that of {found!r:.80}. Give it with that type."
                    )
        outcome = self._fill(filler, block, labels)
        unconverted |= filler.unconverted
        return outcome

    def _fill(self, filler: Filler, block: Block, labels: Sequence[int]) -> Outcome:
        def filled(start: int, stop: int) -> Block:
            return filler.block(block if stop - start == len(block) else block.slice(start, stop), self.values)

        pieces, error = until_failure(filled, 0, len(block))
        return join_results(pieces), WholeBlockError(*error.args) if isinstance(error, BadValuesError) else error


def make_fill_missing(source: Node, values: Any) -> Node:
    if callable(values) or isinstance(values, set | Iterator):
        raise InvalidArgumentError(f'values must be a dict by name, such as {{"age": 0}}, or one value, not {values!r}')
    return FillMissing(source, DEFAULT if values is None else copy_values(values))
