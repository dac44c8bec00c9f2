"""A checkpoint holds what `save_hyperparameters` was given, so its copy is cleaned for upload.

The secrets are found in the objects, and replaced in their pickle. So every type stays as it is.
"""

import functools
import logging
import pickletools
import shutil
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from omegaconf import Container

from lightmeter.loggers.plain import with_types
from lightmeter.loggers.redaction import Redactor

log = logging.getLogger(__name__)

_PLACES = ("hyper_parameters", "datamodule_hyper_parameters")
_DEEPEST, _MOST_SETTINGS = 50, 10_000  # More in one place are data, such as a vocabulary.
_VALUES = {
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "BINBYTES",
    "SHORT_BINBYTES",
    "BININT",
    "BININT2",
    "LONG1",
}


def copy_without_secrets(source: Path, target: Path) -> None:
    """Copy a file; less the secrets among its hyperparameters, if it is a checkpoint with some."""
    pickled = cleaned = _pickle_in(source)
    if (start := pickled.find(b"hyper_parameters")) >= 0:
        # The user's own training wrote the file, and it may hold any object.
        checkpoint = torch.load(source, map_location="cpu", weights_only=False, mmap=True)
        secrets = _Secrets(checkpoint, start)
        cleaned = _with_values(pickled, secrets.replace) if secrets.are_in(pickled) else pickled
    if cleaned == pickled:
        shutil.copyfile(source, target)
        return
    reader = torch._C.PyTorchFileReader(str(source))
    writer = torch._C.PyTorchFileWriter(str(target))
    for name in reader.get_all_records():
        content = cleaned if name == "data.pkl" else reader.get_record(name)
        writer.write_record(name, content, len(content))
    writer.write_end_of_file()
    _say_once(", ".join(sorted(secrets.names)[:10]) or "a value")


class _Secrets:
    """Those of one checkpoint, whose hyperparameters begin at byte `start` of its pickle."""

    def __init__(self, checkpoint: dict[str, Any], start: int) -> None:
        found = _opened({place: checkpoint.get(place) for place in _PLACES}, {}, _DEEPEST)
        self._redactor, self._start = Redactor(), start
        shown = self._redactor.redact(found)
        self._changes = {old: (new, name) for name, old, new in _leaves(found, shown) if old != new}
        # The names of weights and settings, and the runs' identities, are no secrets.
        runs = _opened(checkpoint.get("lightmeter_runs"), {}, _DEEPEST)
        self._kept = {*checkpoint.get("state_dict", ()), *(v for _, v, _ in _leaves(runs, runs))}
        self._kept |= {name for name, *_ in _leaves(shown, shown)}
        self.names: set[str] = set()  # of those that were replaced

    def are_in(self, pickled: bytes) -> bool:
        return bool(self._changes) or self._redactor.finds(pickled)

    def replace(self, value: Any, place: int) -> Any:
        """A short secret may equal any word by chance, so it counts only from the start on."""
        if isinstance(value, bytes):
            return self.replace(value.decode("latin-1"), place).encode("latin-1")
        if value in self._kept:
            return value
        new, name = self._changes.get(value, (None, "")) if place > self._start else (None, "")
        self.names |= {name} - {""}
        return self._redactor.trace(value) if new is None else new


@functools.cache
def _say_once(names: str) -> None:
    log.warning(
        f"MLflow's copies of the checkpoints lack what may be secret: {names}. Pass that to "
        "load_from_checkpoint when you load one."
    )


def _pickle_in(file: Path) -> bytes:
    """What `torch.save` wrote besides the tensors; nothing if it did not write the file."""
    if not zipfile.is_zipfile(file):
        return b""
    with zipfile.ZipFile(file) as archive:
        return b"".join(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))


def _with_values(pickled: bytes, replace: Callable[[Any, int], Any]) -> bytes:
    parts = []
    for (code, value, start), (_, _, end) in pairwise(pickletools.genops(pickled)):
        if code.name in _VALUES and (new := replace(value, start or 0)) != value:
            data = new if isinstance(new, bytes) else new.encode(errors="surrogatepass")
            parts += [b"B" if isinstance(new, bytes) else b"X", struct.pack("<I", len(data)), data]
        elif code.name != "FRAME":  # Frames are optional, and state a length.
            parts.append(pickled[start:end])
    return b"".join(parts) + b"."


def _opened(value: Any, seen: dict[int, Any], depth: int) -> Any:
    """The text and integers that are pickled with a value, under their names."""
    if type(value) in (str, int, bytes):
        return value.decode("latin-1") if isinstance(value, bytes) else value
    if (
        id(value) in seen
        or not depth
        or isinstance(value, torch.Tensor | np.ndarray | type | float | None)
    ):
        return None
    seen[id(value)] = value
    if isinstance(value, Container):  # It is pickled with the whole config of which it is a part.
        root = value._get_root()
        return with_types(value) if root is value else [with_types(value), _opened(root, seen, 1)]
    if isinstance(value, Logger):  # It comes along with a trainer, and its run's key is no secret.
        return getattr(value, "_tracking_uri", None)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, dict | list | tuple | set) and len(value) > _MOST_SETTINGS:
        return None
    if isinstance(value, dict):
        return {str(key): _opened(item, seen, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_opened(item, seen, depth - 1) for item in value]
    with suppress(Exception):  # What pickle takes of it: the arguments that make it, and its state.
        _, arguments, *rest = value.__reduce_ex__(2)
        return _opened(_fields(value) or [*rest[:1], arguments], seen, depth - 1)
    return None


def _fields(value: Any) -> dict[str, Any]:
    """Objects with slots may pickle their values without the names."""
    names = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    slots = {name: getattr(value, name, None) for name in names if not name.startswith("__")}
    return slots and slots | getattr(value, "__dict__", {})


def _leaves(found: Any, shown: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each value with its name, and what stands for it."""
    if isinstance(found, dict):
        for key, old, new in zip(shown, found.values(), shown.values(), strict=False):
            yield from _leaves(old, new, str(key))
    elif isinstance(found, list | tuple):
        for old, new in zip(found, shown, strict=True):
            yield from _leaves(old, new, name)
    elif isinstance(found, str | int):
        yield name, found, shown
