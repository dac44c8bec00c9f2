"""How code that is not ours is called: plain functions, losses and torchmetrics objects."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lightmeter.metrics.engine.batch import ROW_KEYS, Batch
from lightmeter.metrics.engine.shapes import squeezed, trimmed
from lightmeter.metrics.engine.statistic import Statistic
from lightmeter.metrics.kernels import arrays

_LOSS = re.compile("loss|entropy|kl_div", re.IGNORECASE)
OF_CLASSES = re.compile("cross_?entropy|nll", re.IGNORECASE)
_OWN_MASK = "call it from a function of yours that has a `mask` parameter (`shift` makes one too)"


@dataclass(frozen=True)
class Parameters:
    """The parameters of a function that is called as `function(inputs, targets, **keywords)`."""

    names: tuple[str, ...]
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Parameters":
        """Read them from the function's signature."""
        if isinstance(function, torch.nn.Module):
            function = function.forward
        if inspect.isbuiltin(function):  # Most of torch's have no signature.
            return cls(("inputs", "targets"), takes_any=False)
        parameters = inspect.signature(function).parameters.values()
        variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        names = tuple(each.name for each in parameters if each.kind not in variadic)
        return cls(names, any(each.kind == each.VAR_KEYWORD for each in parameters))

    @property
    def keywords(self) -> tuple[str, ...] | None:
        """The keywords it takes; None for all of them."""
        return None if self.takes_any else self.names[2:]

    def select(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """The extras that it takes."""
        return {
            k: v
            for k, v in extras.items()
            if k in self.names[2:] or (self.takes_any and k != ROW_KEYS)
        }


@dataclass(frozen=True, eq=False)
class Foreign(Statistic):
    """Applies masks for code that has no parameter for them, and refuses weights it would lose."""

    reader: None
    subject: Any = field(repr=False)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.subject)

    @property
    def keywords(self) -> Collection[str] | None:
        return self.parameters.keywords

    @property
    def named_keywords(self) -> Collection[str]:
        return self.parameters.names[2:]

    def arguments(self, batch: Batch) -> tuple[Any, Any, dict[str, Any]]:
        """What to call the code with."""
        inputs, targets, *values = (
            arrays.as_tensor(each) if isinstance(each, Tensor) else each  # no DTensors
            for each in (batch.inputs, batch.targets, *batch.extras.values())
        )
        extras = dict(zip(batch.extras, values, strict=True))
        if "sample_weight" in extras and "sample_weight" not in self.parameters.names:
            raise ValueError(
                f"{self._name} has no `sample_weight` parameter, so the weights would have no "
                "effect. Use a built-in metric, an ElementwiseMetric, or a function that has that "
                "parameter and returns the weighted mean."
            )
        if isinstance(inputs, Tensor) and isinstance(targets, Tensor) and self.pools_cells:
            is_alike = squeezed(inputs.shape) == squeezed(targets.shape)
            inputs = inputs.reshape(targets.shape) if is_alike else inputs  # It would broadcast.
        if "mask" in extras and "mask" not in self.parameters.names:
            mask = without_ones(extras.pop("mask")).bool()
            inputs, targets = self._with_classes_last(inputs, targets, mask)
            if not (starts_with(inputs, mask) and starts_with(targets, mask)):
                raise ValueError(
                    f"A mask of shape {tuple(mask.shape)} cannot be applied for {self._name}: it "
                    f"must match the first axes of inputs and targets. Or {_OWN_MASK}."
                )
            if mask.ndim > 1 and not self.pools_cells:
                raise ValueError(
                    f"{self._name} has no `mask` parameter, and a mask of cells would flatten its "
                    f"inputs. Mask whole rows, or {_OWN_MASK}. If it treats all cells alike, "
                    "flatten the inputs, targets and mask yourself, so that each cell is a row."
                )
            inputs, targets = _kept(inputs, mask), _kept(targets, mask)
            extras = {k: _kept(v, mask) if starts_with(v, mask) else v for k, v in extras.items()}
        return inputs, targets, self.parameters.select(extras)

    def _with_classes_last(self, inputs: Any, targets: Any, mask: Tensor) -> Any:
        """torch puts the classes of a sequence or an image second, where a mask has its cells."""
        shape = tuple(getattr(inputs, "shape", ()))
        is_soft = OF_CLASSES.match(self._name) and getattr(targets, "shape", None) == shape
        is_second = len(shape) > 2 and shape[:1] + shape[2:] == mask.shape
        is_second = is_second and self.pools_cells and (is_soft or targets.shape == mask.shape)
        if (is_second or (is_soft and mask.shape == shape)) and starts_with(inputs, mask):
            raise ValueError(
                f"A mask of shape {tuple(mask.shape)} may cover the classes of scores of shape "
                f"{shape}, so it cannot be applied for {self._name}. Flatten the scores to (cells, "
                "classes) and the mask to (cells,), or use a built-in metric and its `class_dim`."
            )
        if not is_second:
            return inputs, targets
        return inputs.movedim(1, -1), targets.movedim(1, -1) if is_soft else targets

    @cached_property
    def pools_cells(self) -> bool:
        """Whether its value is known to be the same for flattened cells: a loss of torch's own."""
        function = getattr(self.subject, "func", self.subject)
        is_by_row = self._option("reduction") == "batchmean" or "multi" in self._name.lower()
        by_column = ["pos_weight"] + ["weight"] * bool(re.match("bce|binary", self._name.lower()))
        is_by_row |= any(math.prod(getattr(self._option(w), "shape", ())) > 1 for w in by_column)
        is_torchs = getattr(function, "__module__", "").startswith(("torch.nn", "torch._C._nn"))
        return is_torchs and not is_by_row and _LOSS.search(self._name) is not None

    def _option(self, name: str) -> Any:
        """An attribute of a loss, or a keyword of a `functools.partial`."""
        return (getattr(self.subject, "keywords", None) or {}).get(
            name, getattr(self.subject, name, None)
        )

    @property
    def _name(self) -> str:
        function = getattr(self.subject, "func", self.subject)
        return str(getattr(function, "__qualname__", type(function).__name__))


def without_ones(value: Any) -> Tensor:
    """A tensor without its trailing axes of 1."""
    tensor = arrays.as_tensor(value)
    return tensor.reshape(trimmed(tensor.shape))


def starts_with(value: Any, mask: Tensor) -> bool:
    """Whether its first axes are the mask's."""
    if isinstance(value, list | tuple):  # of texts, or of a detector's images
        return mask.shape == (len(value),)
    return isinstance(value, Tensor) and value.shape[: mask.ndim] == mask.shape


def _kept(value: Any, mask: Tensor) -> Any:
    return value[mask] if isinstance(value, Tensor) else [*compress(value, mask.tolist())]
