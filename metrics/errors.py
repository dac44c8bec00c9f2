"""What a row's error is, for a head that has some metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightmeter.metrics.cell_metric import CellMetric
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.readers import BinaryReader, ClassReader
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import Array
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.per_sample import PerSample
from lightmeter.metrics.probabilistic import binary_surprise, surprise
from lightmeter.metrics.quantiles import QuantileReader, losses
from lightmeter.metrics.regression import MSE, PSNR, absolute_error
from lightmeter.metrics.statistics import BinaryCounts, ClassCounts, QueryMean, Statistic
from lightmeter.metrics.statistics.samples import BOUNDS
from lightmeter.metrics.statistics.worst import CellErrors, WorstRows


class RowError(NamedTuple):
    """The statistic of a head's worst rows, and what their error is called."""

    statistic: WorstRows
    metric: CellMetric  # that reads the rows
    name: str
    from_logits: bool | None  # how it takes the scores, if that matters


def scorer_of_rows(metrics: Sequence[Any]) -> Any:
    """The first of some metrics that scores each row, query or spectrum; None if none does."""
    own = [each for each in metrics if isinstance(each, CellMetric) and each.direction]
    return next((m for m in own if m.per_sample or m.kind in ("retrieval", "spectral")), None)


def row_error(first: CellMetric, metrics: Sequence[Any], from_logits: bool) -> RowError:
    """By a metric that scores rows, or else by the usual loss for what `first` reads."""
    if (metric := scorer_of_rows(metrics)) is None:
        name, part = _of_cells(first, first.reader, from_logits)
        return RowError(WorstRows(first.reader, (part,)), first, name, _logits(part, from_logits))
    if isinstance(metric, PSNR):
        metric = MSE(tasks=metric.tasks, task_weights=metric.task_weights)
    (score,), is_merit = PerSample(metric).statistics(), metric.direction is Direction.MAXIMIZE
    part = score.parts[-1]
    if isinstance(part, QueryMean):
        part = CellErrors(score.reader, _of_query, (part,))
    elif not isinstance(part, BinaryCounts | ClassCounts):
        part = _of_cells(metric, score.reader, from_logits)[1]
    statistic = WorstRows(score.reader, (*score.parts, part), score, is_merit)
    return RowError(statistic, metric, "1 − " * is_merit + metric.alias, _logits(part, from_logits))


def _logits(part: Any, from_logits: bool) -> bool | None:
    return from_logits if getattr(part, "errors", None) in (_of_label, _of_class) else None


def _of_cells(metric: Any, reader: Any, from_logits: bool) -> tuple[str, Statistic]:
    if isinstance(reader, BinaryReader):
        return "cross-entropy", CellErrors(reader, _of_label, (from_logits,))
    if isinstance(reader, ClassReader):
        name = "cross-entropy, or for predicted labels the share that is wrong"
        name = name if reader.num_classes else "cross-entropy"
        return name, CellErrors(reader, _of_class, (from_logits,))
    if isinstance(reader, QuantileReader):
        return "pinball loss", CellErrors(reader, _of_quantiles, (reader.quantiles,))
    is_bounded = getattr(metric, "bounded", False)
    return "absolute error", CellErrors(reader, _of_value, (is_bounded,), BOUNDS * is_bounded)


def _of_label(cells: Cells, from_logits: bool) -> tuple[Array, Array, Array]:
    targets = cells.targets if cells.soft is None else cells.soft
    return binary_surprise(cells, from_logits), targets, cells.inputs


def _of_class(cells: Cells, from_logits: bool) -> tuple[Array, Array, Array]:
    if cells.layout.class_axis is None:
        return arrays.real(cells.inputs != cells.labels), cells.labels, cells.inputs
    return surprise(cells, from_logits), cells.labels, cells.inputs


def _of_value(cells: Cells, is_bounded: bool) -> tuple[Array, Array, Array]:
    return absolute_error(cells, is_bounded), cells.targets, cells.inputs


def _of_quantiles(cells: Cells, quantiles: tuple[float, ...]) -> tuple[Array, Array, Array]:
    return losses(cells, quantiles).sum(-1) / len(quantiles), cells.targets, cells.inputs


def _of_query(cells: Cells, mean: QueryMean) -> tuple[Array, Array, Array]:
    """Its most relevant candidate, and the one that was put first."""
    candidates = cells.candidates
    error = (1 - mean.values(cells)[:, :1]) * (candidates.relevant > 0)
    gains = candidates.gains
    gains = arrays.cast(gains, "uint8") if candidates.is_binary else gains
    each = error, gains.argmax(1), candidates.scores.argmax(1)
    return tuple(one.reshape(-1, cells.tasks) for one in each)
