"""Carries one journal to one store. It runs in the sender, which alone imports MLflow.

The policy: no item holds up another, no refusal is final while the writer lives, progress is saved
as it is made, and only what really arrives is reported as progress, so every wait for it ends.
"""

import importlib
import math
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from lightmeter.loggers.mlflow import uris, wire
from lightmeter.loggers.mlflow.failures import Attempts, Failure, Schedule
from lightmeter.loggers.mlflow.journal import Journal, Refusal
from lightmeter.loggers.mlflow.progress import Goal, Request
from lightmeter.loggers.mlflow.receipt import Parcel, Receipt
from lightmeter.loggers.mlflow.shipping import Shipping
from lightmeter.loggers.mlflow.sieve import Sieve
from lightmeter.loggers.mlflow.store import Store
from lightmeter.loggers.mlflow.uploads import PARENT, Uploads

_PAUSE, _LONGEST_PAUSE_IN_OUTAGE, _PAUSE_AFTER_REFUSAL = 1.0, 1.5, 5.0
_NEW_DATABASE = 120.0  # seconds to make one, on a crowded machine
_REJECTIONS_WORTH_WAITING_FOR = 6  # over about three seconds
_REJECTIONS_IN_ALL, _SPELL = 30, 3.0  # With many items, fewer of each do, after so many seconds.
_HURRY, _HURRIED_PAUSE = 15.0, 0.1  # for how long a stage's end quickens retries, and to what


