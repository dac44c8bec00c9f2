"""The only mutable object: a metric's value over everything it has been given."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightmeter import naming
from lightmeter.metrics import arrays
from lightmeter.metrics.core.collections import as_measure
from lightmeter.metrics.core.head import Path, States, Summaries
from lightmeter.metrics.core.metric import Metric
from lightmeter.metrics.core.plan import Plan
from lightmeter.metrics.storage import matching
from lightmeter.metrics.storage.settings import Settings, either
from lightmeter.metrics.streaming import scores
from lightmeter.metrics.streaming.accumulator import CPU, Accumulator, as_stored, device_of, moved
from lightmeter.metrics.streaming.ranks import exchange


class Running:
    """Accumulates a metric, a stack, several heads, a plain function or a loss over batches.

    `groups` names the integer ids that each batch then passes as `groups`.

    >>> from lightmeter.metrics import BinaryF1
    >>> running = Running(BinaryF1())
    >>> running.update(torch.tensor([1.0, 1.0]), torch.tensor([1, 1]))
    >>> running.update(torch.tensor([1.0, 0.0]), torch.tensor([0, 1]))
    >>> round(running.average, 4)
    0.6667
    """

    def __init__(self, fn: Any, groups: int | Sequence[str] | None = None) -> None:
        self.fn = fn
        self.groups = () if groups is None else naming.labels("groups", groups)
        self.plan = Plan(as_measure(fn).members(), len(self.groups) or None)
        self._accumulators = [Accumulator(head) for head in self.plan.heads]
        self._first_settings = [head.settings() for head in self.plan.heads]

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
        extras = self.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        staged = []
        for accumulator in self._accumulators:
            staged.append(accumulator.stage(inputs, targets, extras))
        for commit, own_inputs, own_targets, own_extras in staged:
            commit(own_inputs, own_targets, own_extras)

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
        extras = self.plan.given(mask, sample_weight, lt_mask, gt_mask, extras)
        value, all_states = self.plan.call(inputs, targets, extras)
        for accumulator, states in zip(self._accumulators, all_states, strict=True):
            if states:
                accumulator.add(states, device_of(states))
        return value

    @property
    def is_empty(self) -> bool:
        """Whether nothing was taken in since the last reset."""
        return all(accumulator.is_empty for accumulator in self._accumulators)

    @property
    def average(self) -> Any:
        """The value so far, as a float or a nested dict of them; 0.0 before any batch."""
        return 0.0 if self.is_empty else self.plan.nested(self.values(whole=True), dict)

    def compute(self) -> Any:
        """The value so far, as tensors on the state's device."""
        if self.is_empty:
            return torch.zeros(())
        all_states = self.states()
        for head, states in zip(self.plan.heads, all_states, strict=True):
            head.raise_faults(states)
        return self.plan.compute(all_states)

    def values(self, whole: bool = False) -> dict[Path, Any]:
        """Each metric's value, by the keys that lead to it. `whole`: this is all of the data."""
        found = {}
        for head, states in zip(self.plan.heads, self.host_states(whole), strict=True):
            found.update(scores.values(head, states))
        return found

    def scores(self) -> dict[Path, scores.Score]:
        """Like `values`, with each one's support and its parts by class, task and group."""
        found = {}
        for head, states in zip(self.plan.heads, self.host_states(True), strict=True):
            found.update(scores.scores(head, states, self.groups))
        return found

    def summaries(self, *path: str) -> tuple[Metric, list[Any]]:
        """The member at these keys, and on the host its census and summaries: none without rows."""
        for head, states in zip(self.plan.heads, self.host_states(), strict=True):
            for member, needs in zip(head.members, head.needs, strict=True):
                if member.path == path:
                    with arrays.quietly():
                        return member.metric, Summaries(head, states)(needs) or []
        raise KeyError(f"There is no member {path}, only {[m.path for m in self.plan.members]}.")

    def reset(self) -> None:
        """Forget everything."""
        for accumulator in self._accumulators:
            accumulator.reset()

    def to(self, device: torch.device | str) -> "Running":
        """Move the state. It also follows the inputs unasked."""
        for accumulator in self._accumulators:
            accumulator.to(torch.empty(0, device=device).device)
        return self

    def merge(self, other: "Running") -> "Running":
        """Take in all that another `Running` of the same metrics has seen."""
        if other.plan is not self.plan and (cause := self._mismatch(other)):
            raise ValueError(
                f"Cannot merge {other!r} into {self!r}: {cause}. Build both alike, or make one "
                "with the other's fresh()."
            )
        for mine, theirs in zip(self._accumulators, other._accumulators, strict=True):
            mine.absorb(theirs.states(), theirs.device)
        return self

    def _mismatch(self, other: "Running") -> str | None:
        if _contents(other.plan) != _contents(self.plan):
            return "they gather different things"
        for head, ours, theirs in zip(
            self.plan.heads, self._settings(), other._settings(), strict=True
        ):
            for key, setting in matching.differences(ours, theirs).items():
                return f"their {head.owners[key].name!r} differ in {setting}"
        return None

    def _settings(self) -> list[dict[str, Settings]]:
        return [
            {key: either(first[key], now) for key, now in head.settings().items()}
            for head, first in zip(self.plan.heads, self._first_settings, strict=True)
        ]

    def fresh(self) -> "Running":
        """An empty `Running` of the same metrics."""
        twin = copy.copy(self)
        twin._accumulators = [Accumulator(head) for head in self.plan.heads]
        return twin

    def synced(self, group: dist.ProcessGroup | None = None, shard: int | None = None) -> "Running":
        """A new `Running` that has seen every rank's rows. All ranks of `group` must call this.

        Ranks that see the same rows, as in tensor parallelism, pass the same `shard`.
        """
        return self.of_shares(exchange(self.share(), group, shard))

    def share(self) -> list[States]:
        """Each head's states as NumPy arrays, in one read from the device."""
        all_states = self.states()
        return all_states if self.is_on_host else arrays.to_host(all_states)

    def of_shares(self, shares: Iterable[list[States]]) -> "Running":
        """A new `Running` of the same metrics, on the host, that holds all of these shares."""
        twin = self.fresh()
        for share in shares:
            twin.add(share)
        return twin

    def add(self, share: list[States]) -> None:
        """Take in the `share` of a `Running` of the same metrics. This one must be on the host."""
        for accumulator, states in zip(self._accumulators, share, strict=True):
            accumulator.absorb(states, accumulator.device)

    @property
    def is_on_host(self) -> bool:
        """Whether the states that were gathered so far are NumPy arrays."""
        return arrays.NUMPY_ON_CPU and {each.device for each in self._accumulators} == {CPU}

    def state_dict(self) -> dict[str, Any]:
        """The state as versioned, plain data that `torch.load(weights_only=True)` accepts."""
        names = [head.name for head in self.plan.heads]
        return {
            "version": matching.STATE_VERSION,
            "heads": dict(zip(names, arrays.map_arrays(as_stored, self.states()), strict=True)),
            "settings": dict(zip(names, self._settings(), strict=True)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state. It warns of a metric that has none, which is NaN until a reset."""
        all_states = matching.matched(state, self.plan.heads, self._settings())
        device = device_of(all_states)
        self.reset()
        for accumulator, states in zip(self._accumulators, all_states, strict=True):
            accumulator.absorb(moved(states, device), device)

    def states(self) -> list[States]:
        """Each head's states, on their device."""
        return [accumulator.states() for accumulator in self._accumulators]

    def host_states(self, whole: bool = False) -> list[States]:
        """Each head's states as NumPy arrays, after raising for any wrong value."""
        all_states = self.share()
        for head, states in zip(self.plan.heads, all_states, strict=True):
            head.raise_faults(states)
            if whole:
                scores.warn_of_signed_labels(head, states)
        return all_states

    def __repr__(self) -> str:
        return f"Running({self.fn!r})"


def _contents(plan: Plan) -> list[tuple[Path, list[str]]]:
    return [(head.route, sorted(head.statistics)) for head in plan.heads]
