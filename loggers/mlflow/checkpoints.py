"""`log_model`: which checkpoints to upload, and where, with the notes that Lightning adds."""

import functools
import logging
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import yaml
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint

from lightmeter.loggers.files import read_json, write_json
from lightmeter.loggers.mlflow.artifacts import Content
from lightmeter.loggers.mlflow.checkpoint_secrets import copy_without_secrets
from lightmeter.loggers.redaction import redact_text

log = logging.getLogger(__name__)

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")
_FOLDERS = "checkpoints.json"  # in the journal, so that a resumed run uses the same ones


class Checkpoints:
    """Knows which of a run's checkpoints have been uploaded, and to which folder each went."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._seen: dict[tuple[Path, str], list[str]] = {}

    def upload_new(
        self,
        callback: ModelCheckpoint,
        journal: Path,
        add: Callable[[Content, PurePosixPath], None],
    ) -> None:
        """Give `add` the content and the artifact path of each file that has changed."""
        scores = {
            callback.last_model_path: callback.current_score,
            callback.best_model_path: callback.best_model_score,
            **callback.best_k_models,
        }
        for name in filter(None, scores):
            try:
                for content, target in self._files(callback, name, scores[name], journal):
                    add(content, target)
            except Exception as error:  # Remote storage has errors of its own.
                log.error(redact_text(f"The checkpoint {name} was not logged to MLflow. {error}"))

    def _files(
        self, callback: ModelCheckpoint, name: str, score: Any, journal: Path
    ) -> Iterator[tuple[Content, PurePosixPath]]:
        fs, path = fsspec.url_to_fs(name)
        fs.invalidate_cache()
        files = sorted(fs.find(path)) if fs.isdir(path) else [path] * fs.exists(path)
        stamps = [fs.ukey(file) for file in files]
        if not files or self._seen.get((journal, name)) == stamps:
            return
        self._seen[journal, name] = stamps
        root = fs._strip_protocol(str(callback.dirpath))
        folder = PurePosixPath(self._prefix, _folder_for(path, root, journal / _FOLDERS))
        for file in files:
            target = folder / posixpath.relpath(file, posixpath.dirname(path))
            yield functools.partial(_fetch, fs, file), target
        metadata = {
            "score": None if score is None else float(score),
            "original_filename": posixpath.basename(path),
            "Checkpoint": {setting: getattr(callback, setting) for setting in _SETTINGS},
        }
        aliases = ["latest", "best"] if name == callback.best_model_path else ["latest"]
        yield yaml.safe_dump(metadata).encode(), folder / "metadata.yaml"
        yield str(aliases).encode(), folder / "aliases.txt"


def _folder_for(path: str, root: str, record: Path) -> str:
    """Its name below its callback's folder, with as much more as tells it from the run's others."""
    taken = (read_json(record) or {}).get("folders", {})
    if path not in taken:
        parts = PurePosixPath(posixpath.splitext(path)[0].lstrip("/")).parts
        own = path.removeprefix(root).count("/") if path.startswith(f"{root}/") else 1
        names = ["/".join(parts[-count:]) for count in range(own, len(parts) + 1)]
        taken[path] = next((n for n in names if n not in taken.values()), path.lstrip("/"))
        with suppress(OSError):
            write_json(record, {"version": 1, "folders": taken})
    return str(taken[path])


def _fetch(fs: fsspec.AbstractFileSystem, file: str, copy: Path) -> None:
    if isinstance(fs, LocalFileSystem):
        copy_without_secrets(Path(file), copy)
        return
    with tempfile.TemporaryDirectory(dir=copy.parent) as folder:
        with fs.open(file) as source, (local := Path(folder, copy.name)).open("wb") as target:
            shutil.copyfileobj(source, target)
        copy_without_secrets(local, copy)
