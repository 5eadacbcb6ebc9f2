import atexit
import os
import tempfile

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
os.environ.setdefault("KERAS_BACKEND", "torch")
# Keras reads its user's settings there, and writes them if there are none.
_keras_home = tempfile.TemporaryDirectory()
os.environ["KERAS_HOME"] = _keras_home.name
atexit.register(_keras_home.cleanup)


@pytest.fixture(scope="session")
def ranks():
    """By their number. Starting a framework takes seconds, so all tests share these processes."""
    groups = {size: GlooRanks(size) for size in (1, 2)}
    yield groups
    for group in groups.values():
        group.close()
