"""Metrics of cells, and what they all get: tasks, groups, undefined values and use as a loss."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, dataclass_transform

from lightmeter import naming
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import Array, mean_of_defined, where
from lightmeter.metrics.metric import Direction, Metric, call
from lightmeter.metrics.per_sample import PerSample
from lightmeter.metrics.statistics import State, Statistic

Class = TypeVar("Class", bound=type)


@dataclass_transform(
    frozen_default=True, eq_default=False, kw_only_default=True, field_specifiers=(field,)
)
def options(cls: Class) -> Class:
    """Make a class's annotated attributes its options, which are given by name and set once.

    `repr` shows them all; those with `repr=False` only if they are not at their default. A metric
    that adds no option has this decorator too, or Jedi would show none of its inherited ones.
    """
    # It is a dataclass only while it is built: Hydra takes one in a list or dict for a schema.
    family: list[Any] = [cls, *(base for base in cls.__mro__[1:] if "option_fields" in vars(base))]
    for base in family[1:]:
        base.__dataclass_fields__ = base.option_fields
    dataclass(eq=False, repr=False, match_args=False, kw_only=True)(cls)
    for member in family:
        member.option_fields = member.__dataclass_fields__
        del member.__dataclass_fields__
    return cls


class _OptionsSignature:
    """Gives `inspect.signature` a class's options, which its `__new__` would hide."""

    def __get__(self, instance: object, owner: Any) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")  # A metric's own signature is that of a call.
        _, *own = inspect.signature(owner.__init__).parameters.values()
        if own and own[-1].kind is Parameter.VAR_KEYWORD:
            named = {each.name for each in own}
            passed_on = [name for name in naming.option_names(owner) or () if name not in named]
            known = owner.option_fields | {
                f.name: f for f in getattr(owner, "passed_on_fields", ())
            }
            if passed_on and all(name in known for name in passed_on):
                own[-1:] = (
                    Parameter(
                        name,
                        Parameter.KEYWORD_ONLY,
                        default=known[name].default,
                        annotation=known[name].type,
                    )
                    for name in passed_on
                )
        return inspect.Signature(own)


