"""The loss of predicted quantiles, as in probabilistic forecasts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lightmeter import naming
from lightmeter.metrics.cell_metric import options
from lightmeter.metrics.engine import shapes
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels import arrays, checks, sums
from lightmeter.metrics.maths import Array, ratio
from lightmeter.metrics.registry import register
from lightmeter.metrics.regression import RegressionMetric
from lightmeter.metrics.statistics import State, Statistic, ValueSample


@dataclass(frozen=True)
class QuantileReader(Reader):
    """Reads a prediction for each quantile. The cells' inputs are the medians among those."""

    quantiles: tuple[float, ...] = (0.5,)

    def stored_key(self) -> Key:
        return Key("quantiles", {**super().stored_key().options, "quantiles": self.quantiles})

    def layout(self, batch: Batch) -> Layout:
        return shapes.with_quantiles(batch.inputs.shape, batch.targets.shape, len(self.quantiles))

    def read_inputs(self, cells: Cells) -> Array | None:
        count = len(self.quantiles)
        each = arrays.floating(cells.matrix(cells.batch.inputs)).reshape(-1, cells.tasks, count)
        cells.quantiles = each if cells.valid is None else sums.filled(each, cells.valid[..., None])
        order = sorted(range(count), key=self.quantiles.__getitem__)
        place = float(np.interp(0.5, sorted(self.quantiles), range(count)))
        low, high = (cells.quantiles[..., order[end(place)]] for end in (math.floor, math.ceil))
        cells.inputs = low + (high - low) * (place % 1) if place % 1 else low
        return None if checks.known_finite(each) else abs(cells.quantiles).sum(-1)


@dataclass(frozen=True)
class PinballSums(Statistic):
    """The mean pinball loss of each lane and quantile."""

    reader: QuantileReader

    by_class = False
    cellwise = True

    def stored_key(self) -> Key:
        return Key("pinball")

    def width(self, layout: Layout) -> int:
        return 2 * len(self.reader.quantiles)

    def from_batch(self, cells: Cells) -> State:
        total = cells.totals(losses(cells, self.reader.quantiles))
        return {"total": total, "weight": cells.support}

    def finish(self, state: State) -> Array:
        return ratio(state["total"], state["weight"][:, None])


@register("pinball", "quantile_loss")
@options
class PinballLoss(RegressionMetric):
    """The quantile loss: the mean of q * (target - prediction), or (q - 1) times it if negative.

    Shapes:
        Targets are (N, ...), and inputs are (N, ..., Q) with a prediction for each quantile. For
        one quantile, inputs may have the targets' shape.

    Args:
        quantiles: The distinct quantiles that are predicted, from 0 to 1, in the inputs' order.
        tasks: A count or names for the targets' last axis, such as horizons, to score each.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    quantiles: float | Sequence[float] = field(default=0.5, kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        own = tuple(naming.number("quantiles", q, 0, 1) for q in naming.as_list(self.quantiles))
        if not own or len(set(own)) < len(own):
            raise ValueError(f"quantiles needs one or more distinct numbers: {self.quantiles!r}.")
        self._set(quantiles=own)

    @property
    def quantile_names(self) -> list[str]:
        """The quantiles, as keys spell them."""
        return [f"{quantile:.7g}" for quantile in self.reader.quantiles]

    @property
    def reader(self) -> QuantileReader:
        return QuantileReader(**self.reading, quantiles=tuple(naming.as_list(self.quantiles)))

    def statistic(self) -> Statistic:
        return PinballSums(self.reader)

    def formula(self, by_quantile: Array) -> Array:
        return by_quantile.sum(1) / by_quantile.shape[1]

    def by_class(self, by_quantile: Array) -> Array:
        return by_quantile

    def guess_statistics(self) -> Sequence[Statistic]:
        return (ValueSample(self.reader),)

    def guesses(self, sample: State) -> list[Array]:
        """Always the targets' own quantiles."""
        order = np.argsort(sample["targets"], 0)
        targets, weight = (np.take_along_axis(sample[k], order, 0) for k in ("targets", "weight"))
        reached = weight.cumsum(0)[..., None] >= weight.sum(0)[:, None] * self.reader.quantiles
        best = np.take_along_axis(targets, reached.argmax(0).T, 0).T
        return [self._scorer(targets, weight, {})(best)]


def losses(cells: Cells, quantiles: tuple[float, ...]) -> Array:
    """Each cell's loss at each quantile; 0 in dropped cells."""
    short = arrays.real(cells.targets[..., None] - cells.quantiles)
    below = arrays.real(arrays.beside(quantiles, short))
    return short * (below - arrays.real(short < 0))
