import pytest

from feedline.formats.storage import store


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(store, "_FIRST_PAUSE_SECONDS", 0.0001)
