"""Metrics of cells, and what they all get: tasks, groups, undefined values and use as a loss."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, dataclass_transform

from lightmeter import naming
from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array
from lightmeter.metrics.core.metric import Direction, Metric
from lightmeter.metrics.maths import defined_where, mean_of_defined
from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.statistics import CoMoments, Counts, State

Class = TypeVar("Class", bound=type)
_TUPLES = (Counts, CoMoments)  # summaries whose every field is a value per lane


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def options(cls: Class) -> Class:
    """Make a class's annotated attributes its options: set once, and shown by `repr`."""
    # It is a dataclass only while it is built: Hydra takes one in a list or dict for a schema.
    family: list[Any] = [cls, *(base for base in cls.__mro__[1:] if "option_fields" in vars(base))]
    for base in family[1:]:
        base.__dataclass_fields__ = base.option_fields
    dataclass(eq=False, repr=False, match_args=False)(cls)
    for member in family:
        member.option_fields = member.__dataclass_fields__
        del member.__dataclass_fields__
    return cls


@options
class CellMetric(Metric):
    """A metric whose `formula` gives a value per lane: per task, within each group.

    Without `tasks` all cells are pooled, and `task_weights` multiply their weights. With a count
    or names, each column of the targets is scored, and the defined scores are averaged by
    `task_weights`.
    """

    tasks: int | str | Sequence[str] | None = field(default=None, kw_only=True)
    task_weights: float | Sequence[float] | None = field(default=None, kw_only=True)

    differentiable: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.tasks, str) and naming.folded(self.tasks) == "pooled":
            self._set(tasks="pooled")
        elif self.tasks is not None:
            names = naming.labels("tasks", self.tasks)
            self._set(tasks=self.tasks if isinstance(self.tasks, int) else names)
        if self.task_weights is not None:
            weights = tuple(
                np.array(naming.as_list(self.task_weights), dtype=float).ravel().tolist()
            )
            if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
                raise ValueError(f"task_weights must be 0 or more, and not all 0: {weights}.")
            if len(weights) > 1 and self.task_names and len(weights) != len(self.task_names):
                raise ValueError(
                    f"There are {len(weights)} task_weights for {len(self.task_names)} tasks."
                )
            self._set(task_weights=weights if len(weights) > 1 else None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and name in getattr(self, "option_fields", ()):
            raise AttributeError(f"A metric's options are fixed. Use with_options({name}=...).")
        super().__setattr__(name, value)

    def with_options(self, **changes: Any) -> Self:
        """A copy with other options."""
        naming.refuse_unknown(self.alias, changes, naming.option_names(type(self)) or changes)
        twin = copy.copy(self)
        twin._set(**changes)
        twin.__post_init__()
        return twin

    def _set(self, **tidied: Any) -> None:
        vars(self).update(tidied)

    def _set_number(self, option: str, low: float, high: float = math.inf) -> None:
        self._set(**{option: naming.number(option, getattr(self, option), low, high)})

    def _set_count(self, option: str, low: int) -> None:
        """Tidy a whole-number option, which may have been typed as 1e3."""
        self._set_number(option, low)
        if (value := getattr(self, option)) != int(value):
            raise ValueError(f"{option} must be a whole number, not {value!r}.")
        self._set(**{option: int(value)})

    def _set_flag(self, option: str) -> None:
        self._set(**{option: naming.flag(option, getattr(self, option))})

    @property
    def task_names(self) -> tuple[str, ...]:
        """The names of the tasks; none when cells are pooled."""
        return () if self.tasks in (None, "pooled") else naming.labels("tasks", self.tasks)

    @property
    def _task_count(self) -> int | None:
        tasks = self.tasks
        return tasks if isinstance(tasks, int) else len(tasks) if isinstance(tasks, tuple) else None

    @property
    def reading(self) -> dict[str, Any]:
        """The options that every kind of reader takes."""
        tasks = self._task_count
        return {"tasks": tasks, "column_weights": None if tasks else self.task_weights}

    @property
    def reader(self) -> Reader:
        """How this metric reads a batch."""
        return Reader(**self.reading)

    def evaluate(self, census: State, *summaries: Any) -> Any:
        support, first = census["support"], summaries[0]
        if not (isinstance(support, np.generic) and support and "nans" not in census):
            values = self.by_group(census, *summaries)
        elif len(summaries) == 1 and type(first) in _TUPLES and isinstance(first[0], np.generic):
            return self.formula(first)  # of scalars, so there is no lane to pick
        else:
            values = self.formula(*map(_with_lanes, summaries))
            if isinstance(values, float):
                return values
            if arrays.is_on_host(values) and values.ndim:
                return values[0]
        return arrays.map_arrays(lambda groups: arrays.with_lanes(groups)[0], values)

    def by_lane(self, census: State, *summaries: Any) -> Any:
        """The formula's values, NaN in a lane that has no cells or met a NaN prediction."""
        values = arrays.map_arrays(arrays.with_lanes, self.formula(*map(_with_lanes, summaries)))
        defined = None if self.is_count else census["support"] > 0
        if "nans" in census:
            clean = census["nans"] == 0
            defined = clean if defined is None else clean & defined
        if defined is None or arrays.known_all(defined):
            return values
        return arrays.map_arrays(
            lambda lanes: defined_where(defined.reshape(-1, *[1] * (lanes.ndim - 1)), lanes), values
        )

    def by_group(self, census: State, *summaries: Any) -> Any:
        """The value for each group, over its tasks. There is one group unless some were named."""
        values, tasks = self.by_lane(census, *summaries), self._task_count
        if tasks is None:
            return values

        def over_tasks(lanes: Array) -> Array:
            lanes = lanes.reshape(-1, tasks, *lanes.shape[1:])
            if self.is_count:
                return lanes.sum(1)
            weights = None
            if isinstance(self.task_weights, tuple):
                weights = arrays.constant(self.task_weights, lanes)
            mean = mean_of_defined(lanes, weights)
            if "nans" not in census:
                return mean
            # A task that such predictions made NaN is broken, not undefined: it is not left out.
            odd = (census["nans"] + census["infinities"]).reshape(-1, tasks) * (lanes != lanes)
            return defined_where((odd if weights is None else odd * weights).sum(1) == 0, mean)

        return arrays.map_arrays(over_tasks, values)

    def by_class(self, *summaries: Any, **_: Any) -> Array | None:
        """The value per lane and class, NaN for a class left out; None if it has no classes."""
        return None

    def as_loss(self) -> torch.nn.Module:
        """This metric as a module to train on: its value, negated if higher is better."""
        if not self.differentiable:
            raise TypeError(
                f"{type(self).__name__} has no gradient. Errors, correlations other than "
                "Spearman's, cross-entropy, Brier scores and the Soft metrics do."
            )
        return MetricLoss(self)


def _with_lanes(summary: Any) -> Any:
    return summary._make(map(arrays.with_lanes, summary)) if type(summary) in _TUPLES else summary


class MetricLoss(torch.nn.Module):
    """A metric with its gradient. Where it is undefined, it is 0, so training goes on."""

    def __init__(self, metric: CellMetric) -> None:
        super().__init__()
        self.metric = metric

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor,
        mask: Any = None,
        sample_weight: Any = None,
        lt_mask: Any = None,
        gt_mask: Any = None,
        **extras: Any,
    ) -> Tensor:
        """The loss for one batch."""
        plan = self.metric.plan
        extras = plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        value, (states,) = plan.call(inputs, targets, extras, differentiable=True)
        (head,) = plan.heads
        census = states[head.needs[0][0]]
        odd = [census[name].sum() for name in ("nans", "infinities") if name in census]
        is_clean = sum(odd) + sum(count for count, _ in head.faults(states)) == 0
        loss: Tensor = value.masked_fill(value.isnan() & is_clean, 0)
        return -loss if self.metric.direction is Direction.MAXIMIZE else loss

    def extra_repr(self) -> str:
        return repr(self.metric)
