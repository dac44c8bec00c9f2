"""The statistic of a torchmetrics object."""

import copy
import sys
from collections.abc import Sequence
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


class TorchMetricState(Foreign):
    """The state of a torchmetrics object, whose own copy here is only a place to compute.

    Each batch is treated as torchmetrics treats a rank: it starts from the defaults, and states
    are combined by their declared reductions. So the object never starts a collective itself.
    Where a state that batches change has none, or is a mean, they are kept and replayed instead.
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
        found = None if vars(self).get("_replays") else self._states_of(arguments)
        vars(self)["_replays"] = found is None
        found = arrays.map_arrays(
            lambda array: arrays.as_array(arrays.as_tensor(array).detach().clone()),
            {"batches": [list(arguments)]} if found is None else found,
        )
        kept = [v for k, v in found.items() if k == "batches" or self._reduction(k) not in _RUNNING]
        return {**found, "size": _bytes(kept)}

    def _states_of(self, arguments: Sequence[Any]) -> State | None:
        """None if the batch changed a state that cannot be combined. Others hold mere settings."""
        defaults = self._reset(arguments[0])
        versions = {key: getattr(value, "_version", 0) for key, value in defaults.items()}
        self._feed([arguments])
        found = {}
        for key, (part, name) in self._slots.items():
            value = getattr(part, name)
            if self._reduction(key) not in (None, "dim_zero_mean"):
                found[key] = value if isinstance(value, list) else [value]
            elif value is not defaults[key] or value._version != versions[key]:
                return None
        return found

    @torch.inference_mode(False)  # Only ordinary tensors count the changes to them.
    def _reset(self, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, Tensor) and inputs.device != self._metric.device:
            self._metric.to(inputs.device)
        for part, name in self._slots.values():
            default = part._defaults[name]
            setattr(part, name, default.clone() if isinstance(default, Tensor) else [])
        return {key: getattr(*slot) for key, slot in self._slots.items()}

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
        part, name = self._slots[key]
        return part._reductions[name](torch.stack([arrays.as_tensor(each) for each in values]))

    def finish(self, state: State) -> Any:
        if not state:
            return float("nan")
        self._reset(None)
        device = self._metric.device
        state = arrays.map_arrays(lambda a: arrays.as_tensor(a, device).clone(), state)
        for key in state.keys() & self._slots.keys():
            value = state[key]
            if self._reduction(key) != "list":
                value = value[0] if len(value) == 1 else self._reduced(key, value)
            setattr(*self._slots[key], value)
        self._feed(state.get("batches", ()))
        return arrays.map_arrays(arrays.as_array, self._metric.compute())


def _bytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    return 128 + value.nbytes if hasattr(value, "nbytes") else sys.getsizeof(value)
