"""Two runs, metric by metric. Their replicates drew the same rows, so shared luck cancels."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lightmeter.comparison.runs import Runs, narrowed
from lightmeter.loggers.headlines import is_headline, is_of_the_test
from lightmeter.loggers.replicates import Resampled

_ROUNDING = 1e-6  # The same weights may differ by so much on another device or batch size.
_FEWEST_ROWS = 20  # With fewer, a bootstrap is too sure of itself.


class Difference(NamedTuple):
    """One metric in two runs. Unless the runs can be paired, it has no interval and no verdict.

    Attributes:
        a: The value in run A.
        b: The value in run B.
        difference: The value in B minus the value in A.
        low: The lower end of the difference's confidence interval.
        high: The upper end of that interval.
        verdict: Whether B is clearly "better" or "worse" than A, or it is "unclear".
    """

    a: float
    b: float
    difference: float
    low: float | None = None
    high: float | None = None
    verdict: Literal["better", "worse", "unclear"] | None = None


@dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    Attributes:
        a: The name of run A.
        b: The name of run B.
        level: The confidence level of the intervals, or None if there are none.
        metrics: The difference in each metric, by its key.
        params: The params that differ, each with its value in A and in B.
        notes: Sentences that say why a metric has no verdict.
    """

    a: str
    b: str
    level: float | None
    metrics: dict[str, Difference]
    params: dict[str, tuple[str | None, str | None]]
    notes: list[str]


def compare(
    a: str,
    b: str,
    metrics: str | Iterable[str] | None = None,
    *,
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> Comparison:
    """Say for each test metric whether run `b` is clearly better or worse than run `a`.

    It is a paired bootstrap: both runs are scored on the same resamples of the test rows. So both
    must have been tested on the same rows, with the monitor's `intervals` set and lightmeter's
    `MLflowLogger`. Otherwise the differences come without a verdict.

    Args:
        a: The id or name of the run to compare against.
        b: The id or name of the run to judge.
        metrics: The metrics to compare, as keys ("test/f1"), their last parts ("f1") or patterns.
            By default, all test metrics that both runs have are compared.
        tracking_uri: The address of MLflow's server or database. The default is
            `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working folder.
        experiment: The experiment in which to look for a run's name. By default all are searched.

    Returns:
        The difference in each metric, with its confidence interval and verdict.
    """
    with Runs.at(tracking_uri, experiment) as store:
        runs = store.find(str(a)), store.find(str(b))
        keys = narrowed(_shared_keys(*runs), metrics)
        values = [store.latest(run, keys) for run in runs]
        first, second = map(_of_latest_test, values, map(store.replicates, runs))
    paired = [key for key in keys if key in first and key in second]
    level = max((each[key].level for key in paired for each in (first, second)), default=None)
    found, unjudged = {}, defaultdict(list)
    for key in keys:
        x, y = (own[key] for own in values)
        found[key] = Difference(x, y, y - x)
        if level and key in paired and first[key].rows == second[key].rows:
            found[key] = difference(first[key], second[key], level)
        if found[key].verdict is None:
            unjudged[_why_not(key, first, second)].append(key)
    notes = [
        f"{'There is no verdict' if own == keys else 'No verdict on ' + ', '.join(own)}: {reason}"
        for reason, own in unjudged.items()
    ]
    old, new = (run.data.params for run in runs)
    params = {k: (old.get(k), new.get(k)) for k in sorted(old | new) if old.get(k) != new.get(k)}
    return Comparison(runs[0].info.run_name, runs[1].info.run_name, level, found, params, notes)


def difference(a: Resampled, b: Resampled, level: float) -> Difference:
    """The percentile interval of the paired replicates' differences, and what it says of `b`."""
    gains = np.array([y - x for x, y in zip(a.replicates, b.replicates, strict=False)])
    gains, plain = gains[~np.isnan(gains)], Difference(a.value, b.value, b.value - a.value)
    worst = (math.inf if a.mode == "min" else -math.inf) if a.mode else math.nan
    has_failed = [math.isnan(each.value) or each.value == worst for each in (a, b)]
    if has_failed[0] != has_failed[1]:  # A model that has diverged must not pass a check.
        return plain._replace(verdict="worse" if has_failed[1] else "better")
    if not len(gains) or math.isnan(plain.difference):
        return plain
    tails = [(1 - level) / 2, (1 + level) / 2]
    low, high = map(float, np.quantile(gains, tails, method="nearest"))
    if a.mode is None or a.mode != b.mode:
        return plain._replace(low=low, high=high)
    margin = _ROUNDING * min(abs(a.value), abs(b.value))
    if (low <= margin and high >= -margin) or a.size < _FEWEST_ROWS:
        return plain._replace(low=low, high=high, verdict="unclear")
    is_better = (low > 0) == (a.mode == "max")
    return plain._replace(low=low, high=high, verdict="better" if is_better else "worse")


def _shared_keys(*runs: Any) -> list[str]:
    first, second = (
        {key for key in run.data.metrics if is_of_the_test(key) and is_headline(key)}
        for run in runs
    )
    for run, own in zip(runs, (first, second), strict=True):
        if not own:
            raise ValueError(
                f"The run {run.info.run_name!r} has no test values. Test it first, or send what "
                "is left of it with `lightmeter sync`."
            )
    if not first & second:
        raise ValueError(f"The tests have no key in common: {sorted(first)} and {sorted(second)}.")
    return sorted(first & second)


def _of_latest_test(
    shown: dict[str, float], stored: Iterable[tuple[str, Resampled]]
) -> dict[str, Resampled]:
    """A run may have been tested several times. Its values show which replicates are theirs."""
    return {
        key: each
        for key, each in stored
        if key in shown and np.isclose(each.value, shown[key], 2e-7, 0, equal_nan=True)
    }


def _why_not(key: str, first: dict[str, Resampled], second: dict[str, Resampled]) -> str:
    if lacking := [name for name, own in (("A", first), ("B", second)) if not own]:
        were = "were" if lacking[1:] else "was"
        return (
            f"{' and '.join(lacking)} {were} tested without intervals. Test again with the "
            "monitor's intervals=0.95, and lightmeter's MLflowLogger."
        )
    if key not in first or key not in second:
        return "only a monitor's built-in metrics have intervals."
    if first[key].rows != second[key].rows:
        return (
            "the runs were tested on different rows, since their ids, targets or weights differ. "
            "If only the order differs, have test_step return each row's `ids`."
        )
    is_defined = not math.isnan(first[key].value - second[key].value)
    return "neither way is known to be better." if is_defined else "a value is undefined."
