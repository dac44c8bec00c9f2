"""The project as it is installed outside the checkout. Dependencies are this environment's."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from tests import commands
from tests.commands import ROOT


def test_the_demo_runs_from_a_wheel_and_git_installs_the_same():
    tracked = subprocess.check_output(
        ["git", "-C", ROOT, "ls-files", "-coz", "--exclude-standard"], text=True
    )
    for name in filter(None, tracked.split("\0")):
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("copy", name), follow_symlinks=False)
    pip, options = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation"]
    git = ["git", "-C", "copy", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "copy"]):
        commands.run(*git, *arguments)
    commands.run(*pip, "wheel", *options, "./copy")
    commands.run(*pip, "wheel", *options, "-w", "git", f"git+{Path('copy').resolve().as_uri()}")
    (wheel,), (from_git,) = Path().glob("*.whl"), Path("git").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert names == zipfile.ZipFile(from_git).namelist()
    assert {re.split("[/-]", name)[0] for name in names} == {"lightmeter", "hydra_plugins"}
    commands.run(*pip, "install", *options, "--target", "site", wheel)
    shutil.rmtree("copy")

    # -S: without the .pth file that leads to the checkout.
    command = [sys.executable, "-S", "site/bin/lightmeter", "train", "experiment=digits"]
    path = f"{Path('site').resolve()}:{sysconfig.get_path('purelib')}"
    output = commands.run(*command, "trainer.max_epochs=1", PYTHONPATH=path)
    assert "digit/f1" in output
    assert Path("mlflow.db").exists()


def test_the_oldest_set_is_the_floor_of_every_range():
    declared = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2]
    ranges = [Requirement(text) for text in re.findall(r'"(.*)",', declared.partition("]")[0])]
    pins = dict(re.findall(r"(.*)==(.*)", (ROOT / "constraints-oldest.txt").read_text()))
    floors = {each.name: s.version for each in ranges for s in each.specifier if s.operator == ">="}
    del floors["typing-extensions"]  # MLflow's own dependencies need a later one.
    assert {name: Version(pins[name]) for name in floors} == {
        name: Version(floor) for name, floor in floors.items()
    }
    lightning = [each for each in ranges if each.name.endswith("lightning")]
    assert [list(each.specifier.filter(["2.6.1", "2.6.2", "2.6.3"])) for each in lightning] == [
        ["2.6.1"]
    ] * 2
