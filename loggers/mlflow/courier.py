"""The trainer's side of the sender process: starts it, asks it to deliver, hears its news."""

import atexit
import io
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ClassVar, cast

from lightmeter.loggers.mlflow.progress import Progress

log = logging.getLogger(__name__)

_SETTINGS = ("MLFLOW_", "DATABRICKS_", "AWS_", "AZURE_", "GOOGLE_", "PG")
_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
# MLflow's retries would create a second run when the reply to the first is lost.
_OVERRIDES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "PYTHONWARNINGS": "ignore"}
_MOST_RESTARTS = 5


class Courier:
    """Gets one journal to one store, by way of this process's sender."""

    def __init__(self, journal: Path, uri: str, timeout: float) -> None:
        self.progress = Progress(journal, uri)
        self._timeout = timeout
        self._flushing = False
        self._restarts = 0

    def follow(self, segment: str) -> None:
        """Deliver in the background while `segment` is written, even if this process dies."""
        self._ask(segment)

    def flush(self) -> bool:
        """Wait until the store has all that was written so far, or say why it has not."""
        arrived = False
        try:
            # A request left over from an outage may have looked at the journal too early.
            arrived = self._wait()
            if arrived:
                self._flushing, arrived = True, False
                self.progress.forget_refusal()
                self._ask(None)
                arrived = self._wait()
        finally:  # also on Ctrl-C
            if not arrived:
                log.warning(self.progress.undelivered())
        return arrived and self.progress.refusal is None

    def _wait(self) -> bool:
        return self.progress.wait(lambda: not self._flushing, self._timeout)

    def _ask(self, follow: str | None) -> None:
        request = {"journal": str(self.progress.journal), "uri": self.progress.uri}
        try:
            _Sender.submit(self, request | {"follow": follow, "timeout": self._timeout})
        except OSError as error:
            self._hear(follow, True, {"refusal": f"The sender could not start: {error}."})

    def _hear(self, follow: str | None, done: bool, news: dict[str, Any]) -> None:
        self.progress.update(**news)
        if done and follow is None:
            self._flushing = False
            self.progress.update()  # wakes the wait

    def _ask_again(self, follow: str | None) -> None:
        self._restarts += 1
        if self._restarts > _MOST_RESTARTS:
            self._hear(follow, True, {"refusal": "The sender keeps dying. Is memory short?"})
        else:
            self._ask(follow)


class _Sender:
    """A sender process. Jobs share one for as long as their credentials and settings agree."""

    _by_settings: ClassVar[dict[frozenset[tuple[str, str]], "_Sender"]] = {}
    _lock = threading.RLock()
    _ids = itertools.count()

    def __init__(self) -> None:
        self._requests: dict[int, tuple[Courier, str | None]] = {}
        self._alive = True
        self._process = subprocess.Popen(
            [sys.executable, "-m", "lightmeter.loggers.mlflow.sender"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_DEFAULTS | dict(os.environ) | _OVERRIDES,
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        threading.Thread(target=self._listen, daemon=True).start()

    @classmethod
    def submit(cls, courier: Courier, request: dict[str, Any]) -> None:
        settings = frozenset(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        with cls._lock:
            for other, sender in list(cls._by_settings.items()):
                if not sender._alive or (other != settings and not sender._requests):
                    cls._by_settings.pop(other)._stop()
            if settings not in cls._by_settings:
                cls._by_settings[settings] = cls()
                courier.progress.expect_start()
            sender, number = cls._by_settings[settings], next(cls._ids)
            sender._requests[number] = (courier, request["follow"])
            with suppress(BrokenPipeError):  # the listener will notice, and ask another sender
                sender._stdin.write(json.dumps(request | {"id": number}).encode() + b"\n")

    @classmethod
    def stop_all(cls) -> None:
        """At exit, every logger has had its wait."""
        with cls._lock:
            while cls._by_settings:
                cls._by_settings.popitem()[1]._stop()

    @classmethod
    def disown_all(cls) -> None:
        """A forked data loader must not keep the pipe open, or a sender would miss our death."""
        cls._lock = threading.RLock()
        while cls._by_settings:
            cls._by_settings.popitem()[1]._stdin.close()

    def _stop(self) -> None:
        self._requests.clear()
        self._process.kill()
        self._process.wait()
        self._stdin.close()

    def _listen(self) -> None:
        with io.BufferedReader(cast(io.RawIOBase, self._process.stdout)) as replies:
            for line in replies:
                reply = json.loads(line)
                take = self._requests.pop if reply["done"] else self._requests.get
                if request := take(reply["id"], None):
                    request[0]._hear(request[1], reply["done"], reply["news"])
        with self._lock:
            self._alive = False
            for courier, follow in list(self._requests.values()):
                courier._ask_again(follow)


atexit.register(_Sender.stop_all)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_Sender.disown_all)
