"""The public API, as one line for each name."""

import ast
import importlib
import inspect
import re
import sys

import feedline as fl

MODULES = [
    "feedline",
    "feedline.data_type",
    "feedline.image",
    "feedline.integrations",
    "feedline.reader",
    "feedline.reader.creator",
    "feedline.testing",
    "feedline.torch",
    "feedline.train",
]
# These import their frameworks, so tests/frameworks pins them.
INTEGRATIONS = [
    "feedline.integrations.accelerate",
    "feedline.integrations.jax",
    "feedline.integrations.keras",
    "feedline.integrations.lightning",
    "feedline.integrations.transformers",
]
# Users meet these classes only as what a call returns.
RETURNED = {
    "Dataset.make_initializable_iterator()": type(fl.Dataset.range(1).make_initializable_iterator()),
    "Iterator.from_structure()": type(fl.Iterator.from_structure(int, ())),
    "Iterator.get_next_as_optional()": type(iter(fl.Dataset.range(1)).get_next_as_optional()),
}
NEVER_CALLED = {"feedline.Iterator"}
# These are explained once, in the docstrings of `Dataset` and `TFRecordDataset`.
WITHOUT_EFFECT = {"name", "deterministic", "synchronous", "use_unbounded_threadpool"}
SHARED_BY_FILE_SOURCES = {
    *("with_keys", "num_parallel_reads", "on_corrupt", "max_record_bytes", "index", "index_dir", "buffer_size")
}
PROTOCOLS = {"__add__", "__bool__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "feedline"


def is_error(thing):
    return inspect.isclass(thing) and issubclass(thing, BaseException)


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
        if offered and hasattr(cls, name) and (name in PROTOCOLS or not name.startswith("_")):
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
    if is_error(thing):
        return f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    if callable(thing):
        return name + signature_of(thing)
    return f"{name} = {thing!r}"


def listing(module_name):
    return [describe(*each) for each in public_things(module_name)]


def names_defined_in(module):
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign) and "TypeVar(" not in ast.unparse(statement.value):
            yield from (target.id for target in statement.targets if isinstance(target, ast.Name))


def unlisted(module_name):
    """The names without an underscore that a module defines or gathers, and leaves out of `__all__`."""
    module = importlib.import_module(module_name)
    offered = set(names_defined_in(module))
    if hasattr(module, "__path__"):
        offered |= {name for name, value in vars(module).items() if callable(value) and is_ours(value)}
    return {name for name in offered if not name.startswith("_")} - set(module.__all__)


def undocumented(module_name):
    def lacks_docstring(name, thing):
        if isinstance(thing, int) or name.endswith("__"):
            return False
        # A class would pass on its base's docstring, and a dataclass on the one made from its fields.
        text = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
        return not text or text.startswith(f"{name.rpartition('.')[2]}(")

    return {name for name, thing in public_things(module_name) if lacks_docstring(name, thing)}


def is_framework_hook(name, things):
    """Whether it overrides a method of another library, which calls it and explains its arguments."""
    owner, _, member = name.rpartition(".")
    return any(member in vars(base) and not is_ours(base) for base in getattr(things.get(owner), "__mro__", ()))


def unexplained_arguments(module_name):
    """`function(argument)` for each one that its docstring does not list."""
    found, things = set(), dict(public_things(module_name))
    for name, thing in things.items():
        if not callable(thing) or name.endswith("__") or name in NEVER_CALLED or is_error(thing):
            continue
        if module_name in INTEGRATIONS and is_framework_hook(name, things):
            continue
        listed = re.findall(r"^ +\**(\w+):", inspect.getdoc(thing) or "", re.MULTILINE)
        shared = SHARED_BY_FILE_SOURCES if "options" in listed else set()
        missing = inspect.signature(thing).parameters.keys() - {"self", *listed} - shared - WITHOUT_EFFECT
        found |= {f"{name}({argument})" for argument in missing}
    return found


if __name__ == "__main__":
    for name in INTEGRATIONS if "--integrations" in sys.argv else MODULES:
        for line in listing(name):
            print(line)
