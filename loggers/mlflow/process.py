"""The trainer's handle on a sender process."""

import atexit
import io
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any, ClassVar, cast

from lightmeter.loggers.mlflow.progress import replies_in

_SETTINGS = ("MLFLOW_", "DATABRICKS_", "AWS_", "AZURE_", "GOOGLE_", "PG")
_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
# MLflow's retries would create a second run when the reply to the first is lost.
_OVERRIDES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "PYTHONWARNINGS": "ignore"}

# Not `-m`, with which a `queue.py` in the working directory would take the place of Python's.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path + sys.argv[2:]); "
    "__import__(sys.argv[1], fromlist=['main']).main()"
)

Listener = Callable[[bool, dict[str, Any] | None], None]
"""Hears whether its request is done, and the news: None if the sender has died."""


def command_for(module: str) -> list[str]:
    """The command that runs a module's `main`, with this process's import path."""
    return [sys.executable, "-c", _START, module, *sys.path]


class SenderProcess:
    """Jobs share one for as long as their credentials and settings agree."""

    _by_settings: ClassVar[dict[frozenset[tuple[str, str]], "SenderProcess"]] = {}
    _lock = threading.RLock()
    _ids = itertools.count()
    _is_exiting = False

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._listeners: dict[int, Listener] = {}
        self._alive = True
        self._process = subprocess.Popen(
            command_for("lightmeter.loggers.mlflow.sender"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={**_DEFAULTS, **environment, **_OVERRIDES},
            # Out of the reach of Ctrl-C: the first on POSIX, the second on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def submit(
        cls, environment: Mapping[str, str], message: dict[str, Any], listener: Listener | None
    ) -> None:
        """Send a message to the sender with these variables, which is started if need be."""
        settings = frozenset(item for item in environment.items() if item[0].startswith(_SETTINGS))
        with cls._lock:
            if cls._is_exiting:
                raise OSError("Python is exiting")
            for other, sender in list(cls._by_settings.items()):
                if not sender._alive or (other != settings and not sender._listeners):
                    cls._by_settings.pop(other)._stop()
            if settings not in cls._by_settings:
                cls._by_settings[settings] = cls(environment)
            sender, number = cls._by_settings[settings], next(cls._ids)
            if listener:
                sender._listeners[number] = listener
            unsent = json.dumps(message | {"id": number}).encode() + b"\n"
            with suppress(OSError):  # The sender has died, which its listeners will hear.
                while unsent:
                    unsent = unsent[sender._stdin.write(unsent) :]

    @classmethod
    def stop_all(cls) -> None:
        """At exit, every logger has had its wait."""
        with cls._lock:
            cls._is_exiting = True
            while cls._by_settings:
                cls._by_settings.popitem()[1]._stop()

    @classmethod
    def disown_all(cls) -> None:
        """A forked data loader must not keep the pipe open, or a sender would miss our death."""
        cls._lock = threading.RLock()
        while cls._by_settings:
            cls._by_settings.popitem()[1]._stdin.close()

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._stdin.close()

    def _listen(self) -> None:
        with io.BufferedReader(cast(io.RawIOBase, self._process.stdout)) as output:
            for reply in replies_in(output):
                take = self._listeners.pop if reply["done"] else self._listeners.get
                if listener := take(reply["id"], None):
                    listener(reply["done"], reply["news"])
        with self._lock:
            self._alive = False
            for listener in [] if self._is_exiting else list(self._listeners.values()):
                listener(False, None)


atexit.register(SenderProcess.stop_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=SenderProcess.disown_all)
