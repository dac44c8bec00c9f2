"""The keys that values are logged under."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightmeter import naming
from lightmeter.callbacks.monitor.ids import Ids
from lightmeter.loggers.replicates import Resampled
from lightmeter.metrics import Direction, Metric, Score
from lightmeter.metrics.bootstrap import Replicates
from lightmeter.metrics.snapshot import Member, Name, Snapshot
from lightmeter.metrics.tuning import Tuning

MAX_UNNAMED_CLASSES = 100
MOVED = "lightmeter/"  # before a key of ours that the module logs too


@dataclass
class Results:
    """One epoch of one stage and dataloader, over all ranks."""

    stage: str
    stem: str  # what its keys start with, such as "val/" or "ema/val/noisy/"
    snapshot: Snapshot
    scores: dict[Name, Score]
    loader: str = "0"
    epoch: int = 0
    headlines: dict[str, float] = field(default_factory=dict)
    breakdowns: dict[str, float] = field(default_factory=dict)  # for the loggers only
    moved: set[str] = field(default_factory=set)  # the headlines that the module logs too
    modules_own: dict[str, float] = field(default_factory=dict)  # all it logged in an evaluation
    ids: dict[Name, Ids] = field(default_factory=dict)  # of each head's worst rows
    resampled: dict[str, Resampled] = field(default_factory=dict)  # by key, if it has intervals
    tunings: dict[Name, Tuning] = field(default_factory=dict)  # by head

    @property
    def members(self) -> list[Member]:
        """The metrics that were measured."""
        return self.snapshot.members


def has_values(snapshot: Snapshot) -> bool:
    """Whether any step gave predictions, a loss or a term."""
    return not snapshot.is_empty or bool(snapshot.means.shown)


def step_values(
    window: Snapshot, means: Mapping[str, float], stem: str, classes: Mapping[Name, Sequence[str]]
) -> dict[str, float]:
    """The values of a window of training batches, whose loss and terms are `means`."""
    values = {f"{stem}{name}_step": value for name, value in means.items()}
    scores = window.scores(parts=False) if window.states else {}
    for head, name, _ in window.members if scores else ():
        key, value, bound = stem + "/".join(name), scores[name].value, scores[name].error_bound
        numbers = (
            [(key, value)]
            if type(value) is float
            else _scalars(key, _by_class(value, classes.get(head)))
        )
        for own, number in numbers:
            values[own + "_step"] = number
        if bound is not None:
            values[key + "_step_error_bound"] = bound
    return values


def epoch_results(
    snapshot: Snapshot,
    means: Mapping[str, float],
    stage: str,
    stem: str,
    classes: Mapping[Name, Sequence[str]],
    all_keys: bool,
    replicates: Mapping[Name, Replicates] = {},
    level: float | None = None,
) -> Results:
    """An epoch's values and their parts. `classes` has the class names of each head."""
    is_scored = stage != "train" or not snapshot.is_empty
    results = Results(stage, stem, snapshot, snapshot.scores() if is_scored else {})
    snapshot.check_doubts(refused_from=8)  # Fewer may lack a 0 by chance.
    results.headlines.update((stem + name, value) for name, value in means.items())
    for head, name, _ in snapshot.members if is_scored else ():
        score, key = results.scores[name], stem + "/".join(name)
        if level and (own := replicates.get(name)):
            score.interval, direction = own.interval(level), direction_of(score.metric)
            mode, values = direction.value if direction else None, own.values.tolist()
            results.resampled[key] = Resampled(score.value, mode, level, own.rows, own.size, values)
        results.headlines.update(_scalars(key, _by_class(score.value, classes.get(head))))
        results.breakdowns.update(_parts(key, score, classes.get(head), all_keys))
        support = stem + "/".join([*head, "support"])
        if score.support is not None:
            results.breakdowns.setdefault(support, score.support)
        for kind, parts in (("task", score.support_by_task), ("group", score.support_by_group)):
            results.breakdowns.update(_scalars(f"{support}_by_{kind}", parts))
    return results


def direction_of(metric: Metric) -> Direction | None:
    """Which way a metric gets better, if one way does."""
    try:
        return metric.direction
    except ValueError:  # a mixture of costs and profits
        return None


def class_names(score: Score, names: Sequence[str] | None) -> Sequence[str]:
    """The names of a score's classes: those given, or else their numbers."""
    count = len(score.by_class)
    if names and count and len(names) != count:
        raise ValueError(f"`classes` has {len(names)} names, but the model scores {count} classes.")
    return names or [str(number) for number in range(count)]


def worst_group(score: Score) -> str | None:
    """The group that scores worst, if any has a score and the metric has a direction."""
    groups = {k: v for k, v in score.by_group.items() if isinstance(v, float) and not math.isnan(v)}
    if not groups or not (direction := direction_of(score.metric)):
        return None
    return (min if direction is Direction.MAXIMIZE else max)(groups, key=groups.__getitem__)


def _parts(
    key: str, score: Score, classes: Sequence[str] | None, all_keys: bool
) -> Iterator[tuple[str, float]]:
    if score.interval:
        yield from zip((f"{key}_ci_low", f"{key}_ci_high"), score.interval, strict=True)
    yield from _scalars(f"{key}_error_bound", score.error_bound)
    if score.by_class and (classes or len(score.by_class) <= MAX_UNNAMED_CLASSES):
        named = dict(zip(class_names(score, classes), score.by_class, strict=True))
        if all_keys or not score.metric.is_built_in:
            yield from _scalars(f"{key}_by_class", named)
    yield from _scalars(f"{key}_by_quantile", score.by_quantile)
    yield from _scalars(f"{key}_by_task", score.by_task)
    yield from _scalars(f"{key}_by_group", score.by_group)
    if score.metric.is_count:
        return
    for kind, parts in (("classes", score.by_class), ("tasks", score.by_task.values())):
        if (scored := sum(not math.isnan(part) for part in parts)) < len(parts):
            yield f"{key}_scored_{kind}", float(scored)
    if score.by_group and direction_of(score.metric):
        name = worst_group(score)
        yield f"{key}_worst_group", math.nan if name is None else score.by_group[name]


def _by_class(value: Any, names: Sequence[str] | None) -> Any:
    """A value with its classes named. A detector's lists the `classes` that it has values for."""
    if isinstance(value, list) and names and len(value) == len(names):
        return dict(zip(names, value, strict=True)) if type(value[0]) is float else value
    if not (isinstance(value, Mapping) and isinstance(value.get("classes"), list | float)):
        return value
    numbers = [int(number) for number in naming.as_list(value["classes"])]
    labels = [names[n] if names and 0 <= n < len(names) else str(n) for n in numbers]
    found = {key: part for key, part in value.items() if key != "classes"}
    for key in [key for key in found if key.endswith("_per_class")]:
        parts = naming.as_list(found.pop(key))
        is_listed = len(parts) == len(labels) and parts != [-1]  # -1: it was not asked for.
        if is_listed and (names or len(labels) <= MAX_UNNAMED_CLASSES):
            found[key] = dict(zip(labels, parts, strict=True))
    return found


def _scalars(key: str, value: Any) -> Iterator[tuple[str, float]]:
    """The numbers in a value. A matrix is for reports, not for charts."""
    if isinstance(value, float | int):
        yield key, float(value)
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from _scalars(f"{key}/{name}", part)
    elif isinstance(value, list) and len(value) <= MAX_UNNAMED_CLASSES:
        yield from (
            (f"{key}/{at}", part) for at, part in enumerate(value) if isinstance(part, float)
        )
