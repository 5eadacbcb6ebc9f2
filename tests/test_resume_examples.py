import subprocess
import sys
from pathlib import Path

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
