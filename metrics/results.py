"""A formula's value as users get it: as Python numbers with their parts, or as tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightmeter.metrics.engine.head import Member, Name
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import mean_of_defined
from lightmeter.metrics.statistics import DefinedMeans
from lightmeter.metrics.tensordict import TensorDict


@dataclass
class Score:
    """A metric's value, the weight of its cells or rows, and its parts (NaN if undefined)."""

    metric: Any
    value: Any  # a float; for counts, a mapping of them or a matrix as lists
    support: float | None = None
    interval: tuple[float, float] | None = None
    by_class: list[float] = field(default_factory=list)
    by_task: dict[str, Any] = field(default_factory=dict)
    by_group: dict[str, Any] = field(default_factory=dict)
    support_by_task: dict[str, float] = field(default_factory=dict)
    support_by_group: dict[str, float] = field(default_factory=dict)
    error_bound: float | None = None  # the most that rounding the scores may have moved the value
    by_quantile: dict[str, float] = field(default_factory=dict)

    def add_parts(
        self, overall: Sequence[Any], grouped: Sequence[Any] | None, groups: Sequence[str]
    ) -> None:
        """Fill in the support and the parts, from the summaries of all rows and of each group."""
        metric, (census, *summaries) = self.metric, overall
        if not metric.has_lanes:
            return
        self.support = float(_support(*overall).sum())
        if (by_class := metric.applied(metric.overall.by_class, summaries)) is not None:
            spoilt = math.nan if arrays.as_numpy(census.get("nans", 0)).any() else 0
            values = (mean_of_defined(by_class.T) + spoilt).tolist()
            if quantiles := getattr(metric, "quantile_names", None):
                self.by_quantile = dict(zip(quantiles, values, strict=True))
            else:
                self.by_class = values
        if tasks := metric.task_names:
            self.by_task = _by_name(tasks, metric.evaluate(*overall, by_task=True))
            self.support_by_task = _by_name(tasks, _support(*overall))
        if grouped:
            self.by_group = _by_name(groups, metric.evaluate(*grouped))
            support = _support(*grouped).reshape(len(groups), -1).sum(1)
            self.support_by_group = _by_name(groups, support)


def _support(census: Any, summary: Any, *_: Any) -> Any:
    """Per lane, the weight of the rows or queries that had a score, or else of the cells."""
    return summary.weight[:, 0] if isinstance(summary, DefinedMeans) else census["support"]


def as_scores(members: Sequence[Member], summaries: Mapping[Name, list[Any]]) -> dict[Name, Score]:
    """Each member's value alone, from its census and summaries; NaN without them."""
    found = {}
    for _, name, metric in members:
        score = found[name] = Score(metric, math.nan)
        if own := summaries.get(name):
            value, at = metric.evaluate(*own), 0 if metric.has_lanes else ()
            is_plain = type(value) is np.ndarray and value.dtype == float
            score.value = value[at].tolist() if is_plain else _plain(value, at)
            if metric.may_round and not metric.per_sample and own[-1].is_rounded:
                score.error_bound = _plain(metric.evaluate(*own, formula=metric.error_bound), at)
    return found


def as_tensors(metric: Any, summaries: Sequence[Any] | None, is_wrong: Any) -> Any:
    """The value as tensors that share no memory with a state; NaN where `is_wrong`."""
    if summaries is None:
        return torch.tensor(math.nan)
    is_wide = metric.is_count or "doubles" in summaries[0]

    def result(value: Any) -> Any:
        if isinstance(value, Mapping):
            return TensorDict({key: result(part) for key, part in value.items()})
        if isinstance(value, list | tuple):
            return list(map(result, value))
        value = value[0] if metric.has_lanes else value
        if not isinstance(value, Tensor):
            return torch.from_numpy(np.array(value, np.float64 if is_wide else np.float32))
        tensor = arrays.as_tensor(arrays.real(value)) if is_wide else value.float()
        return (
            tensor.masked_fill(is_wrong, math.nan) if isinstance(is_wrong, Tensor) else tensor * 1
        )

    return result(metric.evaluate(*summaries))


def _plain(value: Any, at: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(part, at) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, at) for part in value]
    return arrays.real(arrays.as_numpy(value)[at]).tolist() if hasattr(value, "tolist") else value


def _by_name(names: Sequence[str], lanes: Any) -> dict[str, Any]:
    return {name: _plain(lanes, at) for at, name in enumerate(names)}
