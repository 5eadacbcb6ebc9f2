"""Elements are trees: tuples, namedtuples and dicts are the branches, and anything else is a leaf."""

from __future__ import annotations

import copy
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.formats.columns.ragged import Ragged

Path = tuple[Any, ...]

# Most values are one of these, and a set lookup is far quicker than `isinstance(value, Mapping)`.
_COMMON_LEAVES = frozenset({np.ndarray, list, str, bytes, int, float, bool, np.int64, np.float32, type(None)})
_FLAT = frozenset({int, float, str, bytes})
_IMMUTABLE = (int, float, str, bytes, np.number, np.bool_, type(None))


class Branch(NamedTuple):
    """One level of a tree, without its values."""

    kind: Any
    keys: tuple[Any, ...]

    def build(self, values: Iterable[Any]) -> Any:
        if self.kind is tuple:
            return tuple(values)
        if issubclass(self.kind, dict):
            return self.kind(zip(self.keys, values, strict=True))
        return self.kind(*values)

    def build_rows(self, columns: Sequence[Iterable[Any]]) -> list[Any]:
        """One tree for each row of `columns`."""
        rows = zip(*columns, strict=True)
        if self.kind is tuple:
            return list(rows)
        if self.kind is dict:
            keys = self.keys
            return [dict(zip(keys, row)) for row in rows]  # noqa: B905 - a keyword doubles the cost of zip
        return [self.build(row) for row in rows]

    def children(self, tree: Any) -> Sequence[Any]:
        """The values of `tree`, in the order of this branch's keys."""
        return tree if isinstance(tree, tuple) else [tree[key] for key in self.keys]

    def matches(self, other: Branch | None) -> bool:
        """Whether both have the same keys. The order of a dict's keys does not matter."""
        if other is None or issubclass(self.kind, dict) != issubclass(other.kind, dict):
            return False
        return set(self.keys) == set(other.keys) if issubclass(self.kind, dict) else self.keys == other.keys


def branch_of(value: Any) -> Branch | None:
    """The top level of `value`, or None if it is a leaf."""
    kind = type(value)
    if kind in _COMMON_LEAVES:
        return None
    if isinstance(value, tuple):
        fields = getattr(kind, "_fields", None)
        return Branch(tuple, tuple(range(len(value)))) if fields is None else Branch(kind, tuple(fields))
    if isinstance(value, Mapping):
        return Branch(OrderedDict if kind is OrderedDict else dict, tuple(value))
    return None


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    branch = branch_of(tree)
    if branch is None:
        return function(tree)
    return branch.build([map_leaves(function, child) for child in branch.children(tree)])


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each leaf with the keys that lead to it."""
    branch = branch_of(tree)
    if branch is None:
        yield path, tree
        return
    for key, child in zip(branch.keys, branch.children(tree), strict=True):
        yield from leaves(child, (*path, key))


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    """A tree like `tree` that holds `values`."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def copy_arrays(tree: Any) -> Any:
    """A tree whose arrays and lists can be changed without touching those of `tree`."""
    return _copied(_copy_leaf, tree)


def _copied(copy_leaf: Callable[[Any], Any], tree: Any) -> Any:
    branch = branch_of(tree)
    if branch is None:
        return copy_leaf(tree)
    rebuilt = branch.build([_copied(copy_leaf, child) for child in branch.children(tree)])
    return rebuilt if type(tree) is branch.kind else as_type_of(tree, rebuilt)


def as_type_of(template: Any, plain: Any) -> Any:
    """The items of a plain dict in a mapping like `template`, such as a Counter or a defaultdict."""
    if not (isinstance(template, dict | UserDict) and type(plain) is dict):
        return plain
    like = copy.copy(template)
    like.clear()
    for key, value in plain.items():
        like[key] = value
    return like


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if type(leaf) is list:
        return leaf.copy() if _FLAT.issuperset(map(type, leaf)) else [copy_arrays(item) for item in leaf]
    if isinstance(leaf, _IMMUTABLE):
        return leaf
    if is_tensor(leaf):
        # A clone would lose a subclass such as Parameter, and join the graph of a tensor that needs gradients.
        return copy.deepcopy(leaf) if getattr(leaf, "requires_grad", False) and leaf.is_leaf else leaf.clone()
    return leaf.copy() if isinstance(leaf, Ragged | bytearray) else leaf


def is_tensor(value: Any) -> bool:
    """A deep copy of one of torch's views would copy all that it is a view of."""
    return hasattr(type(value), "clone") and hasattr(type(value), "__array__")


def library_of(kind: type) -> str:
    """The package that defines `kind`, to know it by without importing it. Some classes name none."""
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def copy_values(tree: Any) -> Any:
    """Like `copy_arrays`, and other objects are copied too where they allow it."""
    return _copied(_copy_value, tree)


def _copy_value(leaf: Any) -> Any:
    if isinstance(leaf, _IMMUTABLE):
        return leaf
    if (isinstance(leaf, np.ndarray) and leaf.dtype.kind != "O") or is_tensor(leaf):
        return _copy_leaf(leaf)
    if type(leaf) is list and _FLAT.issuperset(map(type, leaf)):
        return leaf.copy()
    try:
        return copy.deepcopy(leaf)
    except (TypeError, copy.Error):
        return leaf


def describe_path(path: Path) -> str:
    return "element" + "".join(f"[{key!r}]" for key in path)


def outline(value: Any) -> str:
    """The top level of `value` in words, for error messages."""
    branch = branch_of(value)
    if branch is None:
        return f"a single {type(value).__name__}"
    if branch.kind is tuple:
        return f"a tuple of {len(branch.keys)}"
    return f"a {branch.kind.__name__} with keys {list(branch.keys)}"
