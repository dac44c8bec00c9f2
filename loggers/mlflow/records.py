"""The lines of a journal, each a JSON object with a `kind` and a `time` in milliseconds."""

import functools
import json
import math
import struct
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

Record = dict[str, Any]
Point = tuple[str, float, int, int]
"""Key, value, time and step."""
Label = tuple[str, str]
"""An item's kind and key. A store that refuses one item often refuses all with its label."""

POINTS = ("metrics", "non-finite")  # The kinds of points, since some stores refuse only NaN.
MODELS = "/models"  # An artifact in this folder is itself a folder, and goes to a logged model.
MANIFEST = "manifest.json"  # in that folder: the model's step, its scores and its registered name
_FIELDS: dict[str, dict[str, type]] = {
    "metrics": {"keys": list, "step": int, "values": str},
    "params": {"pairs": list},
    "tags": {"pairs": list},
    "tables": {"paths": list},
    "artifact": {"copy": str, "path": str},
    "parent": {"key": str, "name": str},
    "status": {"status": str, "visit": bool},
    "resume": {"source": dict, "step": int, "visit": bool},
}


class Item(NamedTuple):
    """The least that a store can take or refuse: a point, a param, a tag, or another record."""

    label: Label
    start: int  # the bytes of its line
    end: int
    content: Any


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
    """The record on a line, with any metrics as `points`; None if the line holds none."""
    try:
        record: Record = json.loads(line)
        fields = _FIELDS[record["kind"]] | {"time": int}
        if not all(isinstance(record[name], kind) for name, kind in fields.items()):
            return None
        texts = [text for key, value in record.get("pairs", ()) for text in (key, value)]
        "".join([*texts, *record.get("keys", ()), *record.get("paths", ())])  # all must be text
        if record["kind"] == "metrics":
            keys, when, step = record["keys"], record["time"], record["step"]
            values = struct.unpack(f"<{len(keys)}d", bytes.fromhex(record["values"]))
            points = [(key, value, when, step) for key, value in zip(keys, values, strict=True)]
            return {"kind": "metrics", "time": when, "points": points}
    except (ValueError, KeyError, TypeError, RecursionError, struct.error):
        return None
    return record


def items_of(record: Record, start: int, end: int) -> list[Item]:
    """The items of the record between these bytes."""
    if (kind := record["kind"]) == "metrics":
        points = record["points"]
        return [Item((POINTS[not math.isfinite(p[1])], p[0]), start, end, p) for p in points]
    if kind in ("params", "tags"):
        return [Item((kind, pair[0]), start, end, pair) for pair in record["pairs"]]
    return [Item((kind, ""), start, end, record)]


@functools.lru_cache(maxsize=64)
def _layout(prefix: str, keys: tuple[str, ...]) -> tuple[str, Any]:
    names = json.dumps([f"{prefix}{key}" for key in keys], separators=(",", ":"))
    return f'{{"kind":"metrics","keys":{names},', struct.Struct(f"<{len(keys)}d").pack
