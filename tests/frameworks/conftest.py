import os

import pytest
from gloo_ranks import GlooRanks

# Set before any framework is imported, here or in a process that a test starts.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def ranks():
    """By their number. Starting a framework takes seconds, so all tests share these processes."""
    groups = {size: GlooRanks(size) for size in (1, 2)}
    yield groups
    for group in groups.values():
        group.close()
