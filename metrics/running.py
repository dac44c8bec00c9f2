"""A metric's value over everything it has been given."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightmeter.metrics.metric import call
from lightmeter.metrics.ranks import Ranks
from lightmeter.metrics.results import Score
from lightmeter.metrics.snapshot import Name, Snapshot
from lightmeter.metrics.stacks import MetricLike, as_measure


class Running:
    """Accumulates a metric over batches.

    A built-in metric gives its value over all the rows seen. A plain function or a loss gives the
    mean of its batch values, weighted by rows.

    Shapes:
        Each batch has the inputs and targets that `fn` takes. With groups, it also passes `groups`,
        an integer id for each row (N,), where -1 is in no group.

    Args:
        fn: What to accumulate: a `MetricStack`, a `MultiHeadMetric`, a metric, a registered name, a
            function, a loss or a torchmetrics object.
        groups: A count or names of subsets of the data, to score each of them too.

    Example:
        >>> from lightmeter.metrics import BinaryF1
        >>> running = Running(BinaryF1())
        >>> running.update(torch.tensor([1.0, 1.0]), torch.tensor([1, 1]))
        >>> running.update(torch.tensor([1.0, 0.0]), torch.tensor([0, 1]))
        >>> round(running.average, 4)
        0.6667
    """

    def __init__(self, fn: MetricLike, groups: int | Sequence[str] | None = None) -> None:
        self.fn: Any = fn
        self._snapshot = Snapshot.empty(as_measure(fn).members(), groups)

    @property
    def groups(self) -> tuple[str, ...]:
        """The names of the groups."""
        return self._snapshot.plan.groups

    def update(
        self,
        inputs: Any,
        targets: Any,
        mask: Any = None,
        sample_weight: Any = None,
        lt_mask: Any = None,
        gt_mask: Any = None,
        **extras: Any,
    ) -> None:
        """Take in a batch, without waiting for its device. A wrong shape raises at once."""
        if extras or not mask is sample_weight is lt_mask is gt_mask is None:
            extras = self._snapshot.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        self._snapshot = self._snapshot.updated(inputs, targets, extras)

    def __call__(
        self,
        inputs: Any,
        targets: Any,
        mask: Any = None,
        sample_weight: Any = None,
        lt_mask: Any = None,
        gt_mask: Any = None,
        **extras: Any,
    ) -> Any:
        """Take in a batch and return its own value. A loss keeps its gradient."""
        extras = self._snapshot.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        value, batch = call(self._snapshot, inputs, targets, extras, is_kept=True)
        self._snapshot = self._snapshot.merge(batch)
        return value

    def snapshot(self) -> Snapshot:
        """All that was taken in so far, as a value that later batches do not change."""
        found = self._snapshot = self._snapshot.reduced()
        return found

    @property
    def average(self) -> Any:
        """The value so far, as a float or a nested dict of them; 0.0 before any batch."""
        if self._snapshot.is_empty:
            return 0.0
        values = {name: score.value for name, score in self.scores(parts=False).items()}
        return self._snapshot.plan.nested(values, dict)

    def compute(self) -> Any:
        """The value so far, as tensors on the state's device."""
        (snapshot := self.snapshot()).check()
        return torch.zeros(()) if snapshot.is_empty else snapshot.compute()

    def scores(self, parts: bool = True) -> dict[Name, Score]:
        """By the keys that lead to each metric, its value, support and parts."""
        scores = (snapshot := self.snapshot()).scores(parts)
        snapshot.check_doubts()
        return scores

    def reset(self) -> None:
        """Forget everything."""
        self._snapshot = self._snapshot.emptied()

    def to(self, device: torch.device | str) -> "Running":
        """Move the state. It also follows the inputs to an accelerator unasked."""
        self._snapshot = self._snapshot.to(torch.empty(0, device=device).device)
        return self

    def merge(self, other: "Running") -> "Running":
        """Take in all that another `Running` of the same metrics has seen."""
        self._snapshot = self._snapshot.merge(other.snapshot())
        return self

    def fresh(self) -> "Running":
        """An empty `Running` of the same metrics."""
        twin = copy.copy(self)
        twin.reset()
        return twin

    def synced(self, group: dist.ProcessGroup | None = None, shard: int | None = None) -> "Running":
        """A new `Running` that has seen every rank's rows. All ranks of `group` must call this.

        Ranks that see the same rows, as in tensor parallelism, pass the same `shard`.
        """
        twin = copy.copy(self)
        (twin._snapshot,) = Ranks.of(group, shard).merged([self.snapshot()])
        return twin

    def state_dict(self) -> dict[str, Any]:
        """The state as versioned, plain data that `torch.load(weights_only=True)` accepts."""
        return self.snapshot().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. It warns of a metric that has none, which is NaN until a reset."""
        self._snapshot = self._snapshot.loaded(state)

    def __repr__(self) -> str:
        return f"Running({self.fn!r})"
