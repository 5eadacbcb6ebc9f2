"""A real etcd on loopback."""

import contextlib
import http.client
import shutil
import subprocess
import time

import pytest
from remote_servers import free_port


class EtcdServer:
    def __init__(self, folder, *options, scheme="http"):
        pytest.importorskip("etcd3gw")
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed; Debian's package is etcd-server")
        self.port, self._health_port, peer = free_port(), free_port(), f"http://127.0.0.1:{free_port()}"
        self.url, self.folder = f"{scheme}://127.0.0.1:{self.port}", folder / "etcd"
        self._command = [
            "etcd",
            f"--data-dir={self.folder}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-metrics-urls=http://127.0.0.1:{self._health_port}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            # Short, since the shortest lease is one and a half elections.
            "--heartbeat-interval=50",
            "--election-timeout=250",
            *options,
        ]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not self._is_healthy():
            assert self.process.poll() is None, "etcd did not start"
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_healthy(self):
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._health_port)) as connection,
        ):
            connection.request("GET", "/health")
            return b"true" in connection.getresponse().read()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()
