from importlib.util import find_spec
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def accuracy_of(run_python):
    def run(name, *arguments):
        environment = {"PYTHONWARNINGS": "error", "OMP_NUM_THREADS": "1"}
        return float(run_python((EXAMPLES / f"{name}.py").read_text(), *arguments, env=environment).stdout.split()[-1])

    return run


def test_the_spam_classifier_learns_its_own_messages(accuracy_of):
    assert accuracy_of("spam_classifier") > 0.95


def test_the_spam_classifier_learns_real_messages(accuracy_of, samples):
    assert accuracy_of("spam_classifier", samples / "sms" / "SMSSpamCollection") > 0.95


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_cifar_model_learns(accuracy_of):
    assert accuracy_of("cifar10_torch") > 0.9
