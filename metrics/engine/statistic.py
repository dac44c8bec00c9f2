"""The statistic: a description of a summary that can be merged."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.engine.readers import FAULTS, Reader
from lightmeter.metrics.engine.shapes import Layout
from lightmeter.metrics.kernels.checks import known_all

State: TypeAlias = dict[str, Any]

_FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Statistic:
    """What to gather from each batch. Metrics that declare equal statistics share one pass.

    A state is a dict of arrays, lists of arrays and numbers. Arrays have the lanes (tasks within
    groups) on their first axis, and are never changed in place. A state that keeps data, and so
    grows, counts it in its entry "size".
    With no `reader`, `from_batch` is given the batch as the caller passed it.
    """

    reader: Reader | None

    reads_scores: ClassVar[bool] = True  # False: of classes, it needs only which scores highest.
    by_class: ClassVar[bool] = True  # False: batches may differ in their number of classes.
    cellwise: ClassVar[bool] = False  # True: it does not matter which cells share a row.
    # True: a NaN or an infinity in a cell's best score or real target leaves its state not finite.
    shows_non_finite: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "stored_key" not in vars(cls):  # It may gather something else than its parent does.
            cls.stored_key = Statistic.stored_key  # type: ignore[method-assign]
        if "shows_non_finite" not in vars(cls):
            cls.shows_non_finite = False

    def stored_key(self) -> Key:
        """What its state is stored under, beside its reader's key. Equal keys mean equal states."""
        return Key("custom", is_custom=True)

    @property
    def keywords(self) -> Collection[str] | None:
        """The keywords it reads besides `mask` and `sample_weight`; None for all of them."""
        return ()

    @property
    def named_keywords(self) -> Collection[str]:
        """If it reads all keywords, those that it knows by name."""
        return ()

    @property
    def faults(self) -> Mapping[str, str]:
        """The entries of its state that count wrong values, and what to say of each."""
        return {}

    def width(self, layout: Layout) -> int:
        """How many numbers it works on for each cell at once, which decides how cells are split."""
        return 1

    def lane_size(self, layout: Layout) -> int:
        """About how many numbers its state and its formulas take for a lane."""
        return 1

    def from_batch(self, cells: Any) -> State:
        """The state of one batch."""
        raise NotImplementedError

    def merge(self, first: State, second: State) -> State:
        """The state of two disjoint sets of rows together. By default, entries add up."""
        merged = dict(first)
        for name, value in second.items():
            merged[name] = merged[name] + value if name in merged else value
        return merged

    def check_size(self, state: State) -> None:
        """Raise `ValueError` if a state that grows is past its limit."""

    def nbytes(self, state: State) -> int:
        """The bytes of a state that can be `rounded`."""
        return 0

    def rounded(self, state: State, bins: int) -> State:
        """A state that grows, in so many bins instead, if that can be done."""
        return state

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


@dataclass(frozen=True)
class Census(Statistic):
    """What a reader met in its cells: their weight, NaN predictions and wrong values.

    Its summary adds which lanes are `clean` of NaN, and which are also `defined`, by having cells.
    Either is None if all are known to be.
    """

    reads_scores = by_class = False
    cellwise = shows_non_finite = True  # It leaves that to the others, if there are any.

    def stored_key(self) -> Key:
        return Key("census")

    @property
    def faults(self) -> Mapping[str, str]:
        return FAULTS

    def from_batch(self, cells: Any) -> State:
        state = {} if self.reader is None else cells.census
        inputs = cells.inputs if self.reader is None else cells.batch.inputs
        is_double = (dtype := getattr(inputs, "dtype", None)) is torch.float64 or dtype is _FLOAT64
        return state | {"doubles": 1} if is_double else state

    def finish(self, state: State) -> State:
        if self.reader is None:
            return state
        clean = state["nans"] == 0 if "nans" in state else None
        defined = state["support"] > 0 if clean is None else clean & (state["support"] > 0)
        return state | {"clean": clean, "defined": None if known_all(defined) else defined}
