"""`log_model`: which checkpoints to upload, with the notes that Lightning puts beside them."""

from collections.abc import Iterator
from pathlib import Path

import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

_SETTINGS = ("monitor", "mode", "save_last", "save_top_k", "save_weights_only")


def new_checkpoints(
    callback: ModelCheckpoint, seen: dict[str, int]
) -> Iterator[tuple[Path, dict[str, str]]]:
    """Each file that changed since `seen`, which is updated, and its notes by file name."""
    scores = {
        callback.last_model_path: callback.current_score,
        callback.best_model_path: callback.best_model_score,
        **callback.best_k_models,
    }
    for name, score in scores.items():
        path = Path(name)
        if not path.is_file() or seen.get(name) == path.stat().st_mtime_ns:
            continue
        seen[name] = path.stat().st_mtime_ns
        metadata = {
            "score": None if score is None else float(score),
            "original_filename": path.name,
            "Checkpoint": {setting: getattr(callback, setting) for setting in _SETTINGS},
        }
        aliases = ["latest", "best"] if name == callback.best_model_path else ["latest"]
        yield path, {"metadata.yaml": yaml.safe_dump(metadata), "aliases.txt": str(aliases)}
