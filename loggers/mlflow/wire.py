"""What MLflow's client does not tell: a reply's true status, and how many bytes have left.

`listen` patches requests and sockets, so only the sender calls it: that process is ours.
"""

import re
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

import requests
from urllib3 import Retry

_BLOCK = 1 << 18
# Only this status says that nothing was done, and a series of requests must not start over for it.
_ON_429 = Retry(
    total=5,
    connect=0,
    read=False,
    other=0,
    allowed_methods=None,
    status_forcelist=[429],
    backoff_factor=0.15,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_ERROR_BODY = re.compile(rb'\s*(?:[^{\s]|\{\s*"(?:error|error_code|message)")')


class _Thread(threading.local):
    status: int | None = None  # of its last reply
    patience = 0.0  # the least time to allow for a reply
    is_counted = True  # Storage libraries upload from threads of their own.


this_thread = _Thread()
uploaded_bytes = 0


def listen() -> None:
    """Start noting statuses and counting bytes."""
    patches: list[tuple[type, str, Callable[..., Any]]] = [
        (requests.Session, "send", _noting),
        (socket.socket, "send", _counting),
        (socket.socket, "sendall", _counting_all),
        (ssl.SSLSocket, "sendall", _counting_all),
    ]
    for owner, name, wrap in patches:
        setattr(owner, name, wrap(getattr(owner, name)))


def _noting(send: Callable[..., requests.Response]) -> Callable[..., requests.Response]:
    def noting(session: Any, request: Any, **options: Any) -> requests.Response:
        this_thread.status = None
        if isinstance(timeout := options.get("timeout"), int | float):
            options["timeout"] = max(timeout, this_thread.patience)
        session.get_adapter(request.url).max_retries = _ON_429
        reply = send(session, request, **options)
        this_thread.status = reply.status_code
        is_ours = "/api/2.0/mlflow" in request.url
        if is_ours and reply.ok and options.get("allow_redirects", True):
            is_diverted = reply.status_code != 200 or reply.request.method != request.method
            if is_diverted or _ERROR_BODY.match(reply.content):  # such as a page to log in on
                raise ConnectionError(f"The reply is not MLflow's: {reply.text[:200]!r}")
        return reply

    return noting


def _count(size: int) -> None:
    global uploaded_bytes
    uploaded_bytes += size * this_thread.is_counted


def _counting(send: Callable[..., int]) -> Callable[..., int]:
    def counting(connection: Any, *arguments: Any) -> int:
        _count(size := send(connection, *arguments))
        return size

    return counting


def _counting_all(send_all: Callable[..., None]) -> Callable[..., None]:
    def counting_all(connection: Any, data: Any, *flags: int) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _BLOCK):
            send_all(connection, block := view[start : start + _BLOCK], *flags)
            _count(len(block))

    return counting_all
