"""The statistic: a description of a summary that can be merged."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from lightmeter.metrics.reading.readers import Reader
from lightmeter.metrics.storage.keys import Key

State: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Statistic:
    """What to gather from each batch. Metrics that declare equal statistics share one pass.

    A state is a dict of arrays, lists of arrays and numbers. Arrays have the lanes (tasks within
    groups) on their first axis, or are scalars for a lone lane, and are never changed in place.
    With no `reader`, `from_batch` is given the batch as the caller passed it.
    """

    reader: Reader | None

    reads_scores: ClassVar[bool] = True  # False: of classes, it needs only which scores highest.
    cellwise: ClassVar[bool] = False  # True: it does not matter which cells share a row.

    def __init_subclass__(cls) -> None:
        if "stored_key" not in vars(cls):  # It may gather something else than its parent does.
            cls.stored_key = Statistic.stored_key  # type: ignore[method-assign]

    def stored_key(self) -> Key:
        """What its state is stored under, beside its reader's key. Equal keys mean equal states."""
        return Key("custom", is_custom=True)

    @property
    def keywords(self) -> Collection[str] | None:
        """The keywords it reads besides `mask` and `sample_weight`; None for all of them."""
        return ()

    @property
    def faults(self) -> Mapping[str, str]:
        """The entries of its state that count wrong values, and what to say of each."""
        return {}

    def from_batch(self, cells: Any) -> State:
        """The state of one batch."""
        raise NotImplementedError

    def merge(self, first: State, second: State) -> State:
        """The state of two disjoint sets of rows together. By default, entries add up."""
        return add(first, second)

    def reweighted(self, state: State, weights: Any) -> State:
        """From a host state by group, one by row of `weights`, which weights every group anew.

        This default is right wherever `merge` adds.
        """

        def mix(lanes: Any) -> Any:
            by_group = lanes.reshape(weights.shape[1], -1)
            return (weights @ by_group).reshape(-1, *lanes.shape[1:])

        return {k: mix(v) if getattr(v, "ndim", 0) else v for k, v in state.items()}

    def resampler(self, state: State) -> Callable[[Any], Any]:
        """From any `weights` to the summary of the `reweighted` state. It may prepare for many."""
        return lambda weights: self.finish(self.reweighted(state, weights))

    def finish(self, state: State) -> Any:
        """The summary that formulas are given. Work done here is shared by all of them."""
        return state


def add(first: State, second: State) -> State:
    """Entry by entry sums; a missing entry is 0."""
    merged = dict(first)
    for name, value in second.items():
        merged[name] = merged[name] + value if name in merged else value
    return merged
