"""Servers on loopback for tests of remote files: a web server with faults to order, nginx, S3, and a relay."""

import contextlib
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
import zlib
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote

import pytest

S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "*",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()
        server.server_close()


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or WebHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.redirects = {}
        # (method, path, Range header, Authorization header)
        self.requests = []
        self.ranges = self.lengths = self.index_pages = True
        self.query = None
        # Given a request's first byte: None, a status to answer with, or ("cut", bytes to send first).
        self.fault = lambda offset: None
        self.fault_headers = {}

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class WebHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=None, cut=None, chunked=False):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        chunked |= status == 200 and not self.server.lengths
        self.send_header(*(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", len(body))))
        self.end_headers()
        if chunked:
            body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.wfile.write(body[:cut])
        self.close_connection = cut is not None and cut < len(body)

    def serve(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        name, wanted = unquote(path[1:]), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        server.requests.append((self.command, name, self.headers["Range"], self.headers["Authorization"]))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = server.fault(int(wanted[1]) if wanted else 0)
        if isinstance(fault, int) or server.query not in (None, query):
            self.answer(fault or 403, headers=server.fault_headers)
        elif name in server.redirects:
            self.answer(307, headers={"Location": server.redirects[name]})
        else:
            self.route(name, dict(parse_qsl(query)), body, wanted, fault and fault[1])

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def route(self, name, query, body, wanted, cut):
        server = self.server
        if self.command == "PUT":
            server.files[name] = body
            self.answer(201)
        elif self.command == "DELETE":
            self.answer(404 if server.files.pop(name, None) is None else 200)
        elif name in server.files:
            self.send_file(server.files[name], wanted, cut)
        else:
            self.send_index(name)

    def send_file(self, data, wanted, cut, headers=None):
        headers = headers or {"ETag": f'"{zlib.crc32(data)}"'}
        if not wanted or not self.server.ranges:
            return self.answer(200, data, headers, cut)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        if first >= len(data):
            return self.answer(416, headers=headers | {"Content-Range": f"bytes */{len(data)}"})
        self.answer(206, data[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, cut)

    def send_index(self, name):
        folder = name and name.rstrip("/") + "/"
        inside = {
            "".join(path[len(folder) :].partition("/")[:2]) for path in self.server.files if path.startswith(folder)
        }
        if not inside or not self.server.index_pages:
            self.answer(404)
        elif name != folder:
            self.answer(301, headers={"Location": "/" + quote(folder)})
        else:
            links = ["../", "?sort=name", "/elsewhere", *map(quote, inside)]
            self.answer(
                200, "".join(f'<a href="{link}">x</a>' for link in links).encode(), {"Content-Type": "text/html"}
            )


@contextlib.contextmanager
def s3_server():
    """Yields the port of moto's server."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with listening(command, port, S3_ENVIRONMENT):
        yield port


@contextlib.contextmanager
def nginx(folder, settings=""):
    """Yields the address at which nginx serves `folder`/root. By default it has no index pages."""
    port, program = free_port(), shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        pytest.skip("nginx is not installed")
    (folder / "root").mkdir()
    spools = "".join(f"{name}_temp_path spool;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    site = f"server {{ listen 127.0.0.1:{port}; root root; access_log off; {settings} }}"
    (folder / "nginx.conf").write_text(
        f"user root root; daemon off; master_process off; pid pid; events {{}} http {{ {spools} {site} }}"
    )
    with listening([program, "-p", folder, "-e", "log", "-c", "nginx.conf"], port):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def listening(command, port, environment=None):
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | (environment or {}), stdout=quiet, stderr=quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{command} did not start"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield
        finally:
            process.kill()


class S3Gate(WebServer):
    """Passes reads on to moto's port, as an endpoint or as a proxy. Unless `may_list`, it refuses as AWS would."""

    def __init__(self, port):
        super().__init__(_GateHandler)
        self.target, self.may_list, self.logins = port, True, set()


class _GateHandler(WebHandler):
    def pass_on(self):
        self.server.logins.add(self.headers["Proxy-Authorization"])
        with contextlib.closing(HTTPConnection("127.0.0.1", self.server.target)) as moto:
            moto.request(self.command, re.sub(r"^http://[^/]*", "", self.path), headers=self.headers)
            reply = moto.getresponse()
            status, headers, body = reply.status, dict(reply.getheaders()), reply.read()
        if not self.server.may_list and (status == 404 or "list-type" in self.path):
            body = b"<Error><Code>AccessDenied</Code></Error>"
            status, headers = 403, {"Content-Length": len(body)}
        self.send_response_only(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = pass_on


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. It cuts one whose request `refuses` names, or whose answer is too long."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _RelayHandler)
        self.port, self.target = self.server_address[1], port
        self.reset()

    def reset(self):
        self.requests = []
        self.refuses = lambda request: False
        self.longest_answer = float("inf")
        self.cuts = 0


class _RelayHandler(socketserver.BaseRequestHandler):
    def handle(self):
        self.answered = 0
        with socket.create_connection(("127.0.0.1", self.server.target)) as self.upstream:
            answers = threading.Thread(target=self.copy, args=(self.upstream, self.request, self.allows_answer))
            answers.daemon = True
            answers.start()
            self.copy(self.request, self.upstream, self.allows_request)
            answers.join()

    def allows_request(self, data):
        if not (line := re.match(rb"(GET|HEAD|PUT|POST|DELETE) /\S*", data)):
            return True
        self.answered = 0
        self.server.requests.append(line[0].decode())
        return not self.server.refuses(line[0].decode())

    def allows_answer(self, data):
        self.answered += len(data)
        return self.answered <= self.server.longest_answer

    def copy(self, source, target, allows):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if not allows(data):
                    self.server.cuts += 1
                    break
                target.sendall(data)
        for end in source, target:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
