"""Statistics of code that is not ours: plain functions, losses and torchmetrics objects."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.reading.batch import Batch
from lightmeter.metrics.reading.shapes import trimmed
from lightmeter.metrics.statistics.base import State, Statistic
from lightmeter.metrics.storage.keys import Key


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

    def arguments(self, batch: Batch) -> tuple[Any, Any, dict[str, Any]]:
        """What to call the code with."""
        inputs, targets, extras = batch.inputs, batch.targets, dict(batch.extras)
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
            inputs, targets = inputs[mask], targets[mask]
            extras = {k: v[mask] if _starts_with(v, mask) else v for k, v in extras.items()}
        return inputs, targets, self.parameters.select(extras)

    @property
    def _name(self) -> str:
        return str(getattr(self.subject, "__qualname__", type(self.subject).__name__))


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
                state[f"total:{name}"] = array.mean() * (1 if summed else rows)
        return state

    def finish(self, state: State) -> Any:
        means = {
            name.removeprefix("total:"): total / state["rows"]
            for name, total in state.items()
            if name != "rows"
        }
        return means.get("", means or float("nan"))


class TorchMetricState(Foreign):
    """The state of a torchmetrics object, whose own copy here is only a place to compute.

    Each batch is treated as torchmetrics treats a rank: it starts from the defaults, and states
    are combined by their declared reductions. So the object never starts a collective itself.
    Where a state has none, or is a mean, the batches are kept and replayed instead.
    """

    def stored_key(self) -> Key:
        return Key("torchmetrics", is_custom=True)

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters.of(self.subject.update)

    @cached_property
    def _metric(self) -> Any:
        metric = copy.deepcopy(self.subject)
        for part in metric.modules():
            if hasattr(part, "_reductions"):
                part.sync_on_compute = part._to_sync = part.compute_with_cache = False
                part._update_count = 1  # It warns when computed before an update of its own.
        return metric

    @cached_property
    def _slots(self) -> dict[str, tuple[Any, str]]:
        return {
            f"{path}.{name}": (part, name)
            for path, part in self._metric.named_modules()
            for name in getattr(part, "_reductions", ())
        }

    def _reduction(self, key: str) -> str | None:
        part, name = self._slots[key]
        if isinstance(part._defaults[name], list):
            return "list"
        return getattr(part._reductions[name], "__name__", None)

    def from_batch(self, batch: Batch) -> State:
        arguments = self.arguments(batch)
        if not count_rows(arguments[1]):
            return {}
        if {None, "dim_zero_mean"} & set(map(self._reduction, self._slots)):
            shares: State = {"batches": [list(arguments)]}
        else:
            self._feed([arguments])
            values = {key: getattr(part, name) for key, (part, name) in self._slots.items()}
            shares = {k: v if isinstance(v, list) else [v] for k, v in values.items()}
        return dict(
            arrays.map_arrays(lambda a: arrays.as_array(arrays.as_tensor(a).clone()), shares)
        )

    @torch.no_grad()
    def _feed(self, batches: Sequence[Sequence[Any]]) -> None:
        """Update the metric from its defaults."""
        metric, names, first = self._metric, self.parameters.names, batches[0][0]
        if isinstance(first, Tensor) and first.device != metric.device:
            metric.to(first.device)
        for part, name in self._slots.values():
            setattr(part, name, copy.deepcopy(part._defaults[name]))
        for inputs, targets, keywords in batches:
            if "real" in names:  # FID and its kin compare generated images with real ones.
                metric.update(inputs, real=False)
                metric.update(targets, real=True)
            elif len(names) == 1 or names[1:] == ("weight",):
                metric.update(inputs)
            else:
                metric.update(inputs, targets, **keywords)

    def merge(self, first: State, second: State) -> State:
        merged = super().merge(first, second)
        for key in merged.keys() & self._slots.keys():
            if self._reduction(key) in ("dim_zero_sum", "dim_zero_max", "dim_zero_min"):
                merged[key] = [arrays.as_array(self._reduced(key, merged[key]))]
        return merged

    def _reduced(self, key: str, shares: list[Any]) -> Any:
        part, name = self._slots[key]
        return part._reductions[name](torch.stack([arrays.as_tensor(each) for each in shares]))

    def finish(self, state: State) -> Any:
        if not state:
            return float("nan")
        state = arrays.map_arrays(lambda a: arrays.as_tensor(a, self._metric.device), state)
        if "batches" in state:
            self._feed(state["batches"])
        for key in state.keys() & self._slots.keys():
            value = state[key]
            if self._reduction(key) != "list":
                value = value[0] if len(value) == 1 else self._reduced(key, value)
            setattr(*self._slots[key], value)
        return arrays.map_arrays(arrays.as_array, self._metric.compute())


def count_rows(targets: Any) -> int:
    """The length of the first axis; of the first entry for a mapping."""
    if (shape := getattr(targets, "shape", None)) is not None:
        return int(shape[0]) if shape else 1
    return (
        count_rows(next(iter(targets.values()))) if isinstance(targets, Mapping) else len(targets)
    )


def _starts_with(value: Any, mask: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[: mask.ndim] == mask.shape
