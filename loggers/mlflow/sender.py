"""The sender process: takes requests on stdin, and answers with news on stdout, as JSON lines.

It outlives a killed trainer for as long as the store takes data, and no longer.
"""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightmeter.loggers.mlflow.journal import Journal, Refusal
from lightmeter.loggers.mlflow.progress import Progress, say
from lightmeter.loggers.redaction import redact_text

_importing = threading.Lock()
_replying = threading.Lock()


class _Job(threading.Thread):
    """One request, on its own thread so that a hanging store holds up no other."""

    def __init__(self, request: dict[str, Any], replies: int) -> None:
        super().__init__(daemon=True)
        self._request, self._replies = request, replies
        self._progress = Progress(Path(request["journal"]), request["uri"])

    def run(self) -> None:
        last_news = {}
        try:
            with _importing:  # here, so that requests are read during MLflow's slow import
                from lightmeter.loggers.mlflow.delivery import Delivery

            journal = Journal(self._progress.journal)
            Delivery(journal, self._request["uri"], self._report).run(self._request["follow"])
        except Refusal as refusal:
            last_news = {"refusal": str(refusal)}
        except Exception as error:
            last_news = {"refusal": redact_text(f"The sender failed with {error!r}.")}
        self._report(done=True, **last_news)

    def finish(self) -> None:
        if not self._progress.wait(lambda: not self.is_alive(), self._request["timeout"]):
            say(self._progress.undelivered())
        elif self._progress.refusal:
            say(self._progress.refused())

    def _report(self, done: bool = False, **news: Any) -> None:
        self._progress.update(**news)
        reply = json.dumps({"id": self._request["id"], "done": done, "news": news})
        with _replying, suppress(OSError):  # the trainer may be gone
            os.write(self._replies, f"{reply}\n".encode())


def main() -> None:
    """Serve requests until the trainer ends, then finish those that can be finished."""
    # Schedulers signal every process of a job, and the trainer's last points are yet to come.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    replies = os.dup(sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # The trainer does the talking. MLflow's own messages can quote a URI with its password.
    logging.disable()
    jobs: list[_Job] = []
    for line in sys.stdin:
        jobs = [*(job for job in jobs if job.is_alive()), _Job(json.loads(line), replies)]
        jobs[-1].start()

    waits = [threading.Thread(target=job.finish) for job in jobs if job.is_alive()]
    for wait in waits:
        wait.start()
    for wait in waits:
        wait.join()
    os._exit(0)  # a call that hangs must not keep the process


if __name__ == "__main__":
    main()
