"""The rows of a step: how many there are, and which target each prediction is for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightmeter.callbacks.lightning import rows_in
from lightmeter.callbacks.monitor.paths import describe
from lightmeter.metrics.maths import as_tensor


def rows_of(targets: Any, is_scored: bool) -> int | None:
    """How many rows some targets have; of a mapping, the most that any has. None if unknown."""
    if (shape := getattr(targets, "shape", None)) is not None:
        return int(shape[0]) if shape else 1
    if isinstance(targets, dict | Mapping):
        counts = [rows_of(own, is_scored) for own in targets.values()]
        return max([count for count in counts if count is not None], default=None)
    if not isinstance(targets, list | tuple):
        return None
    # Tensors that no metric reads as rows may be a row's parts, such as mixup's two labels.
    return None if not is_scored and Tensor in map(type, targets) else len(targets)


class RowAxis:
    """Puts back the first axis, which `squeeze()` takes from a last batch of one row."""

    def __init__(self) -> None:
        self._axes: dict[str | None, int] = {}  # of earlier batches, by head

    def restored(self, value: Any, batch: Any, head: str | None = None) -> Any:
        """The value with as many axes as it had before, if that is all that changed."""
        axes = getattr(value, "ndim", None)
        if axes is not None and axes != (before := self._axes.get(head)):
            if before == axes + 1 and value.shape[:1] != (1,) and rows_in(batch) == 1:
                return value[None]
            self._axes[head] = axes
        return value


def shifted(targets: Any, extras: dict[str, Any], by: int) -> tuple[Any, dict[str, Any]]:
    """Pair each position with the target `by` later, for next-token prediction.

    Targets and their masks move, and the last positions are masked: logits are too large to copy.
    """

    def move(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {head: move(own) for head, own in values.items()}
        return values.roll(-by, 1) if isinstance(values, Tensor) and values.ndim > 1 else values

    def mask_for(targets: Any, mask: Any) -> Any:
        if isinstance(targets, Mapping):
            return {
                head: mask_for(own, mask.get(head) if isinstance(mask, Mapping) else mask)
                for head, own in targets.items()
            }
        if targets is None:
            return None
        if targets.ndim != 2:
            raise ValueError(f"shift needs targets of (rows, positions), not {describe(targets)}.")
        kept = torch.arange(targets.shape[1], device=targets.device) < targets.shape[1] - by
        kept = kept.expand(targets.shape)
        if mask is None:
            return kept
        return kept & as_tensor(mask, targets.device).bool().reshape(len(kept), -1)

    extras = move(extras)
    extras["mask"] = mask_for(targets, extras.get("mask"))
    return move(targets), extras
