"""The runs of a sweep, as files in a folder, so that whoever started it can say that it ended."""

import json
import shutil
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightmeter.loggers.files import read_json, write_json
from lightmeter.loggers.mlflow import records, tags, uris
from lightmeter.loggers.mlflow.courier import Courier
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.progress import Progress
from lightmeter.loggers.mlflow.sweeps.ranking import VERSION


def enter(folder: Path, header: dict[str, Any], entry: dict[str, Any]) -> None:
    """Add a run: its journal's header, and its `job`, its `timeout` and its `parent` record."""
    with suppress(OSError):  # Then the parent only lacks its params.
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / f"{header['key']}.json", entry | {"header": header})


def close(folder: Path, jobs: int) -> None:
    """Tell each parent how many runs it has, of so many `jobs`, by way of a child's journal."""
    paths = sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime)
    runs, by_parent = list(filter(None, map(read_json, paths))), defaultdict(list)
    shutil.rmtree(folder, ignore_errors=True)
    for run in runs:
        header = run["header"]
        by_parent[header["tracking_uri"], header["workspace"], header["experiment"]].append(run)
    lost = max(jobs - len({run["job"] for run in runs}), 0)
    for own in by_parent.values():
        text = json.dumps({"version": VERSION, "runs": len(own), "lost": lost})
        record = records.encode("tags", pairs=[(tags.SWEEP_END, text)])
        any(_send(record, run) for run in own)


def _send(record: bytes, run: dict[str, Any]) -> bool:
    """Whether the run's journal took the record."""
    header = run["header"]
    journal = Journal(Path(header["journal"]))
    try:
        if not journal.claim():
            return False
        if not journal.exists():  # It was delivered long ago, and has made room for others.
            # With the run's own start, it would pass for a journal whose writer was killed.
            journal.create(header | {"time": records.now()})
        journal.next_segment().write_bytes(record + records.encode("parent", **run["parent"]))
    except OSError:
        return False
    finally:
        journal.release()
    if header["online"]:
        progress = Progress(journal.path, uris.with_credentials(header["tracking_uri"]))
        Courier(progress, header["workspace"], run["timeout"]).finish()
    return True
