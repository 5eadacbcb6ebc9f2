import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")
SOAK = Path(__file__).resolve().parents[1] / "benchmarks" / "soak.py"


def test_a_short_soak():
    command = [sys.executable, SOAK, "--kills", "5", "--minutes", "0.05", "--seed", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "equals the unbroken one" in done.stdout
    assert "stayed flat" in done.stdout


@pytest.mark.parametrize(
    ("second_run", "problem"),
    [
        ([("resumed", 0, "-")], "resumed at step 0"),
        ([("resumed", 2, "-")], "resumed at step 2"),
        ([("resumed", 1, "-"), ("batch", 2, "a")], "Batch 2 is a"),
        ([("resumed", 1, "-"), ("batch", 2, "c")], "Batch 2 is c"),
    ],
    ids=["lost checkpoint", "failed save took effect", "repeated batch", "lost batch"],
)
def test_the_soak_notices_a_broken_stream(second_run, problem):
    soak = runpy.run_path(str(SOAK))
    ledger = soak["Ledger"](iter("abc"))
    ledger.add([("resumed", 0, "-"), ("batch", 1, "a"), ("saved", 1, "-"), ("batch", 2, "b"), ("failed", 2, "-")])
    with pytest.raises(soak["Failure"], match=problem):
        ledger.add(second_run)
