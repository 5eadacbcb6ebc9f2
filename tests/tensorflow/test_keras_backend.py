"""The Keras integration's tests, on TensorFlow's backend."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tensorflow")


def test_keras_on_tensorflow(tmp_path):
    cases = Path(__file__).resolve().parents[1] / "frameworks/test_keras.py"
    command = [sys.executable, "-m", "pytest", "--basetemp", tmp_path / "cases", cases]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
    assert done.returncode == 0, done.stdout + done.stderr
