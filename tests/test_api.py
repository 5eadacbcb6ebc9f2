"""The public API, pinned in api.txt. After a deliberate change, `make api` writes that file again."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest
from public_api import INTEGRATIONS, MODULES, listing, members, undocumented, unexplained_arguments, unlisted

import feedline as fl

PINNED = Path(__file__).with_name("api.txt")
INTERNAL_PACKAGES = {"feedline.formats", "feedline.iterators"}


def test_signatures_are_the_pinned_ones():
    assert [line for name in MODULES for line in listing(name)] == PINNED.read_text().splitlines()


def test_every_module_without_an_underscore_is_pinned():
    def public_modules(package):
        yield package.__name__
        for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
            if found.name in INTEGRATIONS:
                yield found.name
            elif "._" not in found.name and found.name not in INTERNAL_PACKAGES:
                yield from public_modules(importlib.import_module(found.name))

    assert sorted(public_modules(fl)) == sorted(MODULES + INTEGRATIONS)


@pytest.mark.parametrize("module_name", MODULES)
def test_all_lists_what_a_module_defines_or_gathers(module_name):
    module = importlib.import_module(module_name)
    assert unlisted(module_name) == set()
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
    assert importlib.import_module(module_name).__doc__
    assert undocumented(module_name) == set()
    assert unexplained_arguments(module_name) == set()


def test_every_method_of_dataset_has_an_example():
    assert [name for name, member in members(fl.Dataset) if name[0] != "_" and ">>>" not in member.__doc__] == []
