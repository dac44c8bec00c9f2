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
    """One setting: what varied, how many of its runs count, and their scores by key."""

    setting: dict[str, str]
    scored: int
    runs: int
    metrics: dict[str, Mean]


@dataclass(frozen=True)
class Standings:
    """What `rank` found. `places` has the best first, by the mean of `key`."""

    name: str
    key: str
    mode: str
    places: list[Place]
    shown: list[str]  # the keys that were asked for, or else the test's counterpart of `key`
    notes: list[str]


def rank(
    parent: str,
    metrics: str | Iterable[str] | None = None,
    *,
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> Standings:
    """Rank the settings of the sweep with this parent, by validation.

    It takes the options of `compare`. `metrics` chooses what is listed, and never what decides.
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
