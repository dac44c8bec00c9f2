"""Paths to what a submodule returned."""

import copy
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config

from lightmeter import naming
from lightmeter.callbacks.monitor.paths import NotFound, Path, follow

_CALL = r"@(-?\d+)"
_COPIED_BYTES = 1 << 20  # A larger output is not copied, but watched for changes.


class SubmodulePath(Path):
    """A path from `module`, and the forward hook that it needs. `@0` chooses the first call.

    The hook is on the submodule only during a step, so it is in no copy, export or saved model.
    """

    def __init__(self, path: str) -> None:
        calls = re.findall(_CALL, path)
        super().__init__(re.sub(_CALL, "", path, count=1))
        self._given, self._call = path, int(calls[0]) if calls else None
        self._depth = len(Path(re.split(_CALL, path)[0]).keys)  # that the submodule is at, at most
        self.is_listening = True
        # For each call that may be the chosen one, its output, and marks of the large tensors in it
        self._returned: list[tuple[Any, list[tuple[Tensor, Any]]] | None] = []
        self._has_changed: Any = False  # on the device, until it is checked

    def attach(self, module: nn.Module) -> None:
        """Find the deepest submodule on the path."""
        self._name, self._rest = "module", list(self.keys)
        for key in (key.strip("[]") for key in self.keys[: self._depth]):
            if not isinstance(child := _child(module, key), nn.Module):
                break
            module, self._name, self._rest = child, f"{self._name}.{key}", self._rest[1:]
        self._module, handle = module, module.register_forward_hook(self)
        self._id = handle.id
        handle.remove()
        # Otherwise, what is compiled between steps would be used within them, without the hook.
        self._skipped_guards = config.skip_nnmodule_hook_guards
        config.skip_nnmodule_hook_guards = False

    def detach(self) -> None:
        """Let go of the model."""
        self._returned, self._has_changed = [], False
        if vars(self).pop("_module", None) is not None and self._skipped_guards:
            config.skip_nnmodule_hook_guards = True

    def start(self) -> None:
        """Listen during a step. The hook keeps its id, or compiled code would be compiled anew."""
        self._returned, self.is_listening = [], True
        self._module._forward_hooks[self._id] = self

    def stop(self) -> None:
        """The step is over."""
        self._module._forward_hooks.pop(self._id, None)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self.is_listening or module is not self._module:  # a copy from within the step
            return
        returned, call = self._returned, self._call or 0
        if 0 <= call != len(returned):
            returned.append(None)
            return
        marks: list[tuple[Tensor, Any]] = []
        try:
            value = _kept(follow(output, self._rest, self._name + "'s output"), marks)
        except NotFound as error:
            value = error
        returned.append((value, marks))
        if len(returned) > -call > 0:
            returned[call - 1] = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "SubmodulePath":
        is_hooked = "_module" in vars(self) and self._id in self._module._forward_hooks
        return self if is_hooked else SubmodulePath(self._given)

    def read(self, outputs: Any, batch: Any, module: nn.Module) -> Any:
        """The value in this step."""
        count, call = len(self._returned), self._call
        is_there = count == 1 if call is None else -count <= call < count
        value, marks = (is_there and self._returned[call or 0]) or (None, [])
        if is_there and not isinstance(value, NotFound):
            for tensor, mark in marks:
                self._has_changed = self._has_changed | _differs(tensor, mark)
            if self._has_changed is True:
                self.check()
            return value
        cause = value if is_there else f"{self._name} ran {count} times in the step."
        hint = "" if count else _UNSEEN
        if count > 1 and not is_there:
            hint = f" Choose a call, from {self._name}@0 to {self._name}@-1, which is the last."
        children = [name for name, _ in self._module.named_children()]
        if children and self._rest and self._rest[0][0] != "[":
            near = naming.suggestion(self._rest[0], children)
            cause = f"{self._name} has no submodule {self._rest[0]!r}. {near} Also, {cause}"
        raise NotFound(f"{cause}{hint}")

    def check(self) -> None:
        """Raise if an output was changed before it was read. This waits for the device."""
        if self._has_changed:
            raise ValueError(
                f"The step changed {self.text} in place after it was returned, and it is too large "
                "to copy. Make that operation out of place, or have the step return what to score."
            )


_UNSEEN = (
    " Calling `.forward` directly does not count. Nor does code that was compiled before the "
    "monitor was set up: call torch.compiler.reset() first."
)


def _kept(value: Any, marks: list[tuple[Tensor, Any]]) -> Any:
    if isinstance(value, Tensor):
        return _kept_tensor(value, marks)
    if isinstance(value, Mapping):  # by head
        return {key: _kept(part, marks) for key, part in value.items()}
    if isinstance(value, (list, tuple)):  # torch 2.6 cannot compile `list | tuple`.
        parts = [_kept(part, marks) for part in value]
        return getattr(value, "_make", type(value))(parts)
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _kept(getattr(value, field.name), marks))
    return value


def _kept_tensor(value: Tensor, marks: list[tuple[Tensor, Any]]) -> Tensor:
    if value.numel() * value.element_size() <= _COPIED_BYTES:
        return value.clone()
    has_version = not (torch.compiler.is_compiling() or value.is_inference())
    marks.append((value, value._version if has_version else _extremes(value)))
    return value


def _extremes(value: Tensor) -> Tensor:
    """What stands in for a version, in inference mode and compiled code. It copies nothing."""
    value = value.detach()
    marks = [value.amin(-1), value.amax(-1), value[..., value.shape[-1] // 2]]
    # A compiled sum would round differently from the one that it is compared with.
    return torch.stack(marks if torch.compiler.is_compiling() else [*marks, value.sum(-1)])


def _differs(value: Tensor, mark: Any) -> Any:
    if isinstance(mark, int):
        return value._version != mark
    return ((_extremes(value)[: len(mark)] != mark) & (mark == mark)).any()


def _child(module: nn.Module, key: str) -> Any:
    if isinstance(module, nn.Sequential | nn.ModuleList) and key.startswith("-"):
        return module[int(key)]
    return getattr(module, key, None)


def listening(paths: Sequence[SubmodulePath], step: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a step with the paths' hooks on their submodules."""
    for path in paths:
        path.start()
    try:
        return step(*args, **kwargs)
    finally:
        for path in paths:
            path.stop()
