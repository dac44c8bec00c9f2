"""Rules of the whole tree."""

import ast
import importlib
import inspect
import sys

import pytest

from tests import commands
from tests.commands import ROOT


def imported_by(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("metrics", {"metrics"}),
        ("loggers", {"loggers"}),
        ("callbacks", {"callbacks", "metrics", "loggers"}),
    ],
)
def test_imports_run_one_way(folder, allowed):
    ours = {name.split(".")[1] for name in imported_by(folder) if name.startswith("lightmeter.")}
    assert ours == allowed | {"naming"}


@pytest.mark.parametrize(
    "package", ["metrics", "metrics.cost", "metrics.statistics", "callbacks", "loggers"]
)
def test_every_public_name_has_a_docstring(package):
    module, bare = importlib.import_module(f"lightmeter.{package}"), []
    for name in module.__all__:
        public = getattr(module, name)
        members = vars(public).items() if inspect.isclass(public) else ()
        bare += [name] * (not public.__doc__)
        bare += [
            f"{name}.{member}"
            for member, value in members
            if not member.startswith("_")
            and (inspect.isfunction(value) or isinstance(value, property))
            and not inspect.getdoc(getattr(public, member))
        ]
    assert bare == []


def test_the_monitor_needs_only_torch_and_lightning():
    code = """
import sys
absent = ["mlflow", "hydra", "omegaconf", "tensorboard", "jinja2", "google_crc32c"]
sys.modules.update(dict.fromkeys(absent))
from lightmeter.callbacks import MetricMonitor
print(MetricMonitor(kind="binary").spec.names)
"""
    assert "auroc" in commands.run(sys.executable, "-c", code)
