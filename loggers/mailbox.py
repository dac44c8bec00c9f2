"""Spawned workers get a copy of a logger, and tell the original which run they wrote."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

from lightmeter.loggers.files import read_json, write_json


class Mailbox:
    """A temporary file that all copies share, and that goes when the original does."""

    def __init__(self) -> None:
        self._home_pid = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"lightmeter-{uuid.uuid4().hex}.json")
        self._last_seen = ""
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def post(self, news: Any) -> None:
        """Leave news, if this is a worker."""
        if os.getpid() != self._home_pid:
            self._last_seen = uuid.uuid4().hex
            write_json(self._path, [self._last_seen, news])

    def collect(self) -> Any:
        """Another copy's news, once; otherwise None."""
        name, news = read_json(self._path) or (self._last_seen, None)
        is_new, self._last_seen = name != self._last_seen, name
        return news if is_new else None
