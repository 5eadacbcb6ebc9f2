"""`decode_images`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.arguments import integer
from feedline.formats.columns.batching import split_keys
from feedline.formats.columns.blocks import Array, Block, ListBlock, StructBlock, join_results
from feedline.formats.columns.recycling import Recycler
from feedline.formats.columns.trees import Branch, branch_of
from feedline.formats.errors import Error, InvalidArgumentError
from feedline.formats.images import jpeg
from feedline.formats.images.rendering import Planned, Renderer
from feedline.formats.images.steps import Recipe, Step
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.kinds import hidden_shards
from feedline.iterators.plans.nodes import Node, Randomness, node
from feedline.iterators.plans.parallelism import Parallelism, parallelism
from feedline.iterators.plans.permutation import uniforms
from feedline.iterators.plans.random_keys import Seed, seed_argument
from feedline.iterators.plans.specs import TensorSpec
from feedline.iterators.probing import declared_spec, probe_spec
from feedline.iterators.runtime.pacing import MOST_BYTES_AT_ONCE
from feedline.iterators.runtime.stream import Labels
from feedline.iterators.runtime.transforms import Outcome, OverBudget, Transform, WholeBlockError
from feedline.iterators.stages.calls import Transforming
from feedline.iterators.workers.dispatch import Dispatcher

Key = str | int


class _Fields(NamedTuple):
    """The keys that it replaces. `picture` is None for the element itself."""

    picture: Key | None
    masks: tuple[Key, ...]
    boxes: tuple[Key, ...]


@node
class DecodeImages(Transforming):
    renderer: Renderer
    fields: _Fields
    seed: Seed
    parallelism: Parallelism

    name = "decode_images"

    def settings(self) -> dict[str, Any]:
        recipe, (key, masks, boxes) = self.renderer.recipe, self.fields
        optional = {"masks": list(masks), "boxes": list(boxes), "exif_orientation": self.renderer.exif_orientation}
        settings: dict[str, Any] = {
            "steps": ", ".join(map(repr, recipe.steps)),
            "key": key,
            "channels": recipe.channels,
        }
        settings |= {name: value for name, value in optional.items() if value}
        return settings | ({"seed": self.seed} if recipe.draws else {})

    def details(self) -> dict[str, Any]:
        return self.parallelism.details()

    def remarks(self) -> Iterator[str]:
        if jpeg.partial_decoder() is None:
            yield (
                "Images: the libjpeg-turbo extension is not in use, so JPEGs are decoded beyond their crop, with the "
                "same pixels but more slowly. To get it, install libjpeg-turbo's headers (libjpeg-dev on Debian and "
                "Ubuntu) and reinstall Feedline."
            )

    def randomness(self) -> Randomness | None:
        return Randomness(self.seed) if self.renderer.recipe.draws else None

    def spec(self) -> Any:
        recipe, (key, masks, boxes) = self.renderer.recipe, self.fields
        sides = recipe.size or (None, None)
        picture = TensorSpec(recipe.shape(*sides), recipe.dtype)
        if key is None:
            return picture
        # Only its file knows a mask's dtype and channels.
        spec = (None if masks else declared_spec(self.input)) or probe_spec(self)
        branch = _checked_branch(branch_of(spec), self.fields)
        parts = list(branch.children(spec))
        parts[_place(branch, key)] = picture
        for place in (_place(branch, name) for name in masks):
            parts[place] = TensorSpec((*sides, *parts[place].shape[2:]), parts[place].dtype)
        for name in boxes:
            parts[_place(branch, name)] = TensorSpec((None, 4), np.float32)
        return branch.build(parts)

    def transform(self, context: Context, labels: Labels) -> Transform:
        key = context.key(self, self.name, hidden_shards(self, labels)) if self.randomness() else 0
        return _Decoding(self.renderer, self.fields, key, Recycler())

    def dispatcher(self, context: Context, labels: Labels) -> Dispatcher:
        return Dispatcher(context, self, self.transform(context, labels), self.parallelism)


@dataclass(eq=False)
class _Decoding:
    renderer: Renderer
    fields: _Fields
    random_key: int
    recycler: Recycler

    def __call__(self, block: Block, labels: Sequence[int]) -> Outcome:
        each = self.renderer.recipe.draws
        draws = uniforms(self.random_key, np.asarray(labels, np.int64)[:, None] * each + np.arange(each)).tolist()
        block = block.resolve()
        if self.fields.picture is None:
            results, error = self._decode(block.elements(), {}, {}, draws)
            return results[None], error
        pieces: list[Block] = []
        for run in _alike_runs(block):
            piece, error = self._replace_fields(run, draws[sum(map(len, pieces)) :])
            pieces.append(piece)
            if error is not None:
                break
        return join_results(pieces), error

    def _replace_fields(self, block: Block, draws: list[list[float]]) -> Outcome:
        branch, columns = split_keys(block) or (None, [])
        try:
            branch = _checked_branch(branch, self.fields)
        except InvalidArgumentError as error:
            return ListBlock([]), error
        masks, boxes = ({key: columns[_place(branch, key)].elements() for key in keys} for keys in self.fields[1:])
        results, failure = self._decode(columns[_place(branch, self.fields.picture)].elements(), masks, boxes, draws)
        columns = [column.slice(0, len(results[self.fields.picture])) for column in columns]
        for key, result in results.items():
            columns[_place(branch, key)] = result
        return StructBlock(branch, columns), failure

    def _decode(
        self, values: list[Any], masks: dict[Key, list[Any]], boxes: dict[Key, list[Any]], draws: list[list[float]]
    ) -> tuple[dict[Key | None, Block], Exception | None]:
        """The new column of each field, up to the first row that fails, and that row's error."""
        renderer, recipe = self.renderer, self.renderer.recipe
        plans: list[Planned] = []
        moved: list[dict[Key, Array]] = []
        failure: Exception | None = None
        try:
            for row, plan in enumerate(self._plans(values, draws)):
                if masks or boxes:
                    own_masks, own_boxes = ({key: rows[row] for key, rows in kind.items()} for kind in (masks, boxes))
                    moved.append(renderer.masks(plan, own_masks) | renderer.boxes(plan, own_boxes))
                plans.append(plan)
        except (Error, OverBudget) as error:
            failure = error
        pictures: Block
        if recipe.size is None:
            outs = [np.empty(recipe.shape(plan.canvas.height, plan.canvas.width), recipe.dtype) for plan in plans]
            pictures = ListBlock(outs)
        else:
            pictures = self.recycler.empty((len(plans), *recipe.shape(*recipe.size)), recipe.dtype)
            outs = list(pictures.array)
        done, damage = renderer.render(plans, outs)
        results: dict[Key | None, Block] = {key: ListBlock([row[key] for row in moved[:done]]) for key in masks | boxes}
        return results | {self.fields.picture: pictures.slice(0, done)}, damage or failure

    def _plans(self, values: list[Any], draws: list[list[float]]) -> Iterator[Planned]:
        """The block was sized by earlier results, which may mislead where sizes differ."""
        recipe, nbytes = self.renderer.recipe, 0
        for value, own_draws in zip(values, draws, strict=False):
            if nbytes > MOST_BYTES_AT_ONCE:
                raise OverBudget
            yield (plan := self.renderer.plan(value, own_draws))
            if recipe.size is None:
                nbytes += plan.canvas.height * plan.canvas.width * recipe.channels * recipe.dtype.itemsize


