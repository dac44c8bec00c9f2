"""Why a request failed, and when to try again."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mlflow.exceptions import MlflowException

from lightmeter.loggers.mlflow import uris, wire
from lightmeter.loggers.redaction import redact_text

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 120.0
_LONGEST_TEXT = 1000
_CREDENTIALS_CURE = (
    "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, "
    "for an account that may write to the experiment."
)


@dataclass(frozen=True)
class Failure:
    """What an error says, without secrets, and the HTTP status that it stands for."""

    text: str
    status: int

    @classmethod
    def of(cls, error: Exception, uri: str) -> "Failure":
        """On the thread that met the error. No answer at all counts as 500."""
        status, wire.this_thread.status = wire.this_thread.status or 0, None
        if status < 400:
            status = error.get_http_status_code() if isinstance(error, MlflowException) else 500  # type: ignore[no-untyped-call]
        text = str(error).replace(uri, uris.without_secrets(uri))
        text = " ".join(redact_text(text, uris.passwords_in(uri)).split())
        if len(text) > _LONGEST_TEXT:  # A cure often stands at the end.
            text = f"{text[: _LONGEST_TEXT // 2]} ... {text[-_LONGEST_TEXT // 2 :]}"
        return cls(f"{text.rstrip('.') or type(error).__name__}.", status)

    @property
    def is_rejection(self) -> bool:
        """Whether the store answered no, rather than not now."""
        return 400 <= self.status < 500 and self.status not in (408, 409, 425, 429, 499)

    @property
    def cure(self) -> str:
        """What to do about it, if its status tells."""
        return _CREDENTIALS_CURE if self.status in (401, 403) else ""


@dataclass(frozen=True)
class Attempts:
    """How often in a row something has failed, and when it is tried next."""

    failures: int = 0
    rejections: int = 0
    due: float = -math.inf
    reason: str = ""
    is_denied: bool = False

    def news(self, about: str) -> dict[str, Any]:
        """The latest failure, as a `Request` hears of it."""
        return {"trouble": self.reason, "about": about, "denied": self.is_denied}

    def after(self, failure: Failure, name: str) -> "Attempts":
        """With one more failure. Each doubles the pause."""
        pause = min(_FIRST_PAUSE * 2 ** min(self.failures, 20), _LONGEST_PAUSE)
        # The other statuses say more about the way to the store than about the item.
        rejections = self.rejections + 1 if failure.status in (400, 413, 415, 422) else 0
        reason = f"{name[:100]!r} was not accepted: {failure.text} {failure.cure}".rstrip()
        return Attempts(
            self.failures + 1, rejections, time.monotonic() + pause, reason, bool(failure.cure)
        )


class Schedule(dict[Hashable, Attempts]):
    """The attempts at each parcel and upload. What is not in it is due."""

    def __missing__(self, name: Hashable) -> Attempts:
        return Attempts()
