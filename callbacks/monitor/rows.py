"""The rows of a step's targets: how many there are, and which target each prediction is for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.monitor.paths import describe
from lightmeter.metrics.maths import as_tensor


def rows_of(targets: Any) -> int | None:
    """How many rows some targets have; of a mapping, the most that any has. None if unknown."""
    if (shape := getattr(targets, "shape", None)) is not None:
        return int(shape[0]) if shape else 1
    if isinstance(targets, Mapping):
        return max([n for n in map(rows_of, targets.values()) if n is not None], default=None)
    # Tensors that no metric reads as rows may be a row's parts, such as mixup's two labels.
    is_rows = isinstance(targets, list | tuple) and Tensor not in map(type, targets)
    return len(targets) if is_rows else None


class Rows:
    """Counts a head's rows, and puts back the axis that `squeeze()` takes from a single one."""

    def __init__(self) -> None:
        self._shapes: tuple[Any, Any] = None, None  # of the latest predictions and targets
        self._count = 0

    def of(self, preds: Any, targets: Any, batch: Any, count: RowCounter) -> tuple[Any, Any, int]:
        """The two, with the axes that they had in earlier batches; and how many rows they have."""
        shapes = getattr(preds, "shape", None), getattr(targets, "shape", None)
        if shapes == self._shapes and shapes[1]:
            return preds, targets, self._count
        if preds is None or targets is None:
            return preds, targets, rows_of(targets) or 0
        preds, targets = (
            value[None] if _lacks_an_axis(value, before) and count(batch) == 1 else value
            for value, before in zip((preds, targets), self._shapes, strict=True)
        )
        self._shapes = getattr(preds, "shape", None), getattr(targets, "shape", None)
        self._count = len(targets) if isinstance(targets, list | tuple) else rows_of(targets) or 0
        return preds, targets, self._count


def _lacks_an_axis(value: Any, before: Any) -> bool:
    shape = getattr(value, "shape", None)
    return bool(
        before and shape is not None and len(before) == len(shape) + 1 and shape[:1] != (1,)
    )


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
            raise ValueError(
                f"shift needs targets of (rows, positions), not {describe(targets)}. Leave it out, "
                "and give the paths preds[:, :-1] and targets[:, 1:]."
            )
        kept = torch.arange(targets.shape[1], device=targets.device) < targets.shape[1] - by
        kept = kept.expand(targets.shape)
        if mask is None:
            return kept
        return kept & as_tensor(mask, targets.device).bool().reshape(len(kept), -1)

    extras = move(extras)
    extras["mask"] = mask_for(targets, extras.get("mask"))
    return move(targets), extras
