"""Every Python block of the README and the docs runs, and so does every example in a docstring."""

import ast
import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = sorted(path for layer in ("dataset", "iterators", "formats") for path in (ROOT / layer).rglob("*.py"))
# tests/frameworks runs their code.
NEED_FRAMEWORKS = {*(ROOT / "docs/frameworks").glob("*.md"), *(ROOT / "dataset/integrations").glob("*.py")}


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def docstrings_of(path):
    documented = ast.Module | ast.ClassDef | ast.FunctionDef
    found = [ast.get_docstring(part) for part in ast.walk(ast.parse(path.read_text())) if isinstance(part, documented)]
    return [text for text in found if text and ">>>" in text]


def having(code_of, paths):
    return [path for path in paths if path not in NEED_FRAMEWORKS and code_of(path)]


@pytest.mark.parametrize("page", having(blocks_of, PAGES), ids=lambda page: page.name)
def test_the_pages_code_runs_without_warnings(page, run_python, tmp_path):
    environment = {"PYTHONWARNINGS": "error::UserWarning", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = run_python("\n".join(blocks_of(page)), env=environment, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", having(docstrings_of, SOURCES), ids=lambda path: str(path.relative_to(ROOT)))
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in docstrings_of(path):
        example = doctest.DocTestParser().get_doctest(text, {"fl": fl, "np": np}, path.stem, str(path), 0)
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
        assert (failed, attempted > 0) == (0, True)
