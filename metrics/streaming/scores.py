"""Values as Python numbers, with what lies behind them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightmeter.metrics import arrays
from lightmeter.metrics.core.cell_metric import CellMetric
from lightmeter.metrics.core.head import Head, Path, States, Summaries
from lightmeter.metrics.core.metric import Metric
from lightmeter.metrics.core.probe import Probe
from lightmeter.metrics.maths import mean_of_defined


@dataclass
class Score:
    """A metric's value, the weight of the cells behind it, and its parts (NaN if undefined)."""

    metric: Metric
    value: Any  # a float; for counts, a mapping of them or a matrix as lists
    support: float | None = None
    interval: tuple[float, float] | None = None
    by_class: list[float] = field(default_factory=list)
    by_task: dict[str, Any] = field(default_factory=dict)
    by_group: dict[str, Any] = field(default_factory=dict)
    support_by_task: dict[str, float] = field(default_factory=dict)
    support_by_group: dict[str, float] = field(default_factory=dict)


def values(head: Head, states: States) -> dict[Path, Any]:
    """Each member's value, from states on the host."""
    return _values(head, Summaries(head, states))


def scores(head: Head, states: States, groups: Sequence[str]) -> dict[Path, Score]:
    """Each member's `Score`, from states on the host."""
    summaries, found = Summaries(head, states), {}
    overall = _values(head, summaries)
    for (_, path, metric), needs, grouped_needs in zip(
        head.members, head.needs, head.grouped_needs, strict=True
    ):
        score = found[path] = Score(metric, overall[path])
        if not isinstance(metric, CellMetric) or not (gathered := summaries(needs)):
            continue
        with arrays.quietly():
            support, tasks = gathered[0]["support"], metric.task_names
            score.support = float(support.sum())
            if (by_class := metric.by_class(*gathered[1:])) is not None:
                spoilt = np.any(gathered[0].get("nans", 0))
                score.by_class = (
                    mean_of_defined(by_class.T) + (math.nan if spoilt else 0)
                ).tolist()
            if tasks:
                score.by_task = _by_name(tasks, metric.by_lane(*gathered))
                score.support_by_task = _by_name(tasks, support)
            if gathered := summaries(grouped_needs):
                score.by_group = _by_name(groups, metric.by_group(*gathered))
                support = gathered[0]["support"].reshape(len(groups), -1).sum(1)
                score.support_by_group = _by_name(groups, support)
    return found


def warn_of_signed_labels(head: Head, states: States) -> None:
    """Labels of -1 and 1 lose every negative to the default mask, and a constant model wins."""
    for census in (states[needs[0]] for needs in head.needs if needs[0] in states):
        if census.get("minus_ones") and not census.get("zeros") and census["support"].sum():
            warnings.warn(
                f"{head.prefix}The targets have -1 and 1 but no 0. Every -1 was dropped as missing "
                "(mask_target), so only positives were scored. If -1 means negative, pass "
                "`targets > 0`.",
                stacklevel=4,
            )
            return


@arrays.quietly()
def _values(head: Head, summaries: Summaries) -> dict[Path, Any]:
    found = {}
    for (_, path, metric), needs in zip(head.members, head.needs, strict=True):
        gathered = None if isinstance(metric, Probe) else summaries(needs)
        found[path] = _plain(metric.evaluate(*gathered)) if gathered else math.nan
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return arrays.real(value).tolist() if hasattr(value, "tolist") else value


def _by_name(names: Sequence[str], lanes: Any) -> dict[str, Any]:
    lanes = arrays.map_arrays(arrays.with_lanes, lanes)
    if isinstance(lanes, Mapping):
        return {
            name: {k: v[at].tolist() for k, v in lanes.items()} for at, name in enumerate(names)
        }
    return dict(zip(names, arrays.real(lanes).tolist(), strict=True))
