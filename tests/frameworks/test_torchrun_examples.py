"""The examples that are killed under torchrun, and go on with other numbers of ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
pytestmark = pytest.mark.timeout(400)


def resumed_output(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 ranks start at step 20" in done.stdout
    assert "3 ranks start at step 40" in done.stdout
    assert "the same within rounding" in done.stdout
    return done.stdout


def test_an_elastic_pipeline():
    resumed_output("elastic_torchrun.py")


def test_pretraining_on_lanes_which_then_gains_a_corpus():
    assert 45 < int(resumed_output("pretrain.py").partition("sums ")[2].partition("%")[0]) < 55
