"""One step of a journal's records towards a store: the next batch, or a parcel that is due."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lightmeter.loggers.mlflow import records
from lightmeter.loggers.mlflow.failures import Attempts, Schedule
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.receipt import Parcel, Receipt
from lightmeter.loggers.mlflow.records import POINTS, Item, Label
from lightmeter.loggers.mlflow.sieve import Sieve
from lightmeter.loggers.mlflow.uploads import Uploads

_POINTS_PER_BATCH = 1000
_BYTES_PER_PARCEL = 1 << 21
_SAMPLES = {1: 0, 2: 4}  # by try: the first only sorts the labels, and later ones take one
_REPLACED_BY_LATER = ("tags", "status")


class Shipping:
    """Moves a receipt on. What the store does not take is set aside, and the rest goes ahead."""

    def __init__(
        self, journal: Journal, uploads: Uploads, schedule: Schedule, report: Callable[..., None]
    ) -> None:
        self._journal, self._uploads, self._schedule = journal, uploads, schedule
        self._report, self._has_begun = report, False
        self._refused: set[Label] = set()  # Their next points travel apart from the others'.
        self._growing: dict[Label, tuple[object, ...]] = {}  # the parcels that those may join

    def send_batch(
        self, segments: list[Path], receipt: Receipt, sieve: Sieve, save: Callable[[], None]
    ) -> bool:
        """Send the next points, or the next record of another kind. Says whether more may wait."""
        if not self._has_begun:  # An earlier sender has found these out.
            self._has_begun = True
            self._refused = {each.label for each in receipt.set_aside if each.kind in POINTS}
        for segment in (path.name for path in segments):
            items, end, is_full = self._read(segment, receipt)
            if end > receipt.offsets.get(segment, 0):
                self._send(segment, items, end, receipt, sieve, save)
                return is_full or segment != segments[-1].name
        return False

    def retry(
        self, parcel: Parcel, receipt: Receipt, sieve: Sieve, save: Callable[[], None]
    ) -> None:
        """Send what the store now takes of a parcel."""
        lines = self._journal.lines(parcel.segment, parcel.start, parcel.end)
        found = ((records.decode(line), start, start + len(line)) for start, line in lines)
        items = [
            item
            for record, start, end in found
            for item in (records.items_of(record, start, end) if record else ())
            if item.label == parcel.label
        ]
        attempts, tries = self._schedule.pop(parcel.name, Attempts()), parcel.tries + 1
        was_in_doubt, parcel.in_doubt = parcel.in_doubt, True
        save()
        sieve.has_answered = True  # To blame a parcel wrongly costs no more than a pause.
        try:
            unsent = sieve.unsent(items) if was_in_doubt and parcel.kind in POINTS else items
            sieve.by_item(unsent, _SAMPLES.get(tries, 1))
        finally:
            at, left = receipt.set_aside.index(parcel), list(_parcels(parcel.segment, items, sieve))
            receipt.set_aside[at : at + 1] = left
            if any(map(sieve.has_arrived, items)):
                attempts, tries = Attempts(), 1
                self._forgive(parcel.label, receipt)
            attempts = attempts.after(sieve.failure, parcel.key or parcel.kind)
            for each in left:
                each.tries, self._schedule[each.name] = tries, attempts
        if left:
            self._report(**attempts.news(about=parcel.key or parcel.kind))

    def next_parcel(self, receipt: Receipt) -> Parcel | None:
        """Of the parcels that are due, the one that has failed least."""
        now, schedule = time.monotonic(), self._schedule
        due = (parcel for parcel in receipt.set_aside if schedule[parcel.name].due <= now)
        return min(due, key=lambda each: (schedule[each.name].failures, each.tries), default=None)

    def _forgive(self, label: Label, receipt: Receipt) -> None:
        """The store takes the label now, so its other parcels need not wait."""
        self._growing.pop(label, None)
        if label in self._refused:
            self._refused.remove(label)
            for parcel in (each for each in receipt.set_aside if each.label == label):
                self._schedule.pop(parcel.name, None)

    def _read(self, segment: str, receipt: Receipt) -> tuple[list[Item], int, bool]:
        """The next batch, where it ends, and whether that is before the segment does."""
        items: list[Item] = []
        end = receipt.offsets.get(segment, 0)
        for start, line in self._journal.lines(segment, end):
            if (record := records.decode(line)) is None:
                self._report(notice=f"A damaged line of {segment} was skipped.")
                end = start + len(line)
                continue
            own = records.items_of(record, start, start + len(line))
            receipt.logged_at = max(receipt.logged_at, record["time"])
            is_points = record["kind"] == "metrics"
            if items and (not is_points or len(items) + len(own) > _POINTS_PER_BATCH):
                return items, end, True
            items, end = items + own, start + len(line)
            if not is_points:
                return items, end, True
        return items, end, False

    def _send(
        self,
        segment: str,
        items: list[Item],
        end: int,
        receipt: Receipt,
        sieve: Sieve,
        save: Callable[[], None],
    ) -> None:
        kind, record = (items[0].label[0], items[0].content) if items else ("", {})
        if kind == "parent":
            receipt.parent = "behind"
        if kind == "artifact":
            self._uploads.add(receipt, record["path"], record["copy"])
        if kind == "artifact" or (kind == "status" and record["visit"] > receipt.made_by_visit):
            kind, items = "", []
        unsent = sieve.unsent(items) if receipt.in_doubt and kind in POINTS else items
        if kind in POINTS:
            receipt.in_doubt = True
            save()
        is_over = False
        try:
            # A second try spares the search where a failure was only a hiccup.
            sieve.by_label(sieve.offer([i for i in unsent if i.label not in self._refused]))
            sieve.offer([item for item in unsent if item.label in self._refused])
            is_over = True
        finally:  # An outage that came before anything arrived changes nothing.
            if is_over or any(map(sieve.has_arrived, items)):
                self._set_aside(segment, items, receipt, sieve)
                receipt.offsets[segment], receipt.is_settled = end, False
                receipt.in_doubt &= kind not in POINTS
                receipt.status = record["status"] if kind == "status" else receipt.status

    def _set_aside(self, segment: str, items: list[Item], receipt: Receipt, sieve: Sieve) -> None:
        arrived = {item.label for item in items if sieve.has_arrived(item)}
        replaced = {item.label for item in items if item.label[0] in _REPLACED_BY_LATER}
        receipt.set_aside = [each for each in receipt.set_aside if each.label not in replaced]
        by_name = {parcel.name: parcel for parcel in receipt.set_aside}
        for label in arrived:
            self._forgive(label, receipt)
        for parcel in _parcels(segment, items, sieve):
            last = by_name.get(self._growing.get(parcel.label, ()))
            if last and _fits(last, parcel):
                last.end, last.count = parcel.end, last.count + parcel.count
                last.in_doubt |= parcel.in_doubt
                continue
            parcel.in_doubt |= parcel.kind == POINTS[1]  # It may be refused for being there.
            receipt.set_aside.append(parcel)
            if parcel.kind in POINTS and parcel.label not in arrived:
                self._refused.add(parcel.label)
                self._growing[parcel.label] = parcel.name


def _parcels(segment: str, items: Sequence[Item], sieve: Sieve) -> Iterator[Parcel]:
    """For each label, every unbroken run of its items that have not arrived."""
    runs: dict[Label, Parcel] = {}
    for item in items:
        if sieve.has_arrived(item):
            if item.label in runs:
                yield runs.pop(item.label)
        elif run := runs.get(item.label):
            run.end, run.count = item.end, run.count + 1
        else:
            runs[item.label] = Parcel(
                *item.label, segment, item.start, item.end, 1, 0, sieve.is_in_doubt
            )
    yield from runs.values()


def _fits(first: Parcel, second: Parcel) -> bool:
    is_near = first.segment == second.segment and second.end - first.start <= _BYTES_PER_PARCEL
    return is_near and first.count + second.count <= _POINTS_PER_BATCH
