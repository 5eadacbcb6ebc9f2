import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def output_of(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_training_resumes_to_the_same_weights():
    assert "The final weights are identical" in output_of("train_and_resume.py")


def test_training_on_mnist(samples):
    output = output_of("train_and_resume.py", samples / "mnist")
    assert "10,000 examples" in output
    assert float(output.partition("accuracy ")[2].partition("%")[0]) > 85


def test_torchrun_resumes_on_other_numbers_of_ranks():
    pytest.importorskip("torch")
    output = output_of("elastic_torchrun.py")
    assert "2 ranks start at step 20" in output
    assert "3 ranks start at step 40" in output
    assert "the same within rounding" in output


def test_pretraining_resumes_on_other_numbers_of_ranks_and_gains_a_corpus():
    pytest.importorskip("torch")
    output = output_of("pretrain.py")
    assert "2 ranks start at step 20" in output
    assert "3 ranks start at step 40" in output
    assert "the same within rounding" in output
    assert 35 < int(output.partition("sums ")[2].partition("%")[0]) < 55
