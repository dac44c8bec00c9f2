"""Rules of the whole tree."""

import ast
import graphlib
import importlib
import inspect
import re
import sys

import pytest

from tests import commands
from tests.commands import ROOT


def modules_in(*folders):
    """Each module's name and syntax tree."""
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        parts = ["lightmeter", *path.relative_to(ROOT).with_suffix("").parts]
        name = ".".join(parts).replace("lightmeter.src.", "").removesuffix(".__init__")
        yield name, ast.parse(path.read_text("utf-8"))


def imports_in(tree):
    """Also those within functions, and those for types alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_by(*folders):
    return {name for _, tree in modules_in(*folders) for name in imports_in(tree)}


def test_only_metrics_imports_its_engine_and_kernels():
    sealed = (
        "lightmeter.metrics.engine",
        "lightmeter.metrics.kernels",
        "lightmeter.metrics.storage",
    )
    outside = imported_by("callbacks", "loggers", "examples", "src/lightmeter/app", "benchmarks")
    assert [name for name in outside if name.startswith(sealed)] == []


def test_kernels_and_engine_import_nothing_above_them():
    for folder, allowed in ("kernels", {"kernels"}), ("engine", {"kernels", "engine"}):
        names = imported_by(f"metrics/{folder}")
        assert {n.split(".")[2] for n in names if n.startswith("lightmeter.metrics.")} == allowed


def test_no_imports_form_a_cycle():
    trees = dict(
        modules_in(
            "metrics", "comparison", "callbacks", "loggers", "examples", "src/lightmeter/app"
        )
    )
    graph = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imports_in(tree)}
        for module, tree in trees.items()
    }
    assert "lightmeter.metrics.snapshot" in graph["lightmeter.metrics.running"]
    graphlib.TopologicalSorter(graph).prepare()


def test_only_one_module_of_the_callbacks_touches_lightnings_internals():
    of_torch = "version|forward_hooks|foreach_norm|values$|indices$"
    touching = {
        module
        for module, tree in modules_in("callbacks")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(rf"_(?!replace|asdict|{of_torch})[a-z].*|fit_loop|callbacks", node.attr)
        and ast.unparse(node.value) != "self"
    }
    assert touching == {"lightmeter.callbacks.lightning"}


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("metrics", {"metrics"}),
        ("loggers", {"loggers"}),
        ("comparison", {"comparison", "loggers"}),
        ("callbacks", {"callbacks", "metrics", "loggers"}),
    ],
)
def test_imports_run_one_way(folder, allowed):
    ours = {name.split(".")[1] for name in imported_by(folder) if name.startswith("lightmeter.")}
    assert ours == allowed | {"naming"}


@pytest.mark.parametrize(
    "package",
    ["metrics", "metrics.cost", "metrics.statistics", "callbacks", "loggers", "comparison"],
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
print(MetricMonitor(kind="binary").known.names)
"""
    assert "auroc" in commands.run(sys.executable, "-c", code)
