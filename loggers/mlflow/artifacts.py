"""Artifacts on their way into the journal. They are copied, since the original may change."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from lightmeter.loggers.mlflow.journal import Journal

Content = Path | bytes | Callable[[Path], object]
"""A file to copy, its bytes, or what writes it to a path."""


def files_in(local_path: str | Path, artifact_path: str) -> Iterator[tuple[Path, PurePosixPath]]:
    """A file, or each file of a folder, with its place among the run's artifacts."""
    source = Path(os.path.abspath(local_path))
    if not source.exists():
        raise FileNotFoundError(f"There is no {source} to log. Write it first.")
    for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
        if file.is_file():
            yield file, PurePosixPath(artifact_path, *file.relative_to(source.parent).parts)


class Outbox:
    """Copies artifacts into the journal, or keeps them in memory until there is one."""

    def __init__(self) -> None:
        self._waiting: dict[Path, Content] = {}

    def add(self, content: Content, target: PurePosixPath, journal: Journal | None) -> str:
        """Returns the name of the copy."""
        if target.is_absolute() or ".." in target.parts or not target.name:
            raise ValueError(f"The artifact path {str(target)!r} must be relative, without '..'.")
        copy = Path(uuid.uuid4().hex, target.name)
        if journal:
            _save(content, journal.files / copy)
        else:
            self._waiting[copy] = content.read_bytes() if isinstance(content, Path) else content
        return copy.parent.name

    def empty_into(self, journal: Journal) -> None:
        """Save what was waiting."""
        for copy, content in self._waiting.items():
            _save(content, journal.files / copy)
        self._waiting = {}


def _save(content: Content, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, Path):
            shutil.copyfile(content, path)
        else:
            content(path)
    except BaseException:  # half a checkpoint would keep the disk full for the points
        shutil.rmtree(path.parent)
        raise
