"""The lines of a journal, each a JSON object with a `kind` and a `time` in milliseconds."""

import functools
import json
import struct
import time
from collections.abc import Mapping
from typing import Any

Record = dict[str, Any]
Point = tuple[str, float, int, int]
"""Key, value, time and step."""


def now() -> int:
    """The time as MLflow counts it."""
    return time.time_ns() // 1_000_000


def encode(kind: str, **fields: Any) -> bytes:
    """One line of any kind but `metrics`."""
    return json.dumps({"kind": kind, "time": now(), **fields}).encode() + b"\n"


def encode_metrics(prefix: str, values: Mapping[str, float], step: int) -> bytes:
    """One line of `metrics`. Raises `struct.error` if a value is not a number.

    Values are packed doubles, in hex: exact, and several times cheaper than printing decimals.
    """
    head, pack = _layout(prefix, tuple(values))
    packed = pack(*values.values()).hex()
    return f'{head}"time":{now()},"step":{step},"values":"{packed}"}}\n'.encode()


def decode(line: bytes) -> Record | None:
    """The record on a line, with any metrics as `points`; None if the line is damaged."""
    try:
        record: Record = json.loads(line)
        if record["kind"] == "metrics":
            keys, when, step = record["keys"], record["time"], record["step"]
            values = struct.unpack(f"<{len(keys)}d", bytes.fromhex(record["values"]))
            points = [(key, value, when, step) for key, value in zip(keys, values, strict=True)]
            return {"kind": "metrics", "time": when, "points": points}
    except (ValueError, KeyError, TypeError, struct.error):
        return None
    return record


@functools.lru_cache(maxsize=64)
def _layout(prefix: str, keys: tuple[str, ...]) -> tuple[str, Any]:
    names = json.dumps([f"{prefix}{key}" for key in keys], separators=(",", ":"))
    return f'{{"kind":"metrics","keys":{names},', struct.Struct(f"<{len(keys)}d").pack
