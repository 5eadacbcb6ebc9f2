"""`random_map`: a map whose function also gets a generator of that element's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from feedline._operators.map import Map
from feedline.formats.arguments import function
from feedline.formats.columns.blocks import Block
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import hidden_shards
from feedline.iterators.plans.nodes import Node, Randomness, node
from feedline.iterators.plans.parallelism import parallelism
from feedline.iterators.plans.permutation import draws
from feedline.iterators.plans.random_keys import Seed, seed_argument
from feedline.iterators.runtime.aliasing import is_dear_to_copy
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Outcome, Transform, call_each


@node
class RandomMap(Map):
    seed: Seed

    name = "random_map"

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def randomness(self) -> Randomness:
        return Randomness(self.seed)

    def transform(self, context: Context, labels: Labels) -> Transform:
        return _WithGenerators(self.function, context.key(self, "random_map", hidden_shards(self, labels)))


@dataclass(eq=False)
class _WithGenerators:
    function: Callable[..., Any]
    key: int

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        words = draws(self.key, np.asarray(labels, np.int64)[:, None] * 4 + np.arange(4))
        elements = block.elements()
        calls = (
            (*element, generator) if type(element) is tuple else (element, generator)
            for element, generator in zip(elements, map(_generator_maker(), words), strict=True)
        )
        return call_each(self.function, calls, lends=is_dear_to_copy(elements[0]))


class _Hashed:
    """A seed sequence whose words are already well mixed. `SeedSequence` takes ten times as long to do that again."""

    def __init__(self, words: Any) -> None:
        self._words = words
        self._spawner: Any = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == len(self._words) and dtype == np.uint64:
            return self._words
        return np.random.SeedSequence(self._words).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        self._spawner = self._spawner or np.random.SeedSequence(self._words)
        return self._spawner.spawn(n_children)


@cache
def _generator_maker() -> Callable[[Any], Any]:
    # `numpy.random` is slow to import, so it waits until here.
    from numpy.random import PCG64, Generator
    from numpy.random.bit_generator import ISpawnableSeedSequence

    ISpawnableSeedSequence.register(_Hashed)
    return lambda words: Generator(PCG64(_Hashed(words)))  # type: ignore[arg-type]


def make_random_map(source: Node, map_func: Any, seed: Any, calls: Any, executor: Any) -> Node:
    return RandomMap(source, function("map_func", map_func), parallelism(calls, executor), seed_argument(seed))