class Delivery:
    """Takes turns for as long as it has requests, each turn under the receipt's lock.

    So any number of processes may work on one journal.
    """

    def __init__(self, journal: Journal, uri: str) -> None:
        self.journal, self._uri, self._address = journal, uri, uris.without_secrets(uri)
        self._requests: list[Request] = []
        self._requests_lock, self._woken = threading.Lock(), threading.Event()
        self._is_running = self._is_hurried = False
        self._store: Store | None = None
        self._receipt, self._receipt_is_saved = Receipt(), True
        self._schedule = Schedule()
        self._uploads = Uploads(journal, self._report, self._woken.set)
        self._shipping = Shipping(journal, self._uploads, self._schedule, self._report)
        self._turns = self._outages = 0
        self._hurried_at = self._arrived_at = self._next_retry = -math.inf

    def take(self, request: Request) -> None:
        """Work for this request too. To finish is the end of following."""
        if self._uri.startswith("sqlite:"):
            with suppress(ImportError):  # This is slow, and no fault of the store's.
                importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
        with self._requests_lock:
            is_new = self._store is None and uris.missing_database(self._uri)
            request.report(ready=True, busy_for=_NEW_DATABASE if is_new else None)
            if request.goal is Goal.FINISH:
                self._is_hurried = True
            if request.ends_following:
                self._end([each for each in self._requests if each.goal is Goal.FOLLOW])
            self._requests = [*self._requests, request]
            self._woken.set()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()

    def drop(self) -> None:
        """Leave all requests to another sender."""
        with self._requests_lock:
            self._end(self._requests, dropped=True)

    def _run(self) -> None:
        wire.this_thread.is_counted = False
        while True:
            with self._requests_lock:
                self._woken.clear()
                self._is_running = bool(requests := self._requests)
                if not requests:
                    return
                if self._is_hurried:
                    self._is_hurried, self._hurried_at = False, time.monotonic()
                    self._schedule.clear()
            self._woken.wait(self._try_a_turn(requests))

    def _try_a_turn(self, requests: list[Request]) -> float:
        """Returns the seconds until the next."""
        try:
            store = self._connected()
            with self.journal.sending_lock(self._address).acquire(0.5, 0.01):
                pause = self._turn(store, requests)
        except Timeout:  # Another process is at it.
            with suppress(Refusal):
                self._take_up(self.journal.receipt(self._address))
            return 0
        except Refusal as refusal:
            self._report(trouble=str(refusal), about=str(refusal))
            self._answer([each for each in requests if each.goal is not Goal.FOLLOW], str(refusal))
            return _PAUSE_AFTER_REFUSAL
        except Exception as error:
            failure, self._outages = Failure.of(error, self._uri), self._outages + 1
            if failure.is_rejection:
                cure = failure.cure or "Check tracking_uri, experiment_name and run_id."
                self._report(
                    trouble=f"{failure.text} {cure}", about=cure, denied=bool(failure.cure)
                )
            else:
                self._report(outage=failure.text)
            return min(0.05 * self._outages**2, _LONGEST_PAUSE_IN_OUTAGE)
        if self._outages > 2:  # What failed meanwhile was not to blame.
            self._schedule.clear()
        self._outages = 0
        return pause

    def _connected(self) -> Store:
        if self._store is not None:
            return self._store
        try:
            self._store = Store(self._uri)
        except Exception as error:
            unusable = self._uri.startswith(("sqlite:", "file:")) and "locked" not in str(error)
            if unusable or isinstance(error, ImportError):
                raise Refusal(f"{Failure.of(error, self._uri).text} Check tracking_uri.") from error
            raise
        finally:
            with self._requests_lock:
                self._report(busy_for=0)
        return self._store

    def _turn(self, store: Store, requests: list[Request]) -> float:
        segments = self.journal.segments()  # first: a writer claims the journal before it adds one
        # Lines that a full disk refused may still be on their way here when the writer has let go.
        is_live = any(each.goal is Goal.FOLLOW for each in requests) or self.journal.has_writer()
        if self._receipt_is_saved:
            self._take_up(self.journal.receipt(self._address))
        before = repr(self._receipt)
        try:
            pause = self._work(store, segments, is_live) if segments else None
        finally:
            if repr(self._receipt) != before or not self._receipt_is_saved:
                self._save()
        if pause is not None:
            return pause
        return self._take_stock(segments, is_live, requests)

    def _work(self, store: Store, segments: list[Path], is_live: bool) -> float | None:
        """Returns a pause if there is new work left, and None once all has been tried."""
        receipt, header = self._receipt, self.journal.header()
        self._uploads.may_delete = header["tracking_uri"] == self._address
        if receipt.run_id is None:
            store.open_run(header, receipt)
            self._note_arrival()
        run_id = str(receipt.run_id)
        try:
            sieve = Sieve(store, run_id, self._note_change)
            has_more = self._shipping.send_batch(segments, receipt, sieve, self._save)
        finally:
            if self._uploads.advance(store, receipt, self._schedule):
                self._note_arrival()
        self._turns += 1
        if parcel := self._shipping.next_parcel(receipt):
            self._retry(parcel, Sieve(store, run_id, self._note_change))
        if has_more:
            return 0
        if not is_live and receipt.status == "RUNNING":
            written_at = segments[-1].stat().st_mtime_ns // 1_000_000
            store.mark_killed(run_id, receipt.logged_at or written_at)
            receipt.status = "KILLED"
            receipt.set_aside = [each for each in receipt.set_aside if each.kind != "status"]
            self._note_change()
        if not is_live and receipt.parent == "behind":
            receipt.parent = "told"
            self._uploads.add(receipt, PARENT, uuid.uuid4().hex)
            return 0
        return None

    def _retry(self, parcel: Parcel, sieve: Sieve) -> None:
        """Repeated tries that bring nothing are spaced out, however many parcels there are."""
        now, arrivals = time.monotonic(), self._receipt.arrivals
        if now >= self._next_retry or not self._schedule[parcel.name].failures:
            self._shipping.retry(parcel, self._receipt, sieve, self._save)
            pause = _HURRIED_PAUSE if now < self._hurried_at + _HURRY else _PAUSE
            self._next_retry = time.monotonic() + pause * (self._receipt.arrivals == arrivals)

    def _take_stock(self, segments: list[Path], is_live: bool, requests: list[Request]) -> float:
        """Answer the requests that need wait no longer, and say when the next turn is due."""
        receipt, schedule = self._receipt, self._schedule
        parcels = [schedule[parcel.name] for parcel in receipt.set_aside] if segments else []
        uploads = [schedule[copy] for copy in receipt.uploads.values()] if segments else []
        left, refusal = parcels + uploads, None
        if left:
            count = sum(parcel.count for parcel in receipt.set_aside) + len(uploads)
            reason = next((each.reason for each in left if each.reason), None)
            pending = next(iter(receipt.uploads), None) or receipt.set_aside[0].key
            refusal = (
                f"All but {count} of the items arrived. {reason or f'{pending!r} got no reply.'}"
            )
            self._report(standing=refusal)
            if not (is_live or receipt.is_settled) and self._is_reached(Goal.FINISH, left):
                receipt.is_settled = True
                self._save()
        elif segments and not is_live and self._uploads.may_delete:
            with suppress(OSError):
                self.journal.discard(segments)
                self.journal.prune_neighbours()
        self._answer([each for each in requests if self._is_reached(each.goal, left)], refusal)
        now = time.monotonic()
        soon = [each.due for each in uploads if each.due > now]
        soon += [max(each.due, self._next_retry) if each.failures else now for each in parcels]
        return min([_PAUSE, *(max(due - now, 0) for due in soon)])

    def _is_reached(self, goal: Goal, left: list[Attempts]) -> bool:
        if goal is not Goal.FINISH or not left:
            return goal is not Goal.FOLLOW and all(each.failures for each in left)
        enough = min(_REJECTIONS_WORTH_WAITING_FOR, math.ceil(_REJECTIONS_IN_ALL / len(left)))
        is_over = time.monotonic() > max(self._hurried_at, self._arrived_at) + _SPELL
        return is_over and all(each.rejections >= enough for each in left)

    def _take_up(self, receipt: Receipt) -> None:
        if receipt.arrivals > self._receipt.arrivals and self._turns:
            self._report(arrived=True)
        self._receipt = receipt if self._receipt_is_saved else self._receipt

    def _note_change(self) -> None:
        self._receipt.parent = self._receipt.parent and "behind"
        self._note_arrival()

    def _note_arrival(self) -> None:
        self._receipt.arrivals += 1
        self._arrived_at = time.monotonic()
        self._report(arrived=True, backlog=self.journal.unsent_bytes(self._receipt))

    def _save(self) -> None:
        self.journal.forget_delivered(self._receipt)
        try:
            self.journal.save_receipt(self._address, self._receipt)
            self._receipt_is_saved = True
        except OSError:  # A full disk is one more reason to get the data out.
            self._receipt_is_saved = False

    def _answer(self, requests: list[Request], refusal: str | None) -> None:
        ids = self._receipt.run_id, self._receipt.experiment_id
        with self._requests_lock:
            self._end(requests, refusal=refusal, ids=ids)

    def _end(self, requests: list[Request], **news: Any) -> None:
        self._requests = [each for each in self._requests if each not in requests]
        for request in requests:
            request.report(done=True, **news)

    def _report(self, **news: Any) -> None:
        for request in self._requests:
            request.report(**news)
