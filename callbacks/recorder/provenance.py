"""Which code ran, on what."""

import os
import platform
import shutil
import subprocess
from importlib import metadata

import torch
from lightning.pytorch import Trainer

_LIBRARIES = ("lightmeter", "torch", "lightning", "numpy", "hydra-core")


def code_version(folder: str) -> dict[str, str]:
    """The git commit of a folder, and whether tracked files differ from it; nothing outside git."""
    if not shutil.which("git"):
        return {}

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", folder, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        return "" if done.returncode else done.stdout.strip()

    if not (commit := git("rev-parse", "HEAD")):
        return {}
    dirty = bool(git("status", "--porcelain", "--untracked-files=no"))
    return {"mlflow.source.git.commit": commit, "git.dirty": str(dirty).lower()}


def environment(trainer: Trainer) -> dict[str, str]:
    """The versions of the main libraries, and the hardware."""
    device = trainer.strategy.root_device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = [f"python {platform.python_version()}"]
    versions += [f"{library} {metadata.version(library)}" for library in _LIBRARIES]
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return {
        "versions": ", ".join(versions),
        "hardware": f"{trainer.world_size} x {name}; {machine}",
    }
