"""The examples, the manual's pages and the docstrings that need a framework."""

import contextlib
import doctest
import importlib
import io
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from public_api import INTEGRATIONS

import feedline as fl

ROOT = Path(__file__).resolve().parents[2]


def output_of(path):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def docstring_results(name):
    return tuple(doctest.testmod(importlib.import_module(name), globs={"fl": fl, "np": np}, verbose=False))


@pytest.mark.parametrize("framework", ["accelerate", "lightning", "transformers"])
def test_the_example_resumes_exactly(ranks, framework):
    assert "has the unbroken run's weights" in ranks[1](output_of, str(ROOT / f"examples/with_{framework}.py"))[0]


@pytest.mark.parametrize("page", sorted((ROOT / "docs/frameworks").glob("*.md")), ids=lambda page: page.stem)
def test_the_pages_code_runs(ranks, page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    ranks[1](output_of, str(tmp_path / "page.py"))


@pytest.mark.parametrize("name", INTEGRATIONS)
def test_docstring_examples(ranks, name):
    failed, attempted = ranks[1](docstring_results, name)[0]
    assert (failed, attempted > 0) == (0, True)
