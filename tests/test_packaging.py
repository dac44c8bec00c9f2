"""The project as it is installed outside the checkout. Dependencies are this environment's."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests import commands
from tests.commands import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installation(source):
    tracked = subprocess.check_output(
        ["git", "-C", ROOT, "ls-files", "-coz", "--exclude-standard"], text=True
    )
    for name in filter(None, tracked.split("\0")):
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("copy", name), follow_symlinks=False)
    pip, options = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        commands.run(*pip, "wheel", *options, "./copy")
        (address,) = Path().glob("*.whl")
        tops = {
            name.partition("/")[0].partition("-")[0] for name in zipfile.ZipFile(address).namelist()
        }
        assert tops == {"lightmeter", "hydra_plugins"}
    else:
        git = ["git", "-C", "copy", "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "copy"]):
            commands.run(*git, *arguments)
        address = f"git+{Path('copy').resolve().as_uri()}"
    commands.run(*pip, "install", *options, "--target", "site", address)
    shutil.rmtree("copy")

    # -S: without the .pth file that leads to the checkout.
    command = [sys.executable, "-S", "site/bin/lightmeter", "train", "experiment=digits"]
    path = f"{Path('site').resolve()}:{sysconfig.get_path('purelib')}"
    output = commands.run(*command, "trainer.max_epochs=1", PYTHONPATH=path)
    assert "digit/f1" in output
    assert Path("mlflow.db").exists()
