"""Paths to values: in a step's output, in its batch, or returned by a submodule."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightmeter import naming

ROOTS = ("outputs", "batch", "module")


class NotFound(LookupError):
    """A path that leads nowhere. The message says what was found on the way."""


class Source:
    """A dotted path from `outputs`, `batch` or `module`. A bare name is a key of the outputs."""

    def __init__(self, path: str) -> None:
        keys = str(path).strip().replace("[", ".").replace("]", "").split(".")
        self.root = keys.pop(0).lower() if keys[0].lower() in ROOTS else "outputs"
        self.keys = keys
        self.text = ".".join([self.root, *keys])
        self.tap: Tap | None = None

    def attach(self, module: nn.Module) -> None:
        """Start listening, if the path is to a submodule."""
        if self.root == "module" and self.tap is None:
            self.tap = Tap(module, self.keys)

    def detach(self) -> None:
        """Stop listening."""
        if self.tap is not None:
            self.tap.handle.remove()
            self.tap = None

    def read(self, outputs: Any, batch: Any) -> Any:
        """The value in this step."""
        if self.tap is not None:
            return self.tap.read()
        return follow(outputs if self.root == "outputs" else batch, self.keys, self.root)


class Tap:
    """Keeps what the deepest submodule on a path returns."""

    def __init__(self, module: nn.Module, keys: Sequence[str]) -> None:
        self.name, self.keys = "module", list(keys)
        while self.keys and isinstance(child := _child(module, self.keys[0]), nn.Module):
            module, self.name = child, f"{self.name}.{self.keys.pop(0)}"
        self.children = [name for name, _ in module.named_children()]
        self.listening = True
        self.returned: list[Any] = []
        self.handle = module.register_forward_hook(self._keep)

    def _keep(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.listening:
            self.returned.append(output)

    def read(self) -> Any:
        """The rest of the path, within the step's one output."""
        hint = ""
        if self.keys and self.children:
            near = naming.suggestion(self.keys[0], self.children)
            hint = f" It has no submodule {self.keys[0]!r}. {near}"
        if len(self.returned) != 1:
            raise NotFound(
                f"{self.name} ran {len(self.returned)} times in the step, not once. (Calling "
                f"`.forward` directly does not count.){hint}"
            )
        try:
            return follow(self.returned[0], self.keys, f"the output of {self.name}")
        except NotFound as error:
            raise NotFound(f"{error}{hint}") from None


def follow(value: Any, keys: Sequence[str], where: str) -> Any:
    """Step through mappings, sequences and attributes."""
    for key in keys:
        if isinstance(value, Mapping) and key in value:
            value = value[key]
        elif key.lstrip("-").isdigit() and not isinstance(value, Tensor):
            try:
                value = value[int(key)]
            except (LookupError, TypeError):
                raise NotFound(f"{where} is {describe(value)}, with no item {key}.") from None
        elif not isinstance(value, Tensor) and not callable(getattr(value, key, follow)):
            value = getattr(value, key)
        else:
            raise NotFound(f"{where} is {describe(value)}, with no {key!r}.")
        where = f"{where}.{key}"
    return value


def describe(value: Any) -> str:
    """What a value is, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping of {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)} items"
    public = [name for name in getattr(value, "__dict__", ()) if not name.startswith("_")]
    return "None" if value is None else f"a {type(value).__name__} of {public}"


def _child(module: nn.Module, key: str) -> Any:
    if isinstance(module, nn.Sequential | nn.ModuleList) and key.startswith("-"):
        return module[int(key)]
    return getattr(module, key, None)
