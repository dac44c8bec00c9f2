"""The statistic of a torchmetrics object."""

import contextlib
import copy
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.statistic import State
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import count_rows
from lightmeter.metrics.statistics.foreign import Foreign, Parameters

MAX_KEPT_BYTES = 1 << 31
_RUNNING = {"dim_zero_sum", "dim_zero_max", "dim_zero_min", "max", "min"}  # keep only their result
_BOOKKEEPING = {"_update_count", "_computed"}
_BY_CELL = re.compile(
    r"torchmetrics\.(classification\.\w+\.(Binary|Multiclass)|regression\.\w+\.Mean)"
)


class TorchMetricState(Foreign):
    """The state of a torchmetrics object, whose own copy here is only a place to compute.

    Each batch is treated as torchmetrics treats a rank: it starts from the defaults, and states
    are combined by their declared reductions. So the object never starts a collective itself.
    If a batch changes anything that cannot be combined so, batches are kept and replayed instead.
    """

    def __init__(self, reader: None, subject: Any) -> None:
        super().__init__(reader, subject)
        if any(type(part).__name__ == "MinMaxMetric" for part in subject.modules()):
            raise ValueError(
                "MinMaxMetric remembers earlier epochs, but each is measured on its own here. Pass "
                "the metric that it wraps, and use BestMetrics for its best value."
            )

    def stored_key(self) -> Key:
        return Key("torchmetrics", is_custom=True)

    @cached_property
    def parameters(self) -> Parameters:
        """Those of `update`; for a wrapper that passes all on, of the metric inside it."""
        found = [Parameters.of(part.update) for part in _parts(self.subject)]
        return next((each for each in found if each.names), found[0])

    @cached_property
    def pools_cells(self) -> bool:
        metric = self.subject
        is_by_row = getattr(metric, "multidim_average", "global") != "global"
        is_by_row |= "ExactMatch" in self._name or getattr(metric, "num_outputs", 1) != 1
        return not is_by_row and bool(_BY_CELL.match(f"{metric.__module__}.{self._name}"))

    @cached_property
    def _metric(self) -> Any:
        metric = copy.deepcopy(self.subject)
        metric.reset()
        for part in _parts(metric):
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

    @cached_property
    def _offsets(self) -> set[str]:
        """The sums that do not start at 0. Their start counts once, and not once a batch."""
        sums = [key for key in self._slots if self._reduction(key) == "dim_zero_sum"]
        return {key for key in sums if self._default(key).any()}

    def _default(self, key: str) -> Any:
        part, name = self._slots[key]
        return part._defaults[name]

    def _reduction(self, key: str) -> str | None:
        part, name = self._slots[key]
        if isinstance(self._default(key), list):
            return "list"
        return getattr(part._reductions[name], "__name__", None)

    def from_batch(self, batch: Batch) -> State:
        arguments = self.arguments(batch)
        if not count_rows(arguments[1]):
            return {}
        found = None if vars(self).get("_replays") else self._states_of(arguments)
        vars(self)["_replays"] = found is None
        found = arrays.map_arrays(
            lambda array: arrays.as_array(arrays.as_tensor(array).detach().clone()),
            {"batches": [list(arguments)]} if found is None else found,
        )
        kept = [v for k, v in found.items() if k == "batches" or self._reduction(k) not in _RUNNING]
        return {**found, "size": _bytes(kept)}

    def _states_of(self, arguments: Sequence[Any]) -> State | None:
        """None if the batch changed what cannot be combined. What it left alone is a setting."""
        found, offsets = {}, self._offsets
        with self._at_defaults(arguments[0]) as before:
            versions = {
                key: getattr(getattr(*slot), "_version", 0) for key, slot in self._slots.items()
            }
            self._feed([arguments])
            for key, (part, name) in self._slots.items():
                value = getattr(part, name)
                if self._reduction(key) not in (None, "dim_zero_mean"):
                    value = value - self._default(key) if key in offsets else value
                    found[key] = value if isinstance(value, list) else [value]
                elif value is not before[id(part)][name] or value._version != versions[key]:
                    return None
            for part in _parts(self._metric):
                for name in vars(part).keys() - part._reductions.keys() - _BOOKKEEPING:
                    if vars(part)[name] is not before[id(part)].get(name):
                        return None
        return found

    @contextlib.contextmanager
    def _at_defaults(self, inputs: Any) -> Iterator[dict[int, dict[str, Any]]]:
        """Reset the metric, and give each part's attributes by its id. They are put back after."""
        with torch.inference_mode(False):  # Only ordinary tensors count the changes to them.
            if isinstance(inputs, Tensor) and inputs.device != self._metric.device:
                self._metric.to(inputs.device)
            for key, slot in self._slots.items():
                default = self._default(key)
                setattr(*slot, default.clone() if isinstance(default, Tensor) else [])
        before = {id(part): dict(vars(part)) for part in _parts(self._metric)}
        try:
            yield before
        finally:
            for part in _parts(self._metric):
                part.__dict__ = dict(before[id(part)])

    @torch.no_grad()
    def _feed(self, batches: Sequence[Sequence[Any]]) -> None:
        metric, names = self._metric, self.parameters.names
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
            if self._reduction(key) in _RUNNING:
                merged[key] = [arrays.as_array(self._reduced(key, merged[key]))]
        return merged

    def check_size(self, state: State) -> None:
        if state["size"] > MAX_KEPT_BYTES:
            raise ValueError(
                f"{self._name} keeps data of every batch, and would keep more than "
                f"{MAX_KEPT_BYTES >> 20:,} MiB. Measure it on fewer rows, such as in "
                "stages=['val', 'test'] alone, or reset more often."
            )

    def _reduced(self, key: str, values: list[Any]) -> Any:
        (part, name), tensors = self._slots[key], list(map(arrays.as_tensor, values))
        is_joined = self._reduction(key) == "dim_zero_cat"
        return part._reductions[name](tensors if is_joined else torch.stack(tensors))

    def finish(self, state: State) -> Any:
        if not state:
            return float("nan")
        device = self._metric.device
        state = arrays.map_arrays(lambda a: arrays.as_tensor(a, device).clone(), state)
        with self._at_defaults(None):
            for key in state.keys() & self._slots.keys():
                value = state[key]
                if self._reduction(key) != "list":
                    value = value[0] if len(value) == 1 else self._reduced(key, value)
                setattr(
                    *self._slots[key], value + self._default(key) if key in self._offsets else value
                )
            self._feed(state.get("batches", ()))
            return arrays.map_arrays(arrays.as_array, self._metric.compute())


def _parts(metric: Any) -> list[Any]:
    """It, and the metrics inside it."""
    return [part for part in metric.modules() if hasattr(part, "_reductions")]


def _bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return 128 + value.nbytes if hasattr(value, "nbytes") else sys.getsizeof(value)
