"""The sender process: takes requests on stdin, and answers with news on stdout, as JSON lines.

It outlives a killed trainer for as long as the store takes data, and no longer.
"""

import gc
import json
import logging
import os
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.progress import REPLY_MARK, Goal, Progress, Request, say
from lightmeter.loggers.redaction import redact_text

if TYPE_CHECKING:
    from lightmeter.loggers.mlflow.delivery import Delivery


class Sender:
    """Has a delivery for each journal and store, so that a store which hangs holds up no other."""

    def __init__(self, replies: int) -> None:
        self._replies, self._replying = replies, threading.Lock()
        self._deliveries: dict[tuple[str, str], Delivery] = {}
        self._open: dict[int, dict[str, Any]] = {}  # the messages that await an answer

    def take(self, message: dict[str, Any]) -> None:
        """Act on a request, or on a line that the trainer's disk refused."""

        def report(done: bool = False, **news: Any) -> None:
            if done:
                self._open.pop(message["id"], None)
            reply = json.dumps({"id": message["id"], "done": done, "news": news})
            with self._replying, suppress(OSError):  # The trainer may be gone.
                os.write(self._replies, REPLY_MARK + f"{reply}\n".encode())

        try:
            delivery = self._delivery(message["journal"], message["uri"])
        except Exception as error:
            report(done=True, refusal=redact_text(f"The sender cannot load MLflow: {error!r}."))
            return
        if "drop" in message:
            delivery.drop()
            return
        if "line" in message:
            line = message["line"].encode()
            delivery.journal.remember(message["segment"], message["place"], line)
            return
        self._open[message["id"]] = message
        delivery.take(Request(Goal(message["goal"]), report, message["ends_following"]))

    def _delivery(self, journal: str, uri: str) -> "Delivery":
        from lightmeter.loggers.mlflow import delivery, wire  # slow, since MLflow is

        if not self._deliveries:
            wire.listen()
            gc.freeze()  # Otherwise each large batch has all of MLflow searched for garbage.
        if (journal, uri) not in self._deliveries:
            self._deliveries[journal, uri] = delivery.Delivery(Journal(Path(journal)), uri)
        return self._deliveries[journal, uri]

    def finish(self) -> None:
        """With the trainer gone, deliver what can be delivered."""
        timeouts = {(m["journal"], m["uri"]): m["timeout"] for m in list(self._open.values())}
        waits = [threading.Thread(target=self._finish, args=each) for each in timeouts.items()]
        for wait in waits:
            wait.start()
        for wait in waits:
            wait.join()

    def _finish(self, place: tuple[str, str], timeout: float) -> None:
        progress, ended = Progress(Path(place[0]), place[1]), threading.Event()

        def report(done: bool = False, denied: bool = False, **news: Any) -> None:
            progress.update(**news)
            if done:
                ended.set()

        self._deliveries[place].take(Request(Goal.FINISH, report, ends_following=True))
        if not progress.wait(ended.is_set, timeout) or progress.refusal:
            say(progress.undelivered())


def main() -> None:
    """Serve requests until the trainer ends, then finish those that can be finished."""
    # Schedulers and terminals signal every process, and the trainer's last points are yet to come.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # The trainer does the talking. MLflow's own messages can quote a URI with its password.
    logging.disable()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:  # on a thread, so that the trainer never waits for MLflow's import
        for line in sys.stdin.buffer:
            lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    sender = Sender(replies)
    while (line := lines.get()).endswith(b"\n"):
        sender.take(json.loads(line))
    sender.finish()
    os._exit(0)  # A call that hangs must not keep the process.
