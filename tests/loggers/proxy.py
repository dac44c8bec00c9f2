"""A loopback proxy that makes a real MLflow server misbehave."""

import http.client
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    """What the proxy answers in the server's place, or, if `is_relayed`, after the server has."""

    status: int
    body: bytes = b""
    is_relayed: bool = False


class Proxy:
    """`fault(method, path, body)` gives None, a status, a `Reply`, "hang" or "drop" (the reply).

    `edit(path, body)` changes a request on its way. `stored` has the bodies that the server took.
    """

    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.fault = lambda method, path, body: None
        self.edit = lambda path, body: body
        self.requests, self.stored = [], []
        self.released = threading.Event()
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._server = None
        self.start()

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.proxy = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        """Connections are refused until `start`."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None


class _Handler(BaseHTTPRequestHandler):
    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.path, self.headers))
        fault = proxy.fault(self.command, self.path, body)
        if fault == "hang":
            proxy.released.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        else:
            if not isinstance(fault, Reply) or fault.is_relayed:
                true = self.ask_upstream(proxy, proxy.edit(self.path, body))
            if fault != "drop":
                reply = fault or true
                self.send_response(reply.status)
                self.send_header("Content-Length", str(len(reply.body)))
                self.end_headers()
                self.wfile.write(reply.body)

    def ask_upstream(self, proxy, body):
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            headers = dict(self.headers) | {"Content-Length": str(len(body))}
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            if reply.status == 200:
                proxy.stored.append(body)
            return Reply(reply.status, reply.read())

    do_GET = do_POST = do_PUT = do_PATCH = relay

    def log_message(self, *args):
        """Keeps the tests' output clean."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
