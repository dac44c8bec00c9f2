"""Which code ran, on what."""

import os
import platform
from contextlib import suppress
from importlib import metadata

import torch
from lightning.pytorch import Trainer

from lightmeter.loggers.git import git

_LIBRARIES = ("lightmeter", "torch", "lightning", "numpy", "hydra-core")


def code_version(folder: str) -> dict[str, str]:
    """The git commit of a folder, and whether tracked files differ from it; nothing outside git."""
    if not (commit := git(folder, "rev-parse", "HEAD")):
        return {}
    dirty = bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    return {"mlflow.source.git.commit": commit, "git.dirty": str(dirty).lower()}


def environment(trainer: Trainer) -> dict[str, str]:
    """The versions of the main libraries, and the hardware."""
    device = trainer.strategy.root_device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = [f"python {platform.python_version()}"]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # It runs from a checkout or a bundle.
            versions.append(f"{library} {metadata.version(library)}")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return {
        "versions": ", ".join(versions),
        "hardware": f"{trainer.world_size} x {name}; {machine}",
    }
