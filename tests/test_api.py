"""The public API, pinned in api.txt. After a deliberate change, `make api` writes that file again."""

import ast
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from public_api import MODULES, is_ours, listing, public_things

import feedline as fl

PINNED = Path(__file__).with_name("api.txt")
INTERNAL_PACKAGES = {"feedline.formats", "feedline.iterators"}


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


def test_the_stub_names_all_that_is_exported():
    stub = ast.parse(Path(fl.__file__).with_suffix(".pyi").read_text())
    aliases = [alias for statement in stub.body for alias in getattr(statement, "names", [])]
    # A type checker takes only `import name as name` for an export.
    assert sorted(alias.asname for alias in aliases if alias.asname == alias.name) == sorted([*fl.__all__, "torch"])
    assert fl.__all__ == dir(fl)
    assert not hasattr(fl, "TFrecordDataset")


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
