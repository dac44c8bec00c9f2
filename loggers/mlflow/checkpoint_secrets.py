"""A checkpoint holds what `save_hyperparameters` was given, so its copy is cleaned for upload.

The secrets are found in the objects, and replaced in their pickle. So every type stays as it is.
"""

import functools
import logging
import os
import pickletools
import shutil
import struct
import zipfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from lightmeter.loggers.mlflow.pickled import contents, leaves
from lightmeter.loggers.redaction import Redactor

log = logging.getLogger(__name__)

_PLACES = ("hyper_parameters", "datamodule_hyper_parameters")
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
    pickled = _pickle_in(source)
    if (start := pickled.find(b"hyper_parameters")) < 0:
        shutil.copyfile(source, target)
        return
    # The user's own training wrote the file, and it may hold any object.
    checkpoint = torch.load(source, map_location="cpu", weights_only=False, mmap=True)
    # The names of weights, and the runs' identities, are no secrets.
    runs = contents(checkpoint.get("lightmeter_runs"))
    kept = {*checkpoint.get("state_dict", ()), *(value for _, value, _ in leaves(runs, runs))}
    secrets = _Secrets({place: checkpoint.get(place) for place in _PLACES}, start, kept)
    if not (names := _copy(source, target, pickled, secrets)):
        shutil.copyfile(source, target)
        return
    try:
        torch.load(target, map_location="cpu", weights_only=False, mmap=True)
    except Exception as error:
        raise ValueError(
            f"It would not load without {names}, which may be secret. Keep that out of the "
            "checkpoint, for example with save_hyperparameters(ignore=[...])."
        ) from error
    _say_once(
        f"MLflow's copies of the checkpoints lack what may be secret: {names}. Pass that to "
        "load_from_checkpoint when you load one."
    )


def remove_model_secrets(file: Path, module: torch.nn.Module, code: Any) -> None:
    """Rewrite a pickled module, less the secrets among its attributes and in its `code`."""
    parts = {part for name, _ in module.named_modules() for part in name.split(".")}
    secrets = _Secrets([module, code], 0, parts, keeps_the_open=True)
    if names := _copy(file, draft := file.with_suffix(".draft"), _pickle_in(file), secrets):
        os.replace(draft, file)
        _say_once(f"MLflow's model lacks what may be secret: {names}. Set that if you need it.")


def _copy(source: Path, target: Path, pickled: bytes, secrets: "_Secrets") -> str:
    """Copy the file if it has secrets, and return their names."""
    cleaned = _with_values(pickled, secrets.replace) if secrets.are_in(pickled) else pickled
    if cleaned == pickled:
        return ""
    reader = torch._C.PyTorchFileReader(str(source))
    writer = torch._C.PyTorchFileWriter(str(target))
    for name in reader.get_all_records():
        content = cleaned if name == "data.pkl" else reader.get_record(name)
        writer.write_record(name, content, len(content))
    writer.write_end_of_file()
    return ", ".join(sorted(secrets.names)[:10]) or "a value"


class _Secrets:
    """Those of a value that begins at byte `start` of a pickle. What is `kept` is no secret."""

    def __init__(
        self, value: Any, start: int, kept: set[Any], keeps_the_open: bool = False
    ) -> None:
        found = contents(value)
        self._redactor, self._start = Redactor(), start
        shown = self._redactor.redact(found)
        self._changes = {old: (new, name) for name, old, new in leaves(found, shown) if old != new}
        self._kept = kept | {name for name, *_ in leaves(found, shown) if name.isidentifier()}
        if keeps_the_open:  # A short one may equal a size or a label, on which predictions depend.
            self._kept |= {old for _, old, new in leaves(found, shown) if old == new}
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
        if new is None and (new := self._redactor.trace(value)) != value and _is_path(value):
            return value  # such as the best checkpoint's, in a folder named after a variable
        return new


def _is_path(text: str) -> bool:
    return len(folder := os.path.dirname(text)) > 1 and os.path.isdir(folder)


@functools.cache
def _say_once(message: str) -> None:
    log.warning(message)


def _pickle_in(file: Path) -> bytes:
    """What `torch.save` wrote besides the tensors; nothing if it did not write the file."""
    if not zipfile.is_zipfile(file):
        return b""
    with zipfile.ZipFile(file) as archive:
        return b"".join(archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))


def _with_values(pickled: bytes, replace: Callable[[Any, int], Any]) -> bytes:
    parts = []
    for (code, value, start), (_, _, end) in pairwise(pickletools.genops(pickled)):
        new: Any = replace(value, start or 0) if code.name in _VALUES else value
        if isinstance(value, int) and new != value:
            parts.append(b"K\0")  # A number stays one: 0.
        elif code.name in _VALUES and new != value:
            data = new if isinstance(new, bytes) else new.encode(errors="surrogatepass")
            parts += [b"B" if isinstance(new, bytes) else b"X", struct.pack("<I", len(data)), data]
        elif code.name != "FRAME":  # Frames are optional, and state a length.
            parts.append(pickled[start:end])
    return b"".join(parts) + b"."
