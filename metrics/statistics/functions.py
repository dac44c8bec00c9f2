"""The statistic of a plain function or a loss."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.shapes import Shape, trimmed
from lightmeter.metrics.engine.statistic import State
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.maths import count_rows
from lightmeter.metrics.statistics.foreign import OF_CLASSES, Foreign, starts_with, without_ones

_TARGETS = re.compile("(y|labels)_true|targets?")


class BatchMean(Foreign):
    """The mean of a function's batch values, weighted by the rows that count.

    Its result is left in the memo.
    """

    def stored_key(self) -> Key:
        return Key("batch_mean", is_custom=True)

    def from_batch(self, batch: Batch) -> State:
        inputs, targets, keywords = self.arguments(batch)
        rows, mask, weight = count_rows(targets), *map(keywords.get, ("mask", "sample_weight"))
        is_summed = self._option("reduction") == "sum"
        if is_summed:  # The rows as they were, before a mask flattened them.
            count = _counted(count_rows(batch.targets), batch.extras.get("mask"), weight)
        elif (labelled := self._labelled(targets)) is not None:
            mask, count = labelled, arrays.real(arrays.as_array(labelled.sum()))
        else:
            count = _counted(rows, mask, weight)
        is_blank = not (rows and (isinstance(count, Tensor) or count))
        if is_blank and batch.is_kept and not batch.differentiable:
            return {"rows": 0}
        is_reversed = _TARGETS.fullmatch(next(iter(self.parameters.names), ""))  # scikit-learn's
        pair = (targets, inputs) if is_reversed else (inputs, targets)
        result = batch.memo[self] = self.subject(*pair, **keywords)
        parts = result if isinstance(result, Mapping) else {"": result}
        state: State = {"rows": count}
        for name, part in parts.items() if rows else ():
            value = arrays.real(arrays.as_array(arrays.as_tensor(part)))
            if batch.is_kept and math.prod(value.shape) != 1:
                self._check_vector(value.shape, inputs, targets, weight)
            total = _mean(value, mask) * (1 if is_summed else count)
            state[f"total:{name}"] = total if type(count) is int else _or_zero(total, count)
        return state

    def _labelled(self, targets: Any) -> Tensor | None:
        """The cells that torch's cross-entropy does not ignore, if that is what it is."""
        is_of_labels = isinstance(targets, Tensor) and not targets.is_floating_point()
        if not (is_of_labels and self.pools_cells and OF_CLASSES.match(self._name)):
            return None
        ignored = self._option("ignore_index")
        return without_ones(targets.long() != (-100 if ignored is None else ignored))

    def _check_vector(self, shape: Shape, inputs: Any, targets: Any, weight: Any) -> None:
        if not _is_averaged(shape, inputs, targets):
            raise ValueError(
                f"{self._name} gave values of shape {tuple(shape)}, which are not one per row or "
                "per cell, and so have no mean. Return one number, or a dict with one under each "
                "name."
            )
        if weight is not None:
            raise ValueError(
                f"{self._name} takes `sample_weight` and gave a value for each row or cell, which "
                "may or may not be weighted. Return their weighted mean."
            )

    def finish(self, state: State) -> Any:
        means = {
            name.removeprefix("total:"): total / state["rows"]
            for name, total in state.items()
            if name != "rows"
        }
        return means.get("", means or float("nan"))


def _counted(rows: int, mask: Any, weight: Any) -> Any:
    """The weight of the rows that the mask leaves a cell of."""
    if not rows:
        return 0
    weights = None
    if weight is not None and len(weight := without_ones(weight)) == rows:
        weights = arrays.as_tensor(arrays.real(weight)).reshape(rows, -1).mean(1)
    if mask is not None and len(mask := without_ones(mask)) == rows:
        kept = mask.bool().reshape(rows, -1).any(1)
        weights = kept if weights is None else weights.where(kept.to(weights.device), 0)
    return rows if weights is None else arrays.real(arrays.as_array(weights.sum()))


def _mean(value: Any, mask: Any) -> Any:
    """Of a value for each row or cell, the mean over those that the mask keeps."""
    if mask is None or math.prod(value.shape) == 1:
        return value.mean()
    cells = without_ones(value)
    kept = without_ones(mask).bool().to(cells.device)
    if cells.shape == kept.shape[:1]:
        kept = kept.reshape(len(kept), -1).any(1)
    if not starts_with(cells, kept):
        return value.mean()
    kept = kept.reshape(kept.shape + (1,) * (cells.ndim - kept.ndim)).expand_as(cells)
    return arrays.as_array(cells.where(kept, 0).sum() / kept.sum())


def _or_zero(total: Any, count: Any) -> Any:
    """A mean over no rows is NaN, and adds nothing."""
    return arrays.as_array(arrays.as_tensor(total).where(arrays.as_tensor(count) != 0, 0))


def _is_averaged(shape: Shape, inputs: Any, targets: Any) -> bool:
    """Whether a result is one number, or has one for each row or cell."""
    if trimmed(shape) in ((1,), (count_rows(targets),)):
        return True
    given = [tuple(getattr(each, "shape", ())) for each in (inputs, targets)]
    cells = {trimmed(own[:axes]) for own in given for axes in range(1, len(own) + 1)}
    return trimmed(shape) in cells | {(math.prod(own),) for own in cells}
