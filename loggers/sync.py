"""`lightmeter sync`: sends the journals under a folder, with the same sender that training uses."""

import os
import sys
from pathlib import Path

from lightmeter.loggers.mlflow import uris
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import HEADER, Journal, Refusal
from lightmeter.loggers.mlflow.progress import DEFAULT_TIMEOUT


def sync(
    directory: Path, tracking_uri: str | None = None, *, timeout: float = DEFAULT_TIMEOUT
) -> int:
    """Deliver every journal under `directory`, to its own store or to `tracking_uri`.

    Returns the exit code: 0 if all arrived, 1 if some did not, 2 if there was nothing to try.
    """
    try:
        elsewhere = tracking_uri and uris.resolve(tracking_uri, Path.cwd())
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    found = Path(directory).resolve().rglob(HEADER)
    # Oldest first, so that a run exists before the one that branched from it.
    journals = [Journal(path.parent) for path in sorted(found, key=os.path.getmtime)]
    if not journals:
        print(f"No journal under {directory}. Give the logger's save_dir.", file=sys.stderr)
        return 2
    unsent = [journal for journal in journals if journal.segments()]
    silent_stores: set[str] = set()
    failures = sum(not _send(journal, elsewhere, timeout, silent_stores) for journal in unsent)
    print(f"{len(journals) - failures} of {len(journals)} journals are up to date.")
    return 1 if failures else 0


def _send(journal: Journal, elsewhere: str | None, timeout: float, silent: set[str]) -> bool:
    try:
        own_store = journal.header()["tracking_uri"]
    except Refusal as refusal:
        print(f"{journal.path}: {refusal}", file=sys.stderr)
        return False
    uri = elsewhere or _with_credentials(own_store)
    if uri in silent:  # one wait for each store, however many journals it has
        return False
    courier = Courier(journal.path, uri, timeout)
    if elsewhere:
        courier.progress.sync_options = ["--tracking-uri", courier.progress.address]
    print(f"Sending {journal.path} to {courier.progress.address}", flush=True)
    arrived = courier.flush()
    if not arrived and courier.progress.refusal is None:
        silent.add(uri)
    return arrived


def _with_credentials(store: str) -> str:
    """Journals hold no credentials; the environment may, for the same store."""
    configured = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    return configured if uris.without_secrets(configured) == store else store
