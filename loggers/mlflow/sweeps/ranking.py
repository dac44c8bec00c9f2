"""A sweep's settings, best first, from what the store has of its runs."""

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightmeter.loggers.headlines import is_headline, is_of_the_test, stage_of
from lightmeter.loggers.mlflow import tags

VERSION = 1
REPEATS = ("seed", "fold")


class Trial(NamedTuple):
    """What a child says of itself, in a tag."""

    key: str = "val/loss"  # by which runs are judged
    mode: str = "min"
    repeats: Sequence[str] = REPEATS
    varied: Mapping[str, str] | None = None  # its overrides; without them, its params count
    job: int | None = None
    jobs: int = 0  # that the sweep will start, if that is known and its end will be told

    def encode(self) -> str:
        """The tag's text."""
        return json.dumps({"version": VERSION, **self._asdict()})

    @classmethod
    def of(cls, run: Any) -> "Trial":
        """That of a run, which may have been nested by other means."""
        stored = json.loads(run.data.tags.get(tags.TRIAL, "{}"))
        return cls(**{name: stored[name] for name in cls._fields if name in stored})


class Spread(NamedTuple):
    """A key's values over a setting's runs."""

    mean: float
    std: float  # of the sample; NaN for one run
    runs: int


@dataclass
class Setting:
    """The runs that differ in nothing but their seed or fold."""

    values: dict[str, str]  # of what varied
    runs: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())

    @property
    def finished(self) -> list[Any]:
        """The runs that count. One that stopped early would be judged by half a training."""
        return [run for run in self.runs if run.info.status == "FINISHED"]

    def spread(self, key: str) -> Spread:
        """Over the finished runs that have the key."""
        values = [unclamped(r.data.metrics[key]) for r in self.finished if key in r.data.metrics]
        mean = sum(values) / len(values) if values else math.nan
        squares = sum((value - mean) * (value - mean) for value in values)
        std = math.sqrt(squares / (len(values) - 1)) if values[1:] else math.nan
        return Spread(mean, std, len(values))

    def params(self) -> dict[str, str]:
        """Those that all of its finished runs have alike."""
        first, *others = (run.data.params for run in self.finished)
        return {k: v for k, v in first.items() if all(own.get(k) == v for own in others)}


class Ranking:
    """Settings in the order of their mean of `key`, which is never the test's."""

    def __init__(self, runs: Sequence[Any]) -> None:
        self.runs = sorted(runs, key=lambda run: (run.info.start_time or 0, run.info.run_id))
        trials = list(map(Trial.of, self.runs))
        scored = [t for t, run in zip(trials, self.runs, strict=True) if t.key in run.data.metrics]
        judges = Counter((each.key, each.mode) for each in scored or trials or [Trial()])
        (self.key, self.mode), _ = judges.most_common(1)[0]
        values = [
            run.data.params if trial.varied is None else trial.varied
            for trial, run in zip(trials, self.runs, strict=True)
        ]
        varied = _varied(values, {name for each in trials for name in each.repeats})
        found: dict[tuple[Any, ...], Setting] = {}
        for run, own in zip(self.runs, values, strict=True):
            setting = Setting({key: own.get(key, "unset") for key in varied})
            found.setdefault(tuple(setting.values.items()), setting).runs.append(run)
        self.settings = sorted(found.values(), key=self._place)

    def _place(self, setting: Setting) -> tuple[bool, float]:
        mean = setting.spread(self.key).mean
        return (True, 0) if math.isnan(mean) else (False, mean if self.mode == "min" else -mean)

    @property
    def leader(self) -> Setting | None:
        """The best setting, if any has a score."""
        return next((each for each in self.settings[:1] if not self._place(each)[0]), None)

    def headlines(self) -> list[str]:
        """The key that decides, then the test's, then the best epoch's or else validation's."""
        keys = sorted(filter(is_headline, {key for run in self.runs for key in run.data.metrics}))
        is_best = "best/" in self.key
        others = (k for k in keys if ("best/" in k if is_best else stage_of(k) == "val"))
        rest = [*filter(is_of_the_test, keys), *others]
        return list(dict.fromkeys([self.key, *rest]))


def unclamped(value: float) -> float:
    """SQL stores hold an infinity as the largest float."""
    return value * math.inf if abs(value) == sys.float_info.max else value


def is_repeat(key: str, repeats: Collection[str]) -> bool:
    """Whether a key, or its last part, is among the names of what only repeats a setting."""
    parts = re.split("[./]", key.lower())
    names = (re.split("[./]", name.lower()) for name in repeats)
    return any(parts[-len(name) :] == name for name in names)


def _varied(values: Sequence[Mapping[str, str]], repeats: Collection[str]) -> list[str]:
    """The keys that tell settings apart. Where a run is logged, and by what name, does not."""
    keys = dict.fromkeys(key for own in values for key in own)
    free = (key for key in keys if not (is_repeat(key, repeats) or key.startswith("logger/")))
    return [key for key in free if len({own.get(key) for own in values}) > 1]
