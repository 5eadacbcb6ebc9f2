import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "jax_training.py"


def train(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_a_stopped_run_ends_with_the_weights_of_an_unbroken_one(tmp_path):
    _, unbroken = train(tmp_path / "unbroken")
    train(tmp_path / "stopped", "--stop-after", "140")
    assert train(tmp_path / "stopped") == ["Starting after step 125, in epoch 2", unbroken]
    assert float(unbroken.split()[-1]) > 0.9
