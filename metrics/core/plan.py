"""A metric, a stack or several heads, laid out for computing."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.core.head import Head, Member, Path, States, Summaries
from lightmeter.metrics.core.tensordict import TensorDict
from lightmeter.metrics.reading.batch import CELL_KEYWORDS, Batch
from lightmeter.naming import suggestion


class Plan:
    """The heads of a metric or collection. It holds no state."""

    def __init__(self, members: Iterable[Member], groups: int | None = None) -> None:
        self.members = list(members)
        routes = dict.fromkeys(member.route for member in self.members)
        self.heads = [Head([m for m in self.members if m.route == r], groups) for r in routes]
        taken = [s.keywords for head in self.heads for s in head.statistics.values()]
        self.takes_any_keyword = None in taken
        self.keywords = set(CELL_KEYWORDS).union(
            *(head.keywords for head in self.heads), *filter(None, taken)
        )
        self._warned = False

    def given(
        self, mask: Any, sample_weight: Any, lt_mask: Any, gt_mask: Any, extras: dict[str, Any]
    ) -> dict[str, Any]:
        """The keywords of a call that are not None. One that no member takes gets a warning."""
        if not extras and mask is sample_weight is lt_mask is gt_mask is None:
            return extras
        named = zip(CELL_KEYWORDS, (mask, sample_weight, lt_mask, gt_mask), strict=True)
        extras = {name: value for name, value in (*named, *extras.items()) if value is not None}
        self.warn_of_unused(extras)
        return extras

    def warn_of_unused(self, extras: Mapping[str, Any]) -> None:
        """Warn, once, of a keyword that no member takes."""
        if self._warned or self.takes_any_keyword or self.keywords.issuperset(extras):
            return
        self._warned = True
        unused = next(name for name in extras if name not in self.keywords)
        hint = suggestion(unused, sorted(self.keywords))
        warnings.warn(f"No metric here takes {unused!r}, so it is ignored. {hint}", stacklevel=4)

    def call(
        self,
        inputs: Any,
        targets: Any,
        extras: dict[str, Any],
        tolerated: str | None = None,
        differentiable: bool = False,
    ) -> tuple[Any, list[States]]:
        """The result for one batch, and each head's states. No accelerator is waited for."""
        values, all_states = {}, []
        for head in self.heads:
            own = head.select(inputs, targets, extras)
            batch = None if own is None else Batch(*own, differentiable)
            states = {} if batch is None else head.summarise(batch)
            faulty: Any = None
            if faults := head.faults(states, tolerated):
                if any(isinstance(count, Tensor) and not count.is_cpu for count, _ in faults):
                    faulty = sum(count for count, _ in faults) > 0
                else:
                    head.raise_faults(states, tolerated)
            values.update(_results(head, states, batch, faulty))
            all_states.append(states)
        return self.nested(values, TensorDict), all_states

    def compute(self, all_states: Sequence[States]) -> Any:
        """The result for each head's states, as tensors on their device."""
        values = {}
        for head, states in zip(self.heads, all_states, strict=True):
            values.update(_results(head, states))
        return self.nested(values, TensorDict)

    def nested(self, values: Mapping[Path, Any], mapping: Callable[[], Any]) -> Any:
        """Values by path, nested as the members are."""
        if () in values:
            return values[()]
        result = mapping()
        for member in self.members:
            level = result
            for key in member.path[:-1]:
                level = level.setdefault(key, mapping())
            level[member.path[-1]] = values[member.path]
        return result


@arrays.quietly()
def _results(
    head: Head, states: States, batch: Batch | None = None, faulty: Tensor | None = None
) -> dict[Path, Any]:
    summaries, values = Summaries(head, states), {}
    for (_, path, metric), needs in zip(head.members, head.needs, strict=True):
        if head.eager and batch is not None and head.statistics[needs[1]] in batch.memo:
            values[path] = batch.memo[head.statistics[needs[1]]]  # with its gradient
        elif found := summaries(needs):
            wide = metric.is_count or "doubles" in found[0]
            values[path] = _as_result(metric.evaluate(*found), wide, faulty)
        else:
            values[path] = torch.tensor(math.nan)
    return values


def _as_result(value: Any, wide: bool, faulty: Tensor | None) -> Any:
    if not isinstance(value, float):
        if isinstance(value, Tensor):
            value = arrays.real(value) if wide else value.float()
            return value if faulty is None else value.masked_fill(faulty, math.nan)
        if isinstance(value, Mapping):
            return TensorDict({key: _as_result(part, wide, faulty) for key, part in value.items()})
        if isinstance(value, list | tuple):
            return [_as_result(part, wide, faulty) for part in value]
    return torch.from_numpy(np.array(value, np.float64 if wide else np.float32))
