"""A sweep's settings in order, each with an interval over its repeats."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightmeter.comparison.runs import Runs, narrowed
from lightmeter.loggers.mlflow.sweeps import description
from lightmeter.loggers.mlflow.sweeps.ranking import Ranking, Spread

LEVEL = 0.95


class Mean(NamedTuple):
    """A key's mean over some runs, their standard deviation, and Student's interval of the mean."""

    mean: float
    std: float
    low: float
    high: float
    runs: int


class Place(NamedTuple):
    """How one setting of a sweep did.

    Attributes:
        setting: The values of the config keys that the sweep varied.
        scored: How many of its runs have a score that counts.
        runs: How many runs it has.
        metrics: For each key, the `mean` and `std` over the runs, the ends `low` and `high` of
            the mean's 95% interval by Student's t, and the number of `runs`.
    """

    setting: dict[str, str]
    scored: int
    runs: int
    metrics: dict[str, Mean]


@dataclass(frozen=True)
class Standings:
    """What `rank` found.

    Attributes:
        name: The name of the sweep's parent run.
        key: The key by whose mean the settings are ranked.
        mode: Whether its lowest value is best ("min") or its highest ("max").
        places: The settings, with the best first.
        shown: The keys to display. They are those that were asked for, or else include the
            test's counterpart of `key`.
        notes: Sentences that say how many runs count, and why a winner or intervals are missing.
    """

    name: str
    key: str
    mode: str
    places: list[Place]
    shown: list[str]
    notes: list[str]


def rank(
    parent: str,
    metrics: str | Iterable[str] | None = None,
    *,
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> Standings:
    """Rank the settings of a sweep by their mean validation score.

    A setting is one choice of hyperparameters. Runs that differ only in their seed or fold are
    repeats of one setting, and give its mean a confidence interval.

    Args:
        parent: The id or name of the run under which the sweep's runs are grouped.
        metrics: The metrics to list, as keys, their last parts or patterns. They never change
            the order.
        tracking_uri: The address of MLflow's server or database. The default is
            `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the working folder.
        experiment: The experiment in which to look for a run's name. By default all are searched.

    Returns:
        The settings in order, each with its scores.
    """
    with Runs.at(tracking_uri, experiment) as store:
        run = store.find(str(parent))
        ranking = Ranking(store.children(run))
    if not ranking.runs:
        raise ValueError(
            f"{run.info.run_name!r} has no runs under it. Give a sweep's parent, or two runs."
        )
    keys = list(dict.fromkeys([ranking.key, *narrowed(ranking.headlines(), metrics)]))
    places = [
        Place(
            s.values,
            s.spread(ranking.key).runs,
            len(s.runs),
            {key: _mean(s.spread(key)) for key in keys},
        )
        for s in ranking.settings
    ]
    notes = [description.tally(ranking)]
    if ranking.leader is None:
        notes.append(description.no_winner(ranking.key))
    elif all(each.runs == 1 for each in places):
        notes.append("With one run of each setting there are no intervals. Sweep over `seed` too.")
    shown = keys if metrics else description.shown_keys(ranking)
    return Standings(run.info.run_name, ranking.key, ranking.mode, places, shown, notes)


def _mean(spread: Spread) -> Mean:
    from scipy.special import stdtrit  # which two runs do not need

    mean, std, runs = spread
    half = float(stdtrit(runs - 1, (1 + LEVEL) / 2)) * std / math.sqrt(runs or 1)
    return Mean(mean, std, mean - half, mean + half, runs)
