"""Placeholders: arguments that are given when an iterator is initialized."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from feedline.formats.columns.trees import leaves, map_leaves
from feedline.formats.errors import FailedPreconditionError, InvalidArgumentError
from feedline.iterators.plans.context import Context
from feedline.iterators.plans.nodes import Node, Randomness, node, stages
from feedline.iterators.plans.random_keys import Unseeded
from feedline.iterators.plans.specs import TensorSpec, common_spec
from feedline.iterators.runtime.stream import Cursor, Stream

Feeds = Mapping["Placeholder", Any]


class Placeholder:
    """What `fl.placeholder` returns."""

    def __init__(self, spec: TensorSpec, name: str | None) -> None:
        self.shape, self.dtype, self.name = spec.shape, spec.dtype, name

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"placeholder({getattr(self.dtype, '__name__', self.dtype)}{name})"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(
            f"{self} has no value here. It can stand only for a whole argument of a source or method: data, filenames, "
            "a count, a size or a seed. Inside a function, use an ordinary variable."
        )

    __bool__ = __array__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, int | float | str | np.generic) else self is other

    __hash__ = object.__hash__

    def _accept(self, value: Any) -> Any:
        """`value` as this placeholder's dtype."""
        if isinstance(self.dtype, np.dtype):
            array = np.asanyarray(value)
            cast = array if array.dtype == self.dtype else self._cast(array)
        else:
            cast = np.array(value, object)
            if self.dtype is not object:
                cast.flat[:] = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in cast.flat]
                if not all(isinstance(item, str | bytes) for item in cast.flat):
                    raise InvalidArgumentError(f"{self} was fed {value!r}; feed it strings")
        if self.shape is not None and not self.shape.is_compatible_with(cast.shape):
            raise InvalidArgumentError(f"{self} has shape {self.shape}, but was fed shape {cast.shape}")
        return cast if cast.ndim else cast[()]

    def _cast(self, array: Any) -> Any:
        if not array.size or np.can_cast(array.dtype, self.dtype, "same_kind") or array.dtype.kind in "iu":
            cast = array.astype(self.dtype)
            if self.dtype.kind not in "biu" or (cast == array).all():
                return cast
        raise InvalidArgumentError(f"{self} was fed {array.dtype} values that it cannot hold; convert them first")

    def _stand_in(self, size: int) -> Any:
        if self.shape is None and not isinstance(self.dtype, np.dtype):
            return np.full(size, self.dtype(), object)
        shape = [size if dim is None else dim for dim in self.shape or ()]
        numeric = isinstance(self.dtype, np.dtype)
        return (np.full(shape, size).astype(self.dtype) if numeric else np.full(shape, self.dtype(), object))[()]


def placeholder(dtype: Any, shape: Iterable[int | None] | None = None, name: str | None = None) -> Any:
    """Makes a stand-in for a value that is given when an iterator is initialized, as in TensorFlow 1.

    It can stand for a source's data or filenames, or for a count, a size or a seed.

    Args:
        dtype: The value's NumPy dtype, or `str` or `bytes`.
        shape: Its shape, with `None` for a size that may vary. By default any shape is allowed.
        name: What errors and checkpoints call it.

    Returns:
        The placeholder, which is also its key in `initialize(feeds)`.

    >>> n = fl.placeholder(np.int64, shape=(), name="n")
    >>> it = fl.Dataset.range(n).make_initializable_iterator()
    >>> it.initialize({n: 3})
    >>> [int(x) for x in it]
    [0, 1, 2]
    """
    return Placeholder(TensorSpec(shape, dtype), name)


@node
class Deferred(Node):
    """A call that was given a placeholder, and is made when that is fed."""

    name: str
    build: Callable[..., Node]
    sources: tuple[Node, ...]
    arguments: tuple[Any, ...]
    known_spec: Any = None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.sources

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return replace(self, sources=tuple(inputs))

    def details(self) -> dict[str, Any]:
        return {"fed by": self.placeholders()}

    def randomness(self) -> Randomness | None:
        return next((Randomness(argument) for argument in self.arguments if isinstance(argument, Unseeded)), None)

    def placeholders(self) -> list[Placeholder]:
        return [leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, Placeholder)]

    def built(self, value_of: Callable[[Placeholder], Any]) -> Node:
        fed = map_leaves(lambda leaf: value_of(leaf) if isinstance(leaf, Placeholder) else leaf, self.arguments)
        return self.build(*self.sources, *fed)

    def open(self, context: Context, cursor: Cursor) -> Stream:
        raise FailedPreconditionError(
            f"{self.placeholders()[0]} has no value. It cannot be used inside a function. The spec after a function "
            "is known only once it is fed: read the initialized iterator's element_spec, or declare the dtypes."
        )

    def spec(self) -> Any:
        if self.known_spec is not None:
            return self.known_spec
        try:
            # The sizes that depend on the feed are those that differ between two trials.
            trials = [self.built(lambda holder: holder._stand_in(2)), self.built(lambda holder: holder._stand_in(3))]
        except InvalidArgumentError as error:
            if self.sources:
                return self.sources[0].spec()
            raise FailedPreconditionError(f"Give {self.placeholders()[0]} a shape, to learn the spec") from error
        return common_spec(*[trial.spec() for trial in trials])


def build_or_defer(
    call: str, build: Callable[..., Node], sources: tuple[Node, ...], *arguments: Any, spec: Any = None
) -> Node:
    """`build(*sources, *arguments)`, now or when the placeholders among them are fed. `spec` holds for any feed."""
    for argument in arguments:
        if isinstance(argument, Placeholder) or (
            isinstance(argument, tuple | dict) and any(isinstance(leaf, Placeholder) for _, leaf in leaves(argument))
        ):
            return Deferred(call, build, sources, arguments, spec)
    return build(*sources, *arguments)


def fed_separately(filenames: Any) -> Any:
    """A list is one leaf, so one that holds placeholders becomes a tuple."""
    holds = isinstance(filenames, list) and any(isinstance(name, Placeholder) for name in filenames)
    return tuple(filenames) if holds else filenames


def placeholders_of(plan: Node) -> list[Placeholder]:
    deferred = [stage for stage in stages(plan) if isinstance(stage, Deferred)]
    return list(dict.fromkeys(holder for stage in deferred for holder in stage.placeholders()))


def bind(plan: Node, feeds: Feeds) -> Node:
    """The plan with its placeholders replaced by what they were fed."""
    if not isinstance(feeds, Mapping) or not all(isinstance(key, Placeholder) for key in feeds):
        raise InvalidArgumentError("Feeds are a dict from placeholder to value, such as {n: 10}")
    values = {}
    for holder in placeholders_of(plan):
        if holder not in feeds:
            raise InvalidArgumentError(f"{holder} was not fed; pass it as in initialize({{placeholder: value}})")
        values[holder] = holder._accept(feeds[holder])
    # A node that two branches share is bound once, so that they still share its random order.
    bound: dict[Node, Node] = {}
    for stage in stages(plan):
        if stage not in bound:
            rebuilt = stage.with_inputs([bound[source] for source in stage.inputs])
            bound[stage] = rebuilt.built(values.__getitem__) if isinstance(rebuilt, Deferred) else rebuilt
    return bound[plan]
