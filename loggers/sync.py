"""`lightmeter sync`: sends the journals under a folder, with the same sender that training uses."""

import os
import sys
from pathlib import Path

from lightmeter.loggers.mlflow import environment, uris
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import HEADER, Journal, Refusal
from lightmeter.loggers.mlflow.progress import DEFAULT_TIMEOUT, Progress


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
    failed: dict[str, Progress] = {}
    failures = sum(not _send(journal, elsewhere, timeout, failed) for journal in unsent)
    print(f"{len(journals) - failures} of {len(journals)} journals are up to date.")
    if elsewhere and len(unsent) < len(journals):
        emptied = len(journals) - len(unsent)
        print(f"{emptied} of them had nothing to send: they were emptied into their own store.")
    return 1 if failures else 0


def _send(
    journal: Journal, elsewhere: str | None, timeout: float, failed: dict[str, Progress]
) -> bool:
    """`failed` has the stores that used up their time: one long wait each is enough."""
    try:
        header = journal.header()
    except Refusal as refusal:
        print(f"{journal.path}: {refusal}", file=sys.stderr)
        return False
    uri = elsewhere or uris.with_credentials(header["tracking_uri"])
    if uri in failed and failed[uri].is_in_outage:
        return False
    progress, workspace = Progress(journal.path, uri), environment.workspace()
    progress.has_given_up = uri in failed
    if elsewhere:
        progress.sync_options = ["--tracking-uri", progress.address]
    else:
        workspace = header.get("workspace", workspace)
    print(f"Sending {journal.path} to {progress.address}", flush=True)
    arrived = Courier(progress, workspace, timeout).finish()
    if progress.has_given_up:
        failed[uri] = progress
    return arrived
