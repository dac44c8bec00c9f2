"""Asks git about a folder."""

import shutil
import subprocess


def git(folder: str, *arguments: str) -> str:
    """What the command prints; nothing outside a repository, or without git."""
    if not shutil.which("git"):
        return ""
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return "" if done.returncode else done.stdout.strip()
