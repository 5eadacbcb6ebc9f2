"""Caps the memory of a script that `run_python` runs."""

import sys
from pathlib import Path


def environment():
    """Lets the script import this module."""
    import pytest

    if sys.platform != "linux":
        pytest.skip("the cap on memory needs Linux")
    return {"PYTHONPATH": str(Path(__file__).parent)}


def allow_megabytes(more):
    """From now on, allocations fail once the process has grown by this much."""
    import resource

    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (more << 20),) * 2)
