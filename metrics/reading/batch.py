"""One call's arguments, before any of them is interpreted."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightmeter.metrics import arrays
from lightmeter.metrics.arrays import Array

CELL_KEYWORDS = ("mask", "sample_weight", "lt_mask", "gt_mask")


@dataclass(slots=True)
class Batch:
    """Inputs, targets and keywords. `memo` holds what several readers of the batch can share.

    Readers are given tensors, or NumPy arrays where that is what the backlog kept.
    """

    inputs: Any
    targets: Any
    extras: dict[str, Any]
    differentiable: bool = False
    memo: dict[Any, Any] = field(default_factory=dict)

    def as_tensors(self, keywords: Collection[str]) -> "Batch":
        """The batch with only these keywords, and all but plain numbers and text as tensors."""
        if not self.extras and type(self.inputs) is Tensor is type(self.targets):
            return self
        inputs = _numeric("inputs", self.inputs)
        extras = {
            name: value if isinstance(value, int | float | str) else _numeric(name, value)
            for name, value in self.extras.items()
            if name in keywords
        }
        return Batch(inputs, _numeric("targets", self.targets), extras, self.differentiable)

    def array(self, value: Any) -> Array:
        """A value as an array on the inputs' device."""
        if not self.differentiable and arrays.uses_numpy(self.inputs):
            return arrays.as_numpy(value)
        tensor = arrays.as_tensor(value, self.inputs.device)
        return arrays.at_least_float32(tensor) if self.differentiable else arrays.as_array(tensor)

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs, the targets, and those keywords that are tensors."""
        values = self.inputs, self.targets, *self.extras.values()
        return [value for value in values if isinstance(value, Tensor)]

    def is_aligned(self, axes: int) -> bool:
        """Whether all tensors share this many first axes."""
        first = self.inputs.shape[:axes]
        return len(first) == axes and all(tensor.shape[:axes] == first for tensor in self.tensors)

    def split(self, rows: int) -> Iterator["Batch"]:
        """Views of at most `rows` rows each."""
        for start in range(0, len(self.targets), rows):
            part = slice(start, start + rows)
            extras = {k: v[part] if isinstance(v, Tensor) else v for k, v in self.extras.items()}
            yield Batch(self.inputs[part], self.targets[part], extras, self.differentiable)


def signature(x: Tensor, y: Tensor, extras: dict[str, Any]) -> tuple[Any, ...]:
    """Everything about a batch but the values in its tensors."""
    found: tuple[Any, ...] = x.shape, x.dtype, x.device, y.shape, y.dtype, y.device
    if extras:
        for name, value in extras.items():
            is_tensor = isinstance(value, Tensor)
            found += (name, value.shape, value.dtype, value.device) if is_tensor else (name, value)
    return found


def _numeric(name: str, value: Any) -> Tensor:
    try:
        return arrays.as_tensor(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a tensor, an array or a list of numbers, but it is a "
            f"{type(value).__name__}. Convert it to numbers; to score a mapping of heads, use "
            "MultiHeadMetric."
        ) from error
