"""What one store has received of a journal."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightmeter.loggers.mlflow import records
from lightmeter.loggers.mlflow.records import Label

VERSION = 3  # Version 2 lacks `parent`.


@dataclass
class Parcel:
    """Items that the store did not take: all those with one label, between two bytes of a file."""

    kind: str
    key: str
    segment: str
    start: int
    end: int
    count: int
    tries: int = 0  # on its own, since any of it last arrived
    in_doubt: bool = True  # whether some of it may have arrived unnoticed

    @property
    def label(self) -> Label:
        return self.kind, self.key

    @property
    def name(self) -> tuple[Any, ...]:
        """What it is known by, while it grows and after its receipt is read again."""
        return self.label, self.segment, self.start


@dataclass
class Receipt:
    """All before `offsets` has arrived, except what is `set_aside` and the `uploads`."""

    run_id: str | None = None
    experiment_id: str | None = None
    status: str | None = None  # the last that was read from the journal
    made_by_visit: bool = False
    offsets: dict[str, int] = field(default_factory=dict)
    in_doubt: bool = False  # whether points past `offsets` may have arrived too
    logged_at: int = 0  # the time of the last record that was read
    is_settled: bool = False  # The run has ended, and the store has rejected all that is left.
    arrivals: int = 0  # It rises with each, so that other senders see progress.
    set_aside: list[Parcel] = field(default_factory=list)
    uploads: dict[str, str] = field(default_factory=dict)  # each path's latest copy
    parent: str | None = None  # If the run has one: whether it is "behind", or "told" of all.


def to_json(receipt: Receipt) -> dict[str, Any]:
    """The receipt as it is stored."""
    parcels = [list(vars(parcel).values()) for parcel in receipt.set_aside]
    return {"version": VERSION, **vars(receipt), "set_aside": parcels}


def from_json(stored: Any, spare_segment: Path) -> Receipt:
    """A stored receipt. A damaged one counts as empty, since sending again does no harm."""
    try:
        fields = dict(stored)
        version, set_aside = fields.pop("version", 1), fields.pop("set_aside")
        if version == 1:
            return _from_version_1(Receipt(**fields, in_doubt=True), set_aside, spare_segment)
        return Receipt(**fields, set_aside=[Parcel(*parcel) for parcel in set_aside])
    except (TypeError, ValueError, KeyError):
        return Receipt(in_doubt=stored is not None)


def _from_version_1(receipt: Receipt, set_aside: list[records.Record], segment: Path) -> Receipt:
    """It held copies of the refused records. They move to a file that parcels can point into."""
    lines = b""
    for record in set_aside:
        if record["kind"] == "artifact":
            receipt.uploads[record["path"]] = record["copy"]
            continue
        if record["kind"] == "metrics":
            ((key, value, time, step),) = record["points"]
            record = json.loads(records.encode_metrics("", {key: value}, step)) | {"time": time}
        elif record["kind"] == "status":
            receipt.status = record["status"]
        line = records.encode(**record)
        start, lines = len(lines), lines + line
        for item in records.items_of(records.decode(line) or record, start, len(lines)):
            receipt.set_aside.append(Parcel(*item.label, segment.name, item.start, item.end, 1))
    if lines:
        segment.write_bytes(lines)
    return receipt
