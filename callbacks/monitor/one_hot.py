"""Notices one-hot targets of two classes, which a binary metric would pool as two labels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightmeter.metrics import BinaryMetric
from lightmeter.metrics.snapshot import Member, Name
from lightmeter.metrics.statistics import SUM_TOLERANCE

_ENOUGH_ROWS = 16


class OneHotPairs:
    """Watches the binary heads, for as long as their targets have had two columns."""

    def __init__(self, members: Sequence[Member]) -> None:
        # By head, its rows so far, and whether each summed to 1: a flag on their device.
        self.suspects: dict[Name, tuple[int, Any]] = {
            head: (0, True)
            for head, _, metric in members
            if isinstance(metric, BinaryMetric) and not (metric.multilabel or metric.tasks)
        }

    def note(self, targets: Any) -> None:
        """Take in a step's targets."""
        for head, (rows, is_paired) in list(self.suspects.items()):
            own = targets[head[0]] if head else targets
            if isinstance(own, Tensor) and own.shape[1:2] == (2,):
                sums_to_one = ((own.detach().sum(1) - 1).abs() < SUM_TOLERANCE).all()
                self.suspects[head] = rows + own.numel() // 2, sums_to_one & is_paired
            elif own is not None:
                del self.suspects[head]

    def check(self) -> None:
        """Raise if enough rows have all summed to 1. This waits for the device."""
        for head, (rows, is_paired) in list(self.suspects.items()):
            if not is_paired:
                del self.suspects[head]
            elif rows >= _ENOUGH_ROWS:
                raise ValueError(
                    f"The targets{f' of head {head[0]!r}' if head else ''} have two columns that "
                    "sum to 1, and a binary metric would score both as labels. Pass the positive "
                    "class's alone, `targets[:, 1]`. If they are two labels, use "
                    'kind="multilabel", or multilabel=True.'
                )