def _alike_runs(block: Block) -> list[Block]:
    """Cuts `block` wherever its elements' keys change, as those of a tar's samples may."""
    if isinstance(block, StructBlock):
        return [block]
    return [ListBlock(list(run)) for _, run in groupby(block.elements(), branch_of)]


def _checked_branch(branch: Branch | None, fields: _Fields) -> Branch:
    if branch is None:
        raise WholeBlockError(
            f"decode_images looks for key={fields.picture!r}, but the element is no dict or tuple; "
            "if it is the picture's bytes, pass key=None"
        )
    for key in (fields.picture, *fields.masks, *fields.boxes):
        if _place(branch, key) not in range(len(branch.keys)):
            kind = InvalidArgumentError if issubclass(branch.kind, dict) else WholeBlockError
            argument = "masks" if key in fields.masks else "boxes" if key in fields.boxes else "key"
            raise kind(
                f"decode_images looks for {key!r}, but the element has {list(branch.keys)!r:.300}; "
                f"name one of those in {argument}="
            )
    return branch


def _place(branch: Branch, key: Any) -> int:
    """-1 if there is none. A named tuple's fields have both names and positions."""
    if key in branch.keys:
        return branch.keys.index(key)
    return key if isinstance(key, int) and issubclass(branch.kind, tuple) else -1


def make_decode_images(
    source: Node,
    steps: Sequence[Step],
    keys: tuple[Any, Any, Any],
    channels: Any,
    exif_orientation: Any,
    max_pixels: Any,
    seed: Any,
    calls: Any,
) -> Node:
    renderer = Renderer(Recipe(steps, channels), integer("max_pixels", max_pixels, 1), bool(exif_orientation))
    return DecodeImages(source, renderer, _fields(*keys), seed_argument(seed), parallelism(calls))


def _fields(key: Any, masks: Any, boxes: Any) -> _Fields:
    fields = _Fields(None if key is None else _key("key", key), _keys("masks", masks), _keys("boxes", boxes))
    named = [fields.picture, *fields.masks, *fields.boxes]
    if key is None and len(named) > 1:
        raise InvalidArgumentError(
            "masks and boxes are fields beside the picture, so key must name the picture's field"
        )
    if len(set(named)) < len(named):
        raise InvalidArgumentError(f"key, masks and boxes must all name different fields, but they name {named}")
    return fields


def _keys(name: str, keys: Any) -> tuple[Key, ...]:
    return tuple(_key(name, key) for key in (keys if isinstance(keys, list | tuple) else [keys]))


def _key(name: str, key: Any) -> Key:
    if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
        raise InvalidArgumentError(f"{name} must name a dict's key or a tuple's position, not {key!r:.80}")
    return str(key) if isinstance(key, str) else int(key)
