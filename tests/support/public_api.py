"""The public API, as one line for each name."""

import importlib
import inspect
import re

import feedline as fl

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


def signature_of(function):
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
        return name + signature_of(thing)
    return f"{name} = {thing!r}"


def listing(module_name):
    return [describe(*each) for each in public_things(module_name)]


if __name__ == "__main__":
    print(*[line for name in MODULES for line in listing(name)], sep="\n")
