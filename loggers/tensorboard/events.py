"""TensorBoard's records, as the bytes that go into an event file."""

import functools
import struct
import threading
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from torch.utils.tensorboard import summary

from lightmeter.loggers.inputs import storable


def encode(event: Event) -> bytes:
    """An event in the framing of event files: length and data, each with its checksum."""
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def file_header() -> bytes:
    """The first record of every event file."""
    return encode(Event(wall_time=time.time(), file_version="brain.Event:2"))


def restart(step: int) -> bytes:
    """Hides what was written earlier at `step` and beyond."""
    marker = Event(wall_time=time.time(), step=step, session_log={"status": SessionLog.START})
    return encode(marker) * 2  # TensorBoard takes a run's first marker for its start, and skips it


def scalars(prefix: str, values: Mapping[str, float], step: int) -> bytes:
    """All of a step's values in one event. Raises TypeError if one is not a number."""
    event, slots = _blank_event(prefix, tuple(values), threading.get_ident())
    event.wall_time, event.step = time.time(), step
    for slot, value in zip(slots, values.values(), strict=True):
        slot.simple_value = value
    return encode(event)


def hparams(values: Mapping[str, Any], metrics: dict[str, Any]) -> bytes:
    """A run's row of the HParams tab. Any `metrics` become the tab's only columns of metrics."""
    columns = {
        storable(key): value if isinstance(value, int | float) else storable(str(value))
        for key, value in values.items()
    }
    layout, start, end = summary.hparams(columns, metrics)  # type: ignore[no-untyped-call]
    parts = [layout, start, end] if metrics else [start]
    return b"".join(encode(Event(wall_time=time.time(), summary=part)) for part in parts)


@functools.lru_cache(maxsize=64)
def _blank_event(prefix: str, keys: tuple[str, ...], thread: int) -> tuple[Event, list[Any]]:
    # Steps repeat their keys, and refilling an event is far cheaper than building one.
    event = Event()
    return event, [event.summary.value.add(tag=storable(f"{prefix}{key}")) for key in keys]


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
