"""A test's bootstrap replicates, as a run stores them for `lightmeter compare`."""

import base64
import hashlib
import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

FOLDER, VERSION = "replicates", 1


class Resampled(NamedTuple):
    """One metric of one test."""

    value: float
    mode: str | None  # "min" or "max", if either is better
    level: float  # of its interval
    rows: str  # a hash of their ids, targets and weights
    size: int  # their number
    replicates: Sequence[float]


def artifact_path(metrics: Mapping[str, Resampled], step: int) -> str:
    """Only a test of the same keys at the same step replaces the file, as it does their values."""
    digest = hashlib.sha256(ascii(sorted(metrics)).encode()).hexdigest()[:8]
    return f"{FOLDER}/step-{step}-{digest}.json"


def encode(metrics: Mapping[str, Resampled]) -> str:
    """The file for some metrics, by their keys."""
    stored = {
        key: each._asdict() | {"replicates": _packed(each.replicates)}
        for key, each in metrics.items()
    }
    return json.dumps({"version": VERSION, "metrics": stored})


def decode(content: bytes) -> dict[str, Resampled]:
    """What `encode` was given."""
    stored = json.loads(content)
    if stored["version"] > VERSION:
        raise ValueError(f"The replicates have format {stored['version']}. Upgrade lightmeter.")
    return {
        key: Resampled(**each | {"replicates": _unpacked(each["replicates"])})
        for key, each in stored["metrics"].items()
    }


def _packed(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}d", *values)).decode()


def _unpacked(text: str) -> list[float]:
    return [value for (value,) in struct.iter_unpack("<d", base64.b64decode(text))]
