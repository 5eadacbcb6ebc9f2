"""The integrations' public API, pinned in api.txt. After a deliberate change, `make api-frameworks` writes it again."""

import importlib
from pathlib import Path

from public_api import INTEGRATIONS, listing, undocumented, unexplained_arguments, unlisted


def test_signatures_are_the_pinned_ones():
    pinned = Path(__file__).with_name("api.txt").read_text().splitlines()
    assert [line for name in INTEGRATIONS for line in listing(name)] == pinned


def test_all_that_is_public_is_listed_and_has_a_docstring():
    assert [name for module in INTEGRATIONS for name in unlisted(module) | undocumented(module)] == []
    assert [name for module in INTEGRATIONS for name in unexplained_arguments(module)] == []
    assert all(importlib.import_module(module).__doc__ for module in INTEGRATIONS)
