"""The means of the numbers that came with some batches: a loss and its terms."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightmeter.metrics.kernels import arrays

_AT_ONCE = 256

Sums: TypeAlias = dict[str, tuple[Any, Any]]  # by name, a weighted total and its weight
# Some names, their values in one batch, its weight, and whether it has a cell that counts.
Row: TypeAlias = tuple[tuple[str, ...], Any, Any, Any]


class Means(NamedTuple):
    """Weighted means by name. Numbers on an accelerator wait there, to be summed many at a time."""

    sums: Sums = {}  # noqa: RUF012 It is never changed.
    shown: frozenset[str] = frozenset()  # the names that have a mean
    waiting: tuple[Row, ...] = ()
    device: torch.device | None = None  # of what waits, and of some sums

    def updated(
        self,
        values: Mapping[str, Any],
        weight: Any,
        has_cells: Callable[[], Any],
        hidden: Collection[str] = (),
    ) -> "Means":
        """With one batch's numbers, whose tensors the caller may reuse.

        A NaN is left out if its batch has no cell that counts, as a mean over none is. The `hidden`
        ones count, but only towards a mean that another batch shows.
        """
        sums, shown, waiting, device = self
        if not shown.issuperset(values):
            shown |= values.keys() - hidden
        numbers, tensors = {}, {}
        for name, value in values.items():
            if type(value) is not float:
                value = value if type(value) is Tensor and not value.ndim else _mean(value)
                if not (value.is_cpu and arrays.NUMPY_ON_CPU):
                    tensors[name], device = value, value.device
                    continue
                value = value.tolist()
            numbers[name] = value
        if type(weight) is not int:
            weight = arrays.as_tensor(weight).sum()
            device = arrays.home(weight.device) or device
        if device is None:
            sums, weight = sums.copy(), float(weight)
            for name, value in numbers.items():
                if weight and (value == value or has_cells()):
                    total, so_far = sums.get(name, (0.0, 0.0))
                    sums[name] = total + value * weight, so_far + weight
            return Means(sums, shown)
        rest = weight, has_cells()
        if tensors:
            with torch.no_grad():
                row = torch.stack([each.to(device) for each in tensors.values()])
            waiting += ((tuple(tensors), row, *rest),)
        if numbers:
            waiting += ((tuple(numbers), [*numbers.values()], *rest),)
        found = Means(sums, shown, waiting, device)
        return found.reduced() if len(waiting) > _AT_ONCE else found

    def reduced(self) -> "Means":
        """With the numbers that waited summed."""
        sums, alike = self.sums, dict[Any, list[Any]]()
        for names, *row in self.waiting:
            alike.setdefault(names, []).append(row)
        for names, rows in alike.items():
            values, weights, has_cells = (
                _stacked(column, self.device) for column in zip(*rows, strict=True)
            )
            values = arrays.as_tensor(arrays.real(values))
            counts = weights[:, None] * (has_cells[:, None] | (values == values))
            totals = (values.where(counts != 0, 0) * counts).sum(0)
            pairs = zip(totals, arrays.as_tensor(arrays.real(counts)).sum(0), strict=True)
            sums = _added(sums, dict(zip(names, pairs, strict=True)))
        return Means(sums, self.shown, (), self.device)

    def merge(self, other: "Means") -> "Means":
        """The numbers of both."""
        sums, waiting = _added(self.sums, other.sums), self.waiting + other.waiting
        return Means(sums, self.shown | other.shown, waiting, self.device or other.device)

    def values(self) -> dict[str, float]:
        """The means by name, the loss first. This waits for the device."""
        sums = self.reduced().sums if self.waiting else self.sums
        found = {}
        for name in sorted(self.shown, key=lambda name: (name != "loss", name)):
            total, weight = sums.get(name, (0, 0))
            found[name] = float(total / weight) if weight else math.nan
        return found

    def stored(self) -> dict[str, list[Any]]:
        """By name, the total, its weight and whether it is shown. Nothing may be waiting."""
        return {
            name: [*map(float, self.sums.get(name, (0, 0))), name in self.shown]
            for name in sorted({*self.sums, *self.shown})
        }

    @classmethod
    def loaded(cls, stored: Mapping[str, Any]) -> "Means":
        """What was `stored`."""
        sums = {name: (total, weight) for name, (total, weight, _) in stored.items()}
        return cls(sums, frozenset(name for name, (*_, is_shown) in stored.items() if is_shown))


def _mean(value: Any) -> Tensor:
    tensor = arrays.as_tensor(value)
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).mean()


def _added(first: Sums, second: Sums) -> Sums:
    found = first | second
    for name in first.keys() & second.keys():
        found[name] = first[name][0] + second[name][0], first[name][1] + second[name][1]
    return found


def _stacked(values: Any, device: torch.device | None) -> Tensor:
    if Tensor in map(type, values):
        values = torch.stack([arrays.as_tensor(each, device) for each in values])
    return arrays.as_tensor(values, device)
