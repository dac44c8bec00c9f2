"""Distances between spectra: each row is a spectrum, and each column a bin."""

from collections.abc import Mapping
from dataclasses import field

from lightmeter.metrics.cell_metric import options
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels.arrays import library, real
from lightmeter.metrics.kernels.protocol import Array
from lightmeter.metrics.kernels.sums import count
from lightmeter.metrics.maths import ratio
from lightmeter.metrics.registry import register
from lightmeter.metrics.regression import RegressionMetric
from lightmeter.metrics.statistics import Mean, State, Statistic


class SpectralMean(Mean):
    """A `Mean` whose option is the threshold. Negative intensities are counted as wrong."""

    stored_key = Mean.stored_key

    @property
    def faults(self) -> Mapping[str, str]:
        return {
            "negative_bins": "bins of the spectra are negative. End the model with softplus or "
            "exp, or set `threshold` to raise its predictions."
        }

    def from_batch(self, cells: Cells) -> State:
        negative = cells.targets < 0
        if self.options[0] is None:
            negative |= cells.inputs < 0
        return super().from_batch(cells) | {"negative_bins": count(negative)}


@options
class SpectralMetric(RegressionMetric):
    """A mean over bins. Predictions are raised to `threshold`, then scaled to sum to 1 per row."""

    threshold: float | None = field(default=None, repr=False)

    kind = "spectral"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None:
            self._set_number("threshold", 0)

    def check(self, batch: Batch, layout: Layout) -> None:
        if layout.columns == 1:
            raise ValueError(
                f"{self.alias} takes a row per spectrum and a column per bin, not shape "
                f"{tuple(batch.targets.shape)}. For a single spectrum, add a first axis."
            )


@register()
@options
class SID(SpectralMetric):
    """The spectral information divergence: the mean over bins of (q - y) ln(q / y).

    y is the target, and q is the prediction after it is scaled to sum to 1 in each row.

    Shapes:
        Inputs and targets are intensities of shape (spectra, bins). Each target row should sum to
        1.

    Args:
        threshold: Predictions below this are raised to it. Without it, a negative one is an error.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    def statistic(self) -> Statistic:
        key = Key("spectral_divergence", {"threshold": self.threshold})
        return SpectralMean(self.reader, _divergence, (self.threshold,), key=key)


@register()
@options
class Wasserstein(SpectralMetric):
    """The earth mover's distance: the mean over bins of the gap between the two running sums.

    Predictions are first scaled to sum to 1 in each row.

    Shapes:
        Inputs and targets are intensities of shape (spectra, bins). Each target row should sum to
        1.

    Args:
        threshold: Predictions below this are raised to it. Without it, a negative one is an error.
        tasks: A count or names for the targets' last axis, to score each column and average.
        task_weights: A weight for each column.
        per_sample: Whether to score each row alone and average the rows.
    """

    alias = "earthmovers"

    def statistic(self) -> Statistic:
        key = Key("earth_moved", {"threshold": self.threshold})
        return SpectralMean(self.reader, _earth_moved, (self.threshold,), key=key)


def _normalised(cells: Cells, threshold: float | None) -> Array:
    spectra = real(cells.inputs)
    spectra = spectra if threshold is None else cells.cleaned(spectra.clip(threshold))
    spectra = spectra.reshape(-1, cells.layout.columns)
    return ratio(spectra, spectra.sum(1)[:, None]).reshape(-1, cells.tasks)


def _divergence(cells: Cells, threshold: float | None) -> Array:
    q, y = cells.cleaned(_normalised(cells, threshold), 1), cells.cleaned(real(cells.targets), 1)
    same = q == y  # An empty bin that was predicted empty adds nothing.
    xp = library(q)
    return (q - y) * xp.log(xp.where(same, 1, q) / xp.where(same, 1, y))


def _earth_moved(cells: Cells, threshold: float | None) -> Array:
    gaps = (cells.targets - _normalised(cells, threshold)).reshape(-1, cells.layout.columns)
    return abs(gaps.cumsum(1)).reshape(-1, cells.tasks)
