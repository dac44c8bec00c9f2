"""What cost metrics and their mixtures share: scikit-learn's calling order, and best cuts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self, TypedDict, Unpack

from lightmeter import naming
from lightmeter.metrics.binary import BinaryMetric
from lightmeter.metrics.cell_metric import MetricLoss
from lightmeter.metrics.cost.parameters import Parameters
from lightmeter.metrics.cost.strategies.base import Strategy
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import Array, where
from lightmeter.metrics.snapshot import Snapshot
from lightmeter.metrics.statistics import Census, Statistic
from lightmeter.metrics.statistics.cuts import Cuts, cuts_of_cells

# Each row is one decision with its own costs, so there is nothing to score per sample.
READING_OPTIONS = tuple(o for o in naming.option_names(BinaryMetric) or () if o != "per_sample")


class ReadingOptions(TypedDict, total=False):
    """The `READING_OPTIONS`, for editors and type checkers."""

    tasks: int | str | Sequence[str] | None
    task_weights: float | Sequence[float] | None
    mask_target: int | Sequence[int] | None
    from_logits: bool
    soft_targets: bool
    multilabel: bool


class BaseMetric(BinaryMetric):
    """The base for metrics in money. A direct call takes `(y_true, y_score, **parameters)`.

    Stacks, `Running` and the monitor give it `(inputs, targets)`, as they do any metric.

    Shapes:
        `y_true` (N, ...) is 0 or 1, and `y_score` has the same shape. A parameter is one number, or
        has a value for each row or target.

    Args:
        name: The name that scikit-learn shows, and that it is logged under.
        from_logits: Whether inputs are logits instead of probabilities.
        mask_target: The target values that mean missing.
        soft_targets: Whether targets may lie between 0 and 1.
        multilabel: Whether to refuse two scores for one target.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
    """

    def __init__(self, name: str, **options: Unpack[ReadingOptions]) -> None:
        super().__init__(**options)
        self.__name__ = name
        self._passed: dict[str, Any] | None = None

    @property
    def __name__(self) -> str:
        """The name that scikit-learn shows. Setting it also sets `alias`, the name in logs."""
        return self._name

    @__name__.setter
    def __name__(self, name: str) -> None:
        self._name, self.alias = name, name.replace(" ", "_")

    @property
    def strategy(self) -> Strategy:
        """How costs and scores become one number."""
        raise NotImplementedError

    @property
    def parameter_names(self) -> set[str]:
        """The keywords that set its parameters: symbols and aliases."""
        raise NotImplementedError

    def statistics(self) -> Sequence[Statistic]:
        return self.statistics_for(self.reader)

    def statistics_for(self, reader: Reader) -> Sequence[Statistic]:
        """Its statistics under a reader, which in a mixture is the mixture's."""
        raise NotImplementedError

    def check(self, batch: Batch, layout: Layout) -> None:
        super().check(batch, layout)
        # Only plain values are looked at, and they seldom change from one call to the next.
        plain = {k: None if isinstance(v, Tensor) else v for k, v in batch.extras.items()}
        if plain != self._passed:
            self.check_keywords(batch.extras)
            self._passed = plain

    def check_keywords(self, given: Mapping[str, Any]) -> None:
        """Raise `ValueError` for all that can be seen without reading an array."""
        raise NotImplementedError

    def rate(self, cells: Cells, *summaries: Any) -> Array:
        """The share of each lane that is best acted on."""
        raise NotImplementedError

    def rebuilt(
        self,
        parameters: Callable[[Parameters], Parameters] = lambda same: same,
        strategy: Callable[[Strategy], Strategy] = lambda same: same,
        **options: Any,
    ) -> Self:
        """A copy with other options, and with all its parameters and strategies transformed."""
        naming.refuse_unknown(self._name, options, READING_OPTIONS)
        twin = super().with_options(**options)
        twin._passed = None
        return twin

    def with_options(self, name: str | None = None, **options: Any) -> Self:
        """A copy with another name or other options, such as `from_logits=True`."""
        twin = self.rebuilt(**options)
        if name is not None:
            twin.__name__ = name
        return twin

    def __call__(  # type: ignore[override]
        self,
        y_true: Any,
        y_score: Any,
        *,
        sample_weight: Any = None,
        validate: bool = True,
        **parameters: Any,
    ) -> Any:
        """The value for these rows: a float, or a tensor if the scores are one.

        `validate=False` skips the checks of labels, scores and constraints.
        """
        if isinstance(y_score, Tensor) and not y_score.is_cpu and validate:
            return super().__call__(y_score, y_true, sample_weight=sample_weight, **parameters)
        parameters["sample_weight"] = sample_weight
        metric, _, snapshot = self._gather(y_true, y_score, validate, parameters)
        if isinstance(y_score, Tensor):
            return snapshot.compute(checks=False)
        with arrays.quietly():
            return float(metric.evaluate(*snapshot.summaries(()))[0])

    score = __call__

    def optimal_rate(
        self, y_true: Any, y_score: Any, *, validate: bool = True, **parameters: Any
    ) -> Any:
        """The share of rows that is best acted on: a float, or with `tasks` an array by task."""
        metric, batch, snapshot = self._gather(y_true, y_score, validate, parameters)
        with arrays.quietly():
            return self._per_task(metric._rates(metric._cells(batch), snapshot))

    def optimal_threshold(
        self, y_true: Any, y_score: Any, *, validate: bool = True, **parameters: Any
    ) -> Any:
        """The score at or above which to act; under `from_logits`, its probability.

        It is an array, of the labels' shape, where it follows from costs that are given per row.
        """
        metric, batch, snapshot = self._gather(y_true, y_score, validate, parameters)
        with arrays.quietly():
            cells = metric._cells(batch)
            if (fixed := metric._threshold_of_costs(cells)) is not None:
                fixed = arrays.to_host(fixed)
                return fixed if isinstance(fixed, float) else fixed.reshape(cells.layout.shape)
            lanes = zip(cuts_of_cells(cells), metric._rates(cells, snapshot), strict=True)
            found = [self.reported(cuts).threshold_at(rate) for cuts, rate in lanes]
            return self._per_task(np.array(found))

    def reported(self, cuts: Cuts) -> Cuts:
        """Cuts with their thresholds as they are reported: probabilities, if scores are logits."""
        return cuts.as_probabilities() if self.from_logits else cuts

    def as_loss(self) -> torch.nn.Module:
        """A module to train on, called as `loss(logits, targets, **parameters)`."""
        return MetricLoss(self.rebuilt(strategy=lambda own: own.for_training(), from_logits=True))

    def guess_statistics(self) -> Sequence[Statistic]:
        return ()

    def _threshold_of_costs(self, cells: Cells) -> Any:
        return None

    def _gather(
        self, y_true: Any, y_score: Any, validate: bool, keywords: Mapping[str, Any]
    ) -> tuple[Self, Batch, Snapshot]:
        """The metric that read the rows, which lacks constraints unless `validate`; and them."""
        extras = {name: _single(value) for name, value in keywords.items()}
        extras = self._empty.plan.given(None, None, None, None, extras)
        metric = self if validate else self.rebuilt(Parameters.unconstrained)
        if np.ndim(y_true) == 1 and np.shape(y_score) == (len(y_true), 2):
            raise ValueError(
                "y_score has a column per class. Pass the positive one: y_score[:, 1]; of logits, "
                "y_score[:, 1] - y_score[:, 0]."
            )
        snapshot = metric._empty.of_batch(y_score, y_true, extras)[0]
        if validate:
            if wrong := snapshot.summary((), Census(metric.reader)).get("bad_binary_labels"):
                raise ValueError(_about_labels(int(wrong), arrays.as_tensor(y_score)))
            snapshot.check()
            snapshot.check_doubts()
        return metric, Batch(y_score, y_true, extras), snapshot

    def _cells(self, batch: Batch) -> Cells:
        batch = batch.as_tensors(self._empty.keywords or ())
        return self.reader.read(batch, self.reader.layout(batch))

    def _rates(self, cells: Cells, snapshot: Snapshot) -> Any:
        census, *summaries = snapshot.summaries(())
        defined = (census["support"] > 0) & (census.get("nans", 0) == 0)
        rates = self.rate(cells, *summaries)
        return arrays.to_host(where(defined, rates))

    def _per_task(self, lanes: Array) -> Any:
        return lanes if self.task_names else float(lanes[0])

    def _shown_options(self) -> str:
        changed = (o for o in READING_OPTIONS if getattr(self, o) != getattr(BinaryMetric, o))
        return "".join(f", {option}={getattr(self, option)!r}" for option in changed)


def _single(value: Any) -> Any:
    """One number, however it is wrapped on the host, as a plain one."""
    if isinstance(value, list | tuple | np.ndarray | np.generic) and np.size(value) == 1:
        return np.asarray(value).item()
    if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        return value.item()
    return value


def _about_labels(wrong: int, scores: Tensor) -> str:
    if ((scores == 0) | (scores == 1) | (scores == -1)).all():
        return (
            "y_true holds values other than 0 and 1, while y_score holds labels. They look "
            "swapped: a cost metric is called as metric(y_true, y_score)."
        )
    return (
        f"{wrong} values of y_true are neither 0 nor 1. Code the positive class as 1 and the other "
        "as 0, and drop padding with mask_target or mask."
    )
