"""Every example in the manual runs, and its tables match the code."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

from lightmeter.metrics import MetricRegistry
from lightmeter.metrics.kinds import KINDS
from tests import commands
from tests.app.test_adoption import WithData
from tests.commands import ROOT
from tests.metrics.oracles import BUILT_IN

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_yaml(text):
    content = yaml.safe_load(text)
    Path("example.yaml").write_text(text)
    if "trainer" in content:
        cli = LightningCLI(WithData, args=["fit", "-c", "example.yaml", "--trainer.max_epochs=1"])
        assert "val/f1" in cli.trainer.callback_metrics
    elif "defaults" in content:
        with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
            assert instantiate(compose("example").callbacks).metrics.known.names
    else:
        assert callable(instantiate(OmegaConf.create(text)))


def run_shell(text):
    for words in filter(None, (shlex.split(line, comments=True) for line in text.splitlines())):
        if words[0] == "make":  # CI is `make test`, and `make demo` is in test_command.py.
            commands.run("make", "-C", ROOT, "--dry-run", words[1])
        else:
            assert words[0] == "lightmeter"
            run = commands.run_warm if words[1] == "train" else commands.run
            run(commands.LIGHTMETER, *words[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.setattr(MetricRegistry, "_entries", dict(MetricRegistry._entries))
    monkeypatch.setattr(sys, "argv", ["example"])
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    runners = {"python": lambda code: exec(code, namespace), "yaml": run_yaml, "sh": run_shell}
    for language, code in EXAMPLE.findall(text):
        if (page.name, language) != ("recipes.md", "python"):  # test_recipes.py runs those.
            runners[language](code)
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", EXAMPLE.sub("", text)):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("cls", BUILT_IN, ids=lambda cls: cls.__name__)
def test_the_metrics_table(cls):
    lines = (ROOT / "docs/metrics.md").read_text("utf-8").splitlines()
    (row,) = [line for line in lines if line.startswith(f"| `{cls.__name__}`")]
    name, aliases, _, best, _ = (cell.strip() for cell in row.strip("|").split("|"))
    assert aliases.startswith(f"`{cls.alias}`")
    assert best == (cls.direction.value if cls.direction else "")
    assert name.endswith("∂") == cls.differentiable


@pytest.mark.parametrize("kind", KINDS)
def test_the_presets_table(kind):
    lines = (ROOT / "docs/configs.md").read_text("utf-8").splitlines()
    (row,) = [line for line in lines if line.startswith(f"| `callbacks=lightmeter/{kind}`")]
    assert tuple(re.findall(r"`(\w+)`", row.split("|")[3])) == KINDS[kind][1]
