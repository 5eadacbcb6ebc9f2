"""The public API, pinned in api.txt. After a deliberate change, `python tests/test_api.py` writes that file again."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import feedline as fl

PINNED = Path(__file__).with_name("api.txt")
MODULES = [
    "feedline",
    "feedline.data_type",
    "feedline.reader",
    "feedline.reader.creator",
    "feedline.testing",
    "feedline.torch",
    "feedline.train",
]
# Users meet these classes only as what a call returns.
RETURNED = {
    "Dataset.make_initializable_iterator()": type(fl.Dataset.range(1).make_initializable_iterator()),
    "Iterator.from_structure()": type(fl.Iterator.from_structure(int, ())),
    "Iterator.get_next_as_optional()": type(iter(fl.Dataset.range(1)).get_next_as_optional()),
}
INTERNAL_PACKAGES = {"feedline.formats", "feedline.iterators"}
PROTOCOLS = {"__add__", "__bool__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "feedline"


def members(cls):
    """What a class offers, less what it inherits from another public class or from another library."""
    exported = [getattr(fl, name) for name in fl.__all__]
    found = {}
    for base in reversed(cls.__mro__):
        if base is not cls and base in exported:
            found.clear()
        elif is_ours(base):
            found |= vars(base)
    for name, member in sorted(found.items()):
        if isinstance(member, staticmethod | classmethod):
            member = getattr(cls, name)
        offered = inspect.isroutine(member) or isinstance(member, property | int)
        if offered and (name in PROTOCOLS or not name.startswith("_")):
            yield name, member


def public_things(module_name):
    module = importlib.import_module(module_name)
    things = {name: getattr(module, name) for name in sorted(module.__all__)}
    for name, thing in (things | (RETURNED if module is fl else {})).items():
        if name in things:
            yield f"{module_name}.{name}", thing
        if inspect.isclass(thing):
            yield from ((f"{module_name}.{name}.{member}", value) for member, value in members(thing))


def parameters(function):
    """A signature without its annotations, whose text differs between versions of Python."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r"<(?:function |class ')(\w+)[^>]*>", r"\1", text)


def describe(name, thing):
    if inspect.ismodule(thing):
        return f"{name}: module"
    if isinstance(thing, property):
        return f"{name}: property"
    if inspect.isclass(thing) and issubclass(thing, BaseException):
        return f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    if callable(thing):
        return name + parameters(thing)
    return f"{name} = {thing!r}"


def listing(module_name):
    return [describe(*each) for each in public_things(module_name)]


def names_defined_in(module):
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign) and "TypeVar(" not in ast.unparse(statement.value):
            yield from (target.id for target in statement.targets if isinstance(target, ast.Name))


def test_signatures_are_the_pinned_ones():
    assert [line for name in MODULES for line in listing(name)] == PINNED.read_text().splitlines()


def test_every_module_without_an_underscore_is_pinned():
    def public_modules(package):
        yield package.__name__
        for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
            if "._" not in found.name and found.name not in INTERNAL_PACKAGES:
                yield from public_modules(importlib.import_module(found.name))

    assert sorted(public_modules(fl)) == MODULES


@pytest.mark.parametrize("module_name", MODULES)
def test_all_lists_what_a_module_defines_or_gathers(module_name):
    module = importlib.import_module(module_name)
    offered = set(names_defined_in(module))
    if hasattr(module, "__path__"):
        offered |= {name for name, value in vars(module).items() if callable(value) and is_ours(value)}
    assert {name for name in offered if not name.startswith("_")} <= set(module.__all__)
    assert len(set(module.__all__)) == len(module.__all__)


def test_every_lazy_name_is_exported():
    assert set(fl._LAZY) <= set(fl.__all__) == set(dir(fl))


@pytest.mark.parametrize("module_name", MODULES)
def test_everything_public_has_a_docstring(module_name):
    def lacks_one(name, thing):
        if isinstance(thing, int) or name.endswith("__"):
            return False
        # A class would pass on its base's docstring, and a dataclass on the one made from its fields.
        text = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
        return not text or text.startswith(f"{name.rpartition('.')[2]}(")

    assert importlib.import_module(module_name).__doc__
    assert [name for name, thing in public_things(module_name) if lacks_one(name, thing)] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for name in MODULES for line in listing(name)))
