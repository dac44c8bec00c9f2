"""Artifacts on their way into the journal. They are copied, since the original may change."""

import io
import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from lightmeter.loggers.files import write_json
from lightmeter.loggers.images import as_picture
from lightmeter.loggers.mlflow.journal import Journal
from lightmeter.loggers.mlflow.records import MANIFEST, now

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


def image_files(key: str, image: Any, step: int) -> Iterator[tuple[str, bytes]]:
    """A picture and its thumbnail, under the names in which MLflow's pages read key and step."""
    picture, name = as_picture(image), re.sub(r"[^\w/. -]", "_", key, flags=re.ASCII)[:120]
    if name != key or ".." in name or not name:
        name = f"{name.replace('..', '_')}_{zlib.crc32(ascii(key).encode()):08x}"
    stem = f"images/{name.replace('/', '~')}+step+{step}+timestamp+{now()}+{uuid.uuid4()}"
    picture.save(whole := io.BytesIO(), "png")
    shrink = max(*picture.size, 256) / 256
    width, height = (math.ceil(side / shrink) for side in picture.size)
    picture.resize((width, height)).save(small := io.BytesIO(), "webp")
    yield f"{stem}.png", whole.getvalue()
    yield f"{stem}+compressed.webp", small.getvalue()


def write_model(manifest: dict[str, Any], files: Path | None, folder: Path) -> None:
    """The folder that stands for a model in the journal, or for more of its scores."""
    folder.mkdir()
    if files:
        shutil.copytree(files, folder / "model")
    write_json(folder / MANIFEST, {"version": 1, "time": now(), **manifest})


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
