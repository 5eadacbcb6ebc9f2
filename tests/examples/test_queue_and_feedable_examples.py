from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("faces_shuffle_batch", "15 steps of shape (16, 112, 92)"),
        ("csv_one_hot", "after 200 steps"),
        ("translation_feedable", "round 4"),
    ],
)
def test_the_example_runs_and_learns(run_python, name, expected):
    output = run_python((EXAMPLES / f"{name}.py").read_text(), env={"PYTHONWARNINGS": "error"}).stdout
    assert expected in output
    assert float(output.split()[-1]) >= 0.9
