"""Every Python block of the README and the docs runs, and so does every example in a docstring."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(fl.__path__, "feedline.")]
MODULES += [
    module.name
    for package in (fl.formats, fl.iterators)
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def has_examples(name):
    origin = importlib.util.find_spec(name).origin
    return origin.endswith(".py") and ">>>" in Path(origin).read_text()


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_the_pages_code_runs_without_warnings(page, run_python, tmp_path):
    environment = {"PYTHONWARNINGS": "error::UserWarning", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = run_python("\n".join(blocks_of(page)), env=environment, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", list(filter(has_examples, sorted(set(MODULES)))))
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs={"fl": fl, "np": np})
    assert (failed, attempted > 0) == (0, True)