@options
class CellMetric(Metric):
    """A metric of cells, which are single targets with their predictions.

    Its `formula` gives a value per lane: per task, within each group.

    Args:
        tasks: A count or names for the columns on the targets' last axis. Each column is then
            scored alone, and the defined scores are averaged. With None or "pooled", all targets
            are scored together.
        task_weights: A weight for each column. With `tasks` it weights the average of their scores,
            and otherwise it multiplies the weights of the column's targets.
        per_sample: Whether to score each row, such as an image, alone. The defined scores are then
            averaged by `sample_weight`.
    """

    tasks: int | str | Sequence[str] | None = field(default=None, repr=False)
    task_weights: float | Sequence[float] | None = field(default=None, repr=False)
    per_sample: bool = field(default=False, repr=False)

    has_lanes = True
    differentiable: ClassVar[bool] = False
    kind: ClassVar[str | None] = None  # of problem, which tells a report what to show
    uses_soft_targets: ClassVar[bool] = False  # as they are, and not by their largest class
    is_unbeatable: ClassVar[bool] = False  # whether some constant is perfect at it on any data

    if not TYPE_CHECKING:  # Editors would show these parameters in place of the options.
        __signature__ = _OptionsSignature()

        def __new__(cls, *args: Any, **options: Any) -> Self:
            if args:
                kinds = [each.kind for each in inspect.signature(cls.__init__).parameters.values()]
                taken = kinds.count(Parameter.POSITIONAL_OR_KEYWORD) - 1
                if len(args) > taken and Parameter.VAR_POSITIONAL not in kinds:
                    hint = " It reads the number of classes off the scores." * (
                        cls.kind == "multiclass"
                    )
                    raise TypeError(
                        f"{cls.__name__} cannot tell what {args[taken]!r} is for. Give its options "
                        f"by name: {', '.join(naming.option_names(cls) or ['name=value'])}.{hint}"
                    )
            return super().__new__(cls, *args, **options)

    def __post_init__(self) -> None:
        self._set_flag("per_sample")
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

    @property
    def overall(self) -> Any:
        # Counts are totals, however their rows are told apart.
        return PerSample(self) if self.per_sample and not self.is_count else self

    def evaluate(
        self,
        census: State,
        *summaries: Any,
        by_task: bool = False,
        formula: Callable[..., Any] | None = None,
    ) -> Any:
        """The value for each group, of which there is one unless some were named; or `by_task`.

        A lane is NaN if it has no cells, or met a NaN prediction.
        """
        formula = formula or (self.overall if self.per_sample else self).formula
        values = formula(*summaries) if self.is_built_in else self.applied(formula, summaries)
        if (defined := census.get("clean" if self.is_count else "defined")) is not None:
            values = arrays.map_arrays(
                lambda lanes: where(defined.reshape(-1, *[1] * (lanes.ndim - 1)), lanes), values
            )
        if by_task or self.tasks in (None, "pooled"):
            return values
        return arrays.map_arrays(lambda lanes: self._over_tasks(lanes, census), values)

    def _over_tasks(self, lanes: Array, census: State) -> Array:
        lanes = lanes.reshape(-1, self._task_count, *lanes.shape[1:])
        if self.is_count:
            return lanes.sum(1)
        weights = arrays.beside(self.task_weights, lanes) if self.task_weights else None
        mean = mean_of_defined(lanes, weights)
        if "nans" not in census:
            return mean
        # A task that such predictions made NaN is broken, not undefined: it is not left out.
        odd = (census["nans"] + census["infinities"]).reshape(lanes.shape) * (lanes != lanes)
        return where((odd if weights is None else odd * weights).sum(1) == 0, mean)

    def by_class(self, *summaries: Any, **_: Any) -> Array | None:
        """The value per lane and class, NaN for a class left out; None if it has no classes."""
        return None

    def is_scored(self, *summaries: Any, **_: Any) -> Array | None:
        """With `per_sample`, which rows have a score, if more lack one than those that are NaN."""
        return None

    def guess_statistics(self) -> Sequence[Statistic]:
        """What `guesses` must know of the targets; nothing if it cannot tell."""
        return ()

    def guesses(self, *summaries: Any, **_: Any) -> list[Array]:
        """Per task, what each constant prediction that may be the best one would score."""
        return []

    def _scorer(
        self, targets: Any, weight: Any, options: dict[str, Any], **extras: Any
    ) -> Callable[[Any], Any]:
        """From a constant per task to this metric per task, on a few weighted rows.

        They stand for the data: a constant's score depends only on how targets are distributed.
        """
        twin = copy.copy(self)
        twin._set(task_weights=None, from_logits=False, **options)
        targets, extras = (
            np.broadcast_to(targets, weight.shape),
            {"sample_weight": weight, **extras},
        )

        def score(constant: Any) -> Any:
            inputs = np.broadcast_to(constant, (len(weight), *constant.shape))
            snapshot = twin._empty.of_batch(inputs, targets, extras)[0].to(None)
            return twin.evaluate(*snapshot.summaries(()), by_task=True)

        return score

    def as_loss(self) -> torch.nn.Module:
        """This metric as a module to train on: its value, negated if higher is better."""
        if not self.differentiable:
            raise TypeError(
                f"{type(self).__name__} has no gradient. Errors, correlations other than "
                "Spearman's, cross-entropy, Brier scores and the Soft metrics do."
            )
        return MetricLoss(self)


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
        empty = self.metric._empty
        extras = empty.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        value, snapshot = call(empty, inputs, targets, extras, differentiable=True)
        (head,), (states,) = snapshot.plan.heads.values(), snapshot.states.values()
        census = states[head.needs[()][0]]
        odd = [census[name].sum() for name in ("nans", "infinities") if name in census]
        is_clean = sum(odd) + sum(count for count, _ in head.faults(states)) == 0
        loss: Tensor = value.masked_fill(value.isnan() & is_clean, 0)
        return -loss if self.metric.direction is Direction.MAXIMIZE else loss

    def extra_repr(self) -> str:
        return repr(self.metric)
