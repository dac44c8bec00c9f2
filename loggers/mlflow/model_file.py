"""A module in MLflow's PyTorch format, without its secrets, and loadable without lightmeter."""

import copy
import functools
import hashlib
import inspect
import io
import platform
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import yaml

from lightmeter.loggers.mlflow.checkpoint_secrets import remove_model_secrets

_EXAMPLES = "lightmeter.examples"  # Their classes are the user's here, and go into the file.
_SCRIPTS = ("__main__", "__mp_main__")  # The second is a script's name in a spawned rank.
_SAMPLED = 64  # numbers of each tensor


def key_of(module: torch.nn.Module, weights: Mapping[str, Any]) -> str:
    """What tells a module's weights from others, on any device. `weights` stand in for its own."""
    digest = hashlib.sha256()
    for name, own in sorted(module.state_dict().items()):
        if type(value := weights.get(name, own)) is torch.Tensor and value.layout is torch.strided:
            sample = value.flatten()[:: value.numel() // _SAMPLED + 1].cpu()
            digest.update(str(sample.tolist()).encode())
    return digest.hexdigest()[:16]


def rehearse(module: torch.nn.Module) -> None:
    """Raise whatever saving the module would, without writing its weights."""
    _pickle(module, lambda tensor: (type(None), ()), io.BytesIO())


def save_module(module: torch.nn.Module, weights: Mapping[str, Any], folder: Path) -> None:
    """Write the model's folder. MLflow's own function would import MLflow into the trainer."""
    own = module.state_dict(keep_vars=True)
    chosen = {id(tensor): weights[name] for name, tensor in own.items() if name in weights}

    def on_the_cpu(tensor: torch.Tensor) -> Any:
        twin: Any = copy.copy(tensor)
        twin.data = chosen.get(id(tensor), tensor).detach().cpu()
        return twin.__reduce_ex__(2)

    (data := folder / "data").mkdir(parents=True)
    seen = _pickle(module, on_the_cpu, data / "model.pth")
    remove_model_secrets(data / "model.pth", module, seen.named)
    (data / "pickle_module_info.txt").write_text("pickle")
    python, packages = platform.python_version(), _requirements(frozenset(seen.modules))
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
        is_code = inspect.isclass(value) or inspect.isfunction(value)
        if not (is_code and (home in _SCRIPTS or "<" in value.__qualname__)):
            return  # Code that can be imported is pickled by its name alone.
        if inspect.isclass(value):
            self.named.append(_data(vars(value)))
        else:
            used, parameters = inspect.getclosurevars(value), inspect.signature(value).parameters
            named = {
                **used.globals,
                **used.nonlocals,
                **{k: p.default for k, p in parameters.items()},
            }
            self.named += [
                _data(named),
                [c for c in value.__code__.co_consts if isinstance(c, str)],
            ]
            with suppress(OSError):  # Only the source says what a literal is called.
                self.named.append(inspect.getsource(value))


def _data(named: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in named.items() if not (callable(v) or inspect.ismodule(v) or k[:2] == "__")
    }


def _pickle(module: torch.nn.Module, of_tensor: Callable[[Any], Any], file: Any) -> _Seen:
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
            if value is module:
                return _uncompiled(*value.__reduce_ex__(2))
            if isinstance(value, torch.device):
                return torch.device, ("cpu",)
            if torch.is_tensor(value):
                return of_tensor(value)
            return _untracked(super().reducer_override(value))

    pickler = types.ModuleType("pickle")
    vars(pickler).update(Pickler=Pickler)
    by_value = {sys.modules[name] for name in (_EXAMPLES, *_SCRIPTS) if name in sys.modules}
    for each in by_value:
        cloudpickle.register_pickle_by_value(each)
    try:
        torch.save(module, file, pickle_module=pickler)
    finally:
        for each in by_value:
            cloudpickle.unregister_pickle_by_value(each)
    return seen


def _uncompiled(build: Any, arguments: Any, state: Any = None, *rest: Any) -> Any:
    """For a compiled module, Lightning has put compiled functions in the place of its methods."""
    if isinstance(state, dict) and state.get("_compiler_ctx"):
        state = {k: v for k, v in state.items() if k != "forward" and not k.endswith("_step")}
        state["_compiler_ctx"] = None
    return build, arguments, state, *rest


def _untracked(recipe: Any) -> Any:
    """Given a class's id, a load in this process would overwrite that class with our copy."""
    if recipe is NotImplemented or not recipe[0].__name__.startswith("_make_skeleton_"):
        return recipe
    build, (*arguments, _, extra), *rest = recipe
    return build, (*arguments, None, extra), *rest


def _serves_training(home: str) -> bool:
    is_ours = home.partition(".")[0] == "lightmeter" and not home.startswith(_EXAMPLES)
    return is_ours or home.endswith(
        ("lightning.pytorch.trainer.trainer", "_lightning.trainer.trainer")
    )


@functools.cache
def _requirements(modules: frozenset[str]) -> list[str]:
    """The installed packages that have these modules."""
    packages = metadata.packages_distributions()
    names = {packages[each][0] for each in modules - {"lightmeter"} if each in packages}
    return sorted(f"{name}=={metadata.version(name).partition('+')[0]}" for name in names)
