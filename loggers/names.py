"""One name for a run in every tracker, which is also that of its folders."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress

import fsspec

from lightmeter.loggers.redaction import redact_text
from lightmeter.loggers.resumable import ResumableLogger

_LONGEST = 150  # bytes


def name_runs(loggers: Iterable[ResumableLogger], wish: str) -> None:
    """Name the runs that have not started. A name that one has, or was given, beats the `wish`."""
    loggers = sorted(loggers, key=lambda logger: logger.takes_a_name)
    free = [logger for logger in loggers if logger.takes_a_name]
    for logger in free:
        logger.rename(None)
    stem = as_folder(next(filter(None, (logger.run_name for logger in loggers)), wish))
    roots = {logger.runs_folder for logger in free}
    names = itertools.chain([stem], (f"{stem}-v{number}" for number in itertools.count(2)))
    name = next(name for name in names if _reserve([os.path.join(root, name) for root in roots]))
    for logger in free:
        logger.rename(name)


def as_folder(name: str) -> str:
    """A name that any file system takes for one folder."""
    safe = re.sub(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|$~]', "_", redact_text(name))
    safe = safe.strip(". ") or "run"
    if len(raw := safe.encode()) <= _LONGEST:
        return safe
    return f"{raw[: _LONGEST - 9].decode(errors='ignore')}-{hashlib.sha256(raw).hexdigest()[:8]}"


def _reserve(folders: list[str]) -> bool:
    """Make all of the folders, or none if one is there. The loggers report a failing disk."""
    made = []
    for folder in folders:
        with suppress(Exception):
            if "://" in folder:
                files, path = fsspec.url_to_fs(folder)
                if files.exists(path):
                    break
                continue
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            try:
                os.mkdir(folder)
            except FileExistsError:
                break
            made.append(folder)
    else:
        return True
    for folder in made:
        os.rmdir(folder)
    return False
