"""A loopback proxy that makes a real MLflow server misbehave."""

import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy:
    """`fault(method, path, body)` gives None, a status, "hang" or "drop" (the reply)."""

    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.fault = lambda method, path, body: None
        self.requests = []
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
        proxy.requests.append((self.path, self.headers.get("Authorization")))
        fault = proxy.fault(self.command, self.path, body)
        if fault == "hang":
            proxy.released.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
            upstream.close()
            if fault != "drop":
                self.send_response(reply.status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = relay

    def log_message(self, *args):
        """Keeps the tests' output clean."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
