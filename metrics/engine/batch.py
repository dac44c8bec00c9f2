"""One call's arguments for one head, before any of them is interpreted."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightmeter.metrics.engine.shapes import Layout, aligned, trimmed
from lightmeter.metrics.kernels import arrays

CELL_KEYWORDS = ("mask", "sample_weight", "lt_mask", "gt_mask")
ROW_KEYS = "row keys"  # an integer that tells each row from the others. No user's code is given it.


@dataclass(slots=True)
class Batch:
    """Inputs, targets and keywords. `memo` holds what several statistics of the batch can share.

    Readers are given tensors, or NumPy arrays where that is what the backlog kept.
    """

    inputs: Any
    targets: Any
    extras: dict[str, Any]
    differentiable: bool = False
    is_kept: bool = True  # whether its states will be merged with others', or are a direct call's
    memo: dict[Any, Any] = field(default_factory=dict)
    whole: "Batch | None" = None  # if it is a block: of which batch, and of which of its rows
    rows: Any = ...
    row_size: int | None = None  # how many cells each of those has in all
    ends_rows: bool = True  # whether no later block has cells of its rows

    @property
    def is_on_host(self) -> bool:
        """Whether its cells are NumPy arrays, whose values it is free to look at."""
        is_tensor = isinstance(self.inputs, Tensor)
        return not (self.differentiable or (is_tensor and arrays.home(self.inputs.device)))

    def is_per_row(self, name: str) -> bool:
        """Whether a keyword has at most one value for each row."""
        return len(trimmed(getattr((self.whole or self).extras.get(name), "shape", ()))) == 1

    def as_tensors(self, keywords: Collection[str]) -> "Batch":
        """The batch with only these keywords, and all but plain numbers and text as tensors."""
        inputs = _numeric("inputs", self.inputs)
        extras = {
            name: value if isinstance(value, int | float | str) else _numeric(name, value)
            for name, value in self.extras.items()
            if name in keywords
        }
        return Batch(inputs, _numeric("targets", self.targets), extras, self.differentiable)

    def blocks(
        self, layout: Layout, cells: int, whole_rows: bool
    ) -> Iterator[tuple["Batch", Layout]]:
        """Views of at most so many cells each, with their layouts. Nothing is copied."""
        shape, axis = layout.shape, layout.class_axis
        inputs = self.inputs.reshape(layout.with_classes(shape, layout.scores))
        targets = self.targets.reshape(inputs.shape if layout.is_soft else shape)
        own_axis = axis and min(axis, len(shape))
        spread = {}
        for name, value in self.extras.items():
            if not isinstance(value, int | float | str):
                own = inputs.shape if name == "mask" and layout.masks_scores else shape
                value = value.reshape(aligned(name, value.shape, tuple(own)))
                spread[name] = arrays.library(value).broadcast_to(value, own)
        for at in arrays.blocks(shape, cells, whole_rows):
            extras = self.extras | {name: value[at] for name, value in spread.items()}
            whole = layout.with_classes(at, slice(None))
            pair = inputs[whole], targets[whole if layout.is_soft else at]
            ends = all(part.stop >= size for part, size in zip(at[1:], shape[1:], strict=True))
            block = Batch(*pair, extras, self.differentiable, whole=self, rows=at[0])
            block.row_size, block.ends_rows = math.prod(shape[1:]), ends
            if axis in self.memo:  # each cell's best class, which the backlog kept
                block.memo[own_axis] = [part.reshape(shape)[at] for part in self.memo[axis]]
            sizes = tuple(len(range(size)[part]) for size, part in zip(shape, at, strict=True))
            yield block, layout._replace(shape=sizes, class_axis=own_axis)


def _numeric(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return arrays.as_tensor(value)
    if type(value).__name__ == "MaskedArray" and value.mask.any():
        raise TypeError(f"{name} is a masked array. Pass its .data, and mask=~{name}.mask.")
    try:
        return arrays.as_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor, an array or a list of numbers, but it is a "
            f"{type(value).__name__} that torch cannot read: {error} Convert it to numbers, with "
            "rows of one length; to score a mapping of heads, use MultiHeadMetric."
        ) from error
