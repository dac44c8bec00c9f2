"""A module in MLflow's PyTorch format, without its secrets, and loadable without lightmeter."""

import inspect
import platform
import sys
import types
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import yaml

from lightmeter.loggers.mlflow.checkpoint_secrets import copy_model_without_secrets

_EXAMPLES = "lightmeter.examples"  # Their classes are the user's here, and go into the file.


def save_module(module: torch.nn.Module, folder: Path) -> None:
    """Write the model's folder. MLflow's own function would import MLflow into the trainer."""
    (data := folder / "data").mkdir(parents=True)
    seen = _pickle(module, draft := data / "draft.pth")
    copy_model_without_secrets(draft, data / "model.pth", module, seen.named)
    draft.unlink()
    (data / "pickle_module_info.txt").write_text("pickle")
    python, packages = platform.python_version(), _requirements(seen.modules)
    flavors = {
        "pytorch": {"model_data": "data", "pytorch_version": str(torch.__version__), "code": None},
        "python_function": {
            "loader_module": "mlflow.pytorch",
            "data": "data",
            "env": {"virtualenv": "python_env.yaml"},
            "python_version": python,
            "config": {"device": None},
        },
    }
    environment = {
        "python": python,
        "build_dependencies": [],
        "dependencies": ["-r requirements.txt"],
    }
    (folder / "MLmodel").write_text(yaml.safe_dump({"flavors": flavors}))
    (folder / "python_env.yaml").write_text(yaml.safe_dump(environment))
    (folder / "requirements.txt").write_text("".join(f"{each}\n" for each in packages))


class _Seen:
    """What the pickle refers to, and the text in the code that it holds."""

    def __init__(self) -> None:
        self.modules: set[str] = {"mlflow", "torch", "cloudpickle"}
        self.named: list[Any] = []

    def note(self, value: Any, home: str) -> None:
        self.modules.add(home.partition(".")[0])
        if home != "__main__":
            return
        if inspect.isclass(value):
            self.named.append({k: v for k, v in vars(value).items() if isinstance(v, str | dict)})
        elif inspect.isfunction(value):
            used = inspect.getclosurevars(value)
            parameters = inspect.signature(value).parameters.items()
            named = {**used.globals, **used.nonlocals, **{k: p.default for k, p in parameters}}
            plain = {k: v for k, v in named.items() if not (callable(v) or inspect.ismodule(v))}
            self.named += [plain, [c for c in value.__code__.co_consts if isinstance(c, str)]]


def _pickle(module: torch.nn.Module, path: Path) -> _Seen:
    seen = _Seen()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            """Metrics, callbacks, loggers and trainers serve only training, and become None."""
            is_code = inspect.isclass(value) or inspect.isfunction(value)
            home = getattr(value if is_code else type(value), "__module__", None) or ""
            home = value.__name__ if inspect.ismodule(value) else home
            lineage = {kind.__module__ for kind in type(value).__mro__} | {home}
            if any(map(_serves_training, lineage)):
                return type(None), ()
            seen.note(value, home)
            return super().reducer_override(value)

    pickler = types.ModuleType("pickle")
    vars(pickler).update(Pickler=Pickler)
    examples = [each for name, each in sys.modules.items() if name == _EXAMPLES]
    for each in examples:
        cloudpickle.register_pickle_by_value(each)
    try:
        torch.save(module, path, pickle_module=pickler)
    finally:
        for each in examples:
            cloudpickle.unregister_pickle_by_value(each)
    return seen


def _serves_training(home: str) -> bool:
    is_ours = home.partition(".")[0] == "lightmeter" and not home.startswith(_EXAMPLES)
    return is_ours or home.endswith(
        ("lightning.pytorch.trainer.trainer", "_lightning.trainer.trainer")
    )


def _requirements(modules: set[str]) -> list[str]:
    """The installed packages that have these modules."""
    packages = metadata.packages_distributions()
    names = {packages[each][0] for each in modules - {"lightmeter"} if each in packages}
    return sorted(f"{name}=={metadata.version(name).partition('+')[0]}" for name in names)
