"""A type checker follows elements through a pipeline, and rejects what would fail."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")
ROOT = PROGRAM.parents[2]


def test_mypy_agrees_with_the_typed_program(tmp_path):
    pytest.importorskip("mypy")
    # mypy does not follow pyproject.toml's folder mapping, so it reads links laid out as installed.
    (tmp_path / "feedline").mkdir()
    for part in [*(ROOT / "dataset").iterdir(), ROOT / "formats", ROOT / "iterators"]:
        (tmp_path / "feedline" / part.name).symlink_to(part)
    # Reading these would take most of the time.
    unread = "torch.*,ray.*,pandas.*,scipy.*,fsspec.*,datasets.*,jax.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-{unread}]\nfollow_imports = skip\n"
    )
    done = subprocess.run([sys.executable, "-m", "mypy", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_typed_program_runs(run_python):
    assert run_python(PROGRAM.read_text()).stderr == ""
