"""Paths to values: in a step's output, in its batch, or returned by a submodule."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightmeter import naming

ROOTS = ("outputs", "batch", "module")


class NotFound(LookupError):
    """A path that leads nowhere. The message says what was found on the way."""


class Path:
    """A dotted path from `outputs`, `batch` or `module`. A bare name is a key of the outputs."""

    def __init__(self, path: str) -> None:
        keys = str(path).strip().replace("[", ".").replace("]", "").split(".")
        self.root = keys.pop(0).lower() if keys[0].lower() in ROOTS else "outputs"
        self.keys = keys
        self.text = ".".join([self.root, *keys])
        self.is_listening = True
        self.returned: list[Any] = []  # by the deepest submodule on the path
        self._hook: RemovableHandle | None = None

    def attach(self, module: nn.Module) -> None:
        """Start listening to the submodule, for a path from `module`."""
        if self._hook is not None:
            return
        self._name, self._rest = "module", list(self.keys)
        while self._rest and isinstance(child := _child(module, self._rest[0]), nn.Module):
            module, self._name = child, f"{self._name}.{self._rest.pop(0)}"
        self._children = [name for name, _ in module.named_children()]
        self._hook, self.is_listening = module.register_forward_hook(self._keep), True

    def detach(self) -> None:
        """Stop listening."""
        if self._hook is not None:
            self._hook.remove()
        self._hook, self.returned = None, []

    def _keep(self, module: nn.Module, args: Any, output: Any) -> None:
        if self.is_listening:
            self.returned.append(output)

    def read(self, outputs: Any, batch: Any) -> Any:
        """The value in this step."""
        if self.root != "module":
            return follow(outputs if self.root == "outputs" else batch, self.keys, self.root)
        try:
            if len(self.returned) != 1:
                raise NotFound(
                    f"{self._name} ran {len(self.returned)} times in the step, not once. (Calling "
                    "`.forward` directly does not count.)"
                )
            return follow(self.returned[0], self._rest, f"the output of {self._name}")
        except NotFound as error:
            if not (self._rest and self._children):
                raise
            near = naming.suggestion(self._rest[0], self._children)
            raise NotFound(f"{error} It has no submodule {self._rest[0]!r}. {near}") from None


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
