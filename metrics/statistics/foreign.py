"""Statistics of code that is not ours: plain functions and losses."""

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

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Shape, trimmed
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import count_rows

_LOSS = re.compile("loss|entropy|kl_div", re.IGNORECASE)
_TARGETS = re.compile("(y|labels)_true|targets?")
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
            mask = _trimmed(extras.pop("mask")).bool()
            inputs = self._with_classes_last(inputs, targets, mask)
            if not (_starts_with(inputs, mask) and _starts_with(targets, mask)):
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
            extras = {k: _kept(v, mask) if _starts_with(v, mask) else v for k, v in extras.items()}
        return inputs, targets, self.parameters.select(extras)

    def _with_classes_last(self, inputs: Any, targets: Any, mask: Tensor) -> Any:
        """torch puts the classes of a sequence or an image second, where a mask has its cells."""
        shape = tuple(getattr(inputs, "shape", ()))
        is_second = len(shape) > 2 and shape[:1] + shape[2:] == mask.shape and self.pools_cells
        if not is_second or targets.shape != mask.shape:
            return inputs
        if _starts_with(inputs, mask):
            raise ValueError(
                f"Scores of shape {shape} may have their classes second or last, so a mask cannot "
                f"be applied for {self._name}. Flatten them to (cells, classes), with the targets "
                "and the mask, or use a built-in metric and its `class_dim`."
            )
        return inputs.movedim(1, -1)

    @property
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
        return getattr(self.subject, "keywords", {}).get(name, getattr(self.subject, name, None))

    @property
    def _name(self) -> str:
        function = getattr(self.subject, "func", self.subject)
        return str(getattr(function, "__qualname__", type(function).__name__))


class BatchMean(Foreign):
    """The mean of a function's batch values, weighted by the rows that count.

    Its result is left in the memo.
    """

    def stored_key(self) -> Key:
        return Key("batch_mean", is_custom=True)

    def from_batch(self, batch: Batch) -> State:
        inputs, targets, keywords = self.arguments(batch)
        is_reversed = _TARGETS.fullmatch(next(iter(self.parameters.names), ""))  # scikit-learn's
        pair = (targets, inputs) if is_reversed else (inputs, targets)
        result = batch.memo[self] = self.subject(*pair, **keywords)
        if not (rows := count_rows(targets)):
            return {"rows": 0}
        parts = result if isinstance(result, Mapping) else {"": result}
        values = {k: arrays.real(arrays.as_array(arrays.as_tensor(v))) for k, v in parts.items()}
        for value in values.values() if batch.is_kept else ():
            if not _is_averaged(value.shape, inputs, targets):
                raise ValueError(
                    f"{self._name} gave values of shape {tuple(value.shape)}, which are not one "
                    "per row or per cell, and so have no mean. Return one number, or a dict with "
                    "one under each name."
                )
        is_summed = self._option("reduction") == "sum"
        if is_summed:  # The rows as they were, before a mask flattened them.
            rows, keywords = count_rows(batch.targets), batch.extras
        is_weighted = all(math.prod(value.shape) == 1 for value in values.values())
        mask = keywords.get("mask")
        count = _counted(rows, mask, keywords.get("sample_weight") if is_weighted else None)
        state: State = {"rows": count}
        for name, value in values.items():
            total = _mean(value, mask) * (1 if is_summed else count)
            state[f"total:{name}"] = total if count is rows else _or_zero(total, count)
        return state

    def finish(self, state: State) -> Any:
        means = {
            name.removeprefix("total:"): total / state["rows"]
            for name, total in state.items()
            if name != "rows"
        }
        return means.get("", means or float("nan"))


def _counted(rows: int, mask: Any, weight: Any) -> Any:
    """The weight of the rows that the mask leaves a cell of."""
    weights = None
    if weight is not None and len(weight := _trimmed(weight)) == rows:
        weights = arrays.as_tensor(arrays.real(weight)).reshape(rows, -1).mean(1)
    if mask is not None and len(mask := _trimmed(mask)) == rows:
        kept = mask.bool().reshape(rows, -1).any(1)
        weights = kept if weights is None else weights.where(kept.to(weights.device), 0)
    return rows if weights is None else arrays.real(arrays.as_array(weights.sum()))


def _mean(value: Any, mask: Any) -> Any:
    """Of a value for each row or cell, the mean over those that the mask keeps."""
    if mask is None or math.prod(value.shape) == 1:
        return value.mean()
    cells = _trimmed(value)
    kept = _trimmed(mask).bool().to(cells.device)
    if cells.shape == kept.shape[:1]:
        kept = kept.reshape(len(kept), -1).any(1)
    if not _starts_with(cells, kept):
        return value.mean()
    kept = kept.reshape(kept.shape + (1,) * (cells.ndim - kept.ndim)).expand_as(cells)
    return arrays.as_array(cells.where(kept, 0).sum() / kept.sum())


def _or_zero(total: Any, count: Any) -> Any:
    """A mean over no rows is NaN, and adds nothing."""
    return arrays.as_array(arrays.as_tensor(total).where(arrays.as_tensor(count) != 0, 0))


def _is_averaged(shape: Shape, inputs: Any, targets: Any) -> bool:
    """Whether a result is one number, or has one for each row or cell."""
    if trimmed(shape) in ((1,), (count_rows(targets),)):
        return True
    given = [tuple(getattr(each, "shape", ())) for each in (inputs, targets)]
    cells = {trimmed(own[:axes]) for own in given for axes in range(1, len(own) + 1)}
    return trimmed(shape) in cells | {(math.prod(own),) for own in cells}


def _trimmed(value: Any) -> Tensor:
    tensor = arrays.as_tensor(value)
    return tensor.reshape(trimmed(tensor.shape))


def _starts_with(value: Any, mask: Tensor) -> bool:
    if isinstance(value, list | tuple):  # of texts, or of a detector's images
        return mask.shape == (len(value),)
    return isinstance(value, Tensor) and value.shape[: mask.ndim] == mask.shape


def _kept(value: Any, mask: Tensor) -> Any:
    return value[mask] if isinstance(value, Tensor) else [*compress(value, mask.tolist())]
