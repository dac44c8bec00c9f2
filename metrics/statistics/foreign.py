"""Statistics of code that is not ours: plain functions and losses."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Shape, trimmed
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import count_rows

_LOSS = re.compile("loss|entropy|kl_div", re.IGNORECASE)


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
        return {k: v for k, v in extras.items() if self.takes_any or k in self.names[2:]}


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
                "effect. Add that parameter, or use a built-in metric or an ElementwiseMetric."
            )
        if "mask" in extras and "mask" not in self.parameters.names:
            mask = arrays.as_tensor(extras.pop("mask")).bool()
            mask = mask.reshape(trimmed(mask.shape))
            if not (_starts_with(inputs, mask) and _starts_with(targets, mask)):
                raise ValueError(
                    f"A mask of shape {tuple(mask.shape)} cannot be applied for {self._name}: it "
                    "must match the first axes of inputs and targets. Or add a `mask` parameter."
                )
            if mask.ndim > 1 and not self.pools_cells:
                raise ValueError(
                    f"{self._name} has no `mask` parameter, and a mask of cells would flatten its "
                    "inputs. Add that parameter, or mask whole rows. If it treats all cells alike, "
                    "flatten the inputs, targets and mask yourself, so that each cell is a row."
                )
            inputs, targets = inputs[mask], targets[mask]
            extras = {k: v[mask] if _starts_with(v, mask) else v for k, v in extras.items()}
        return inputs, targets, self.parameters.select(extras)

    @property
    def pools_cells(self) -> bool:
        """Whether its value is known to be the same for flattened cells: a loss of torch's own."""
        function = getattr(self.subject, "func", self.subject)  # through functools.partial
        options = getattr(self.subject, "keywords", None) or getattr(self.subject, "__dict__", {})
        is_by_row = options.get("reduction") == "batchmean" or "multi" in self._name.lower()
        is_torchs = getattr(function, "__module__", "").startswith(("torch.nn", "torch._C._nn"))
        return is_torchs and not is_by_row and _LOSS.search(self._name) is not None

    @property
    def _name(self) -> str:
        function = getattr(self.subject, "func", self.subject)
        return str(getattr(function, "__qualname__", type(function).__name__))


class BatchMean(Foreign):
    """The mean of a function's batch values, weighted by rows. Its result is left in the memo."""

    def stored_key(self) -> Key:
        return Key("batch_mean", is_custom=True)

    def from_batch(self, batch: Batch) -> State:
        inputs, targets, keywords = self.arguments(batch)
        result = batch.memo[self] = self.subject(inputs, targets, **keywords)
        rows = count_rows(targets)
        state: State = {"rows": rows}
        summed = getattr(self.subject, "reduction", None) == "sum"
        for name, value in (result if isinstance(result, Mapping) else {"": result}).items():
            if rows:
                array = arrays.real(arrays.as_array(arrays.as_tensor(value)))
                if batch.is_kept and not _is_averaged(array.shape, inputs, targets):
                    raise ValueError(
                        f"{self._name} gave values of shape {tuple(array.shape)}, which are not "
                        "one per row or per cell, and so have no mean. Return one number, or a "
                        "dict with one under each name."
                    )
                state[f"total:{name}"] = array.mean() * (1 if summed else rows)
        return state

    def finish(self, state: State) -> Any:
        means = {
            name.removeprefix("total:"): total / state["rows"]
            for name, total in state.items()
            if name != "rows"
        }
        return means.get("", means or float("nan"))


def _is_averaged(shape: Shape, inputs: Any, targets: Any) -> bool:
    """Whether a result is one number, or has one for each row or cell."""
    if trimmed(shape) in ((1,), (count_rows(targets),)):
        return True
    given = [tuple(getattr(each, "shape", ())) for each in (inputs, targets)]
    cells = {trimmed(own[:axes]) for own in given for axes in range(1, len(own) + 1)}
    return trimmed(shape) in cells | {(math.prod(own),) for own in cells}


def _starts_with(value: Any, mask: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[: mask.ndim] == mask.shape
