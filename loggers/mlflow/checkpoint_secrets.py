"""A checkpoint holds what `save_hyperparameters` was given, so its copy is cleaned for upload."""

import copy
import functools
import logging
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from omegaconf import Container, OmegaConf

from lightmeter.loggers.redaction import Redactor, plain, with_types

log = logging.getLogger(__name__)

_PLACES = ("hyper_parameters", "datamodule_hyper_parameters")
_DEEPEST = 8
_MOST_SETTINGS = 100  # More values of one type are data, such as a vocabulary with "password".


def copy_without_secrets(source: Path, target: Path) -> None:
    """Copy a file; less the secrets among its hyperparameters, if it is a checkpoint with some."""
    if b"hyper_parameters" not in (pickled := _pickle_in(source)):
        shutil.copyfile(source, target)
        return
    # The user's own training wrote the file, and it may hold any object.
    checkpoint = torch.load(source, map_location="cpu", weights_only=False, mmap=True)
    places = {place: checkpoint[place] for place in _PLACES if place in checkpoint}
    roots: list[Container] = []
    found = with_types([_opened(places, roots, _DEEPEST), *roots])
    redactor = Redactor()
    shown = redactor.trace(redactor.hide(found))
    if shown == found and not redactor.finds(pickled):
        shutil.copyfile(source, target)
        return
    torch.save(checkpoint | _cleaned(places, found[0], shown[0]), target)
    if redactor.finds(_pickle_in(target)):
        raise ValueError(
            "It holds a secret that cannot be taken out. Keep that out of the checkpoint, for "
            "example with save_hyperparameters(ignore=[...])."
        )
    _say_once("MLflow's copies of the checkpoints lack the secrets among their hyperparameters.")


@functools.cache
def _say_once(message: str) -> None:
    log.warning(f"{message} Pass those to load_from_checkpoint when you load one.")


def _pickle_in(file: Path) -> bytes:
    """What `torch.save` wrote besides the tensors; nothing if it did not write the file."""
    if not zipfile.is_zipfile(file):
        return b""
    with zipfile.ZipFile(file) as archive:
        return b"".join(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))


def _opened(value: Any, roots: list[Container], depth: int) -> Any:
    """The settings in a value. A config is pickled with the whole of which it is a part."""
    if isinstance(value, Container):
        roots += [root for root in [value._get_root()] if all(root is not r for r in roots)]
        return value
    if (parts := _parts(value)) is None:
        return value if isinstance(value, str | int | Path) else None
    is_data = len(parts) > _MOST_SETTINGS and len({*map(type, parts.values())}) == 1
    if is_data or not depth:
        return None
    opened = {key: _opened(part, roots, depth - 1) for key, part in parts.items()}
    return list(opened.values()) if isinstance(value, list | tuple) else opened


def _cleaned(value: Any, found: Any, shown: Any) -> Any:
    """A value in its own type, with `shown` wherever that differs from what was `found` in it."""
    if isinstance(value, Container):
        return OmegaConf.create(plain(shown, as_key=lambda key: key))
    if found is None or (parts := _parts(value)) is None:
        return value if shown == found else str(shown)
    pairs = (each if isinstance(each, list) else each.values() for each in (found, shown))
    cleaned = dict(zip(parts, map(_cleaned, parts.values(), *pairs), strict=False))
    if all(cleaned[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(cleaned.values())
    value = copy.copy(value)
    (value if isinstance(value, dict) else vars(value)).update(cleaned)
    return value


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    is_whole = isinstance(value, str | int | Path | torch.Tensor | type)
    return None if is_whole else getattr(value, "__dict__", None)
