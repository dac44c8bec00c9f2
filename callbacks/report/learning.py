"""Learning curves: some keys' values at each epoch, and whether they show overfitting."""

import math
from collections.abc import Collection, Iterator
from typing import TypeAlias

from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.report.charts import MAX_LINES, chart
from lightmeter.callbacks.report.findings import Chart, printable, score_text

# By a curve's name and then its line's, such as "loss" and "val": the epoch, step and value.
History: TypeAlias = dict[str, dict[str, list[list[float]]]]

_MOST_CURVES, _MOST_POINTS = 8, 400
_RISE = 0.05  # of the lowest loss


def add(
    history: History, results: Results, prefix: str, step: int, judged: Collection[str]
) -> None:
    """Add an epoch's loss, the keys that are `judged`, and each head's first metric."""
    firsts = {member.head: "/".join(member.name) for member in reversed(results.members)}
    keys = [results.stem + name for name in ("loss", *reversed(firsts.values()))]
    keys[1:1] = [k for key in judged for k in (key, key.replace("val", "train", 1))]
    values, line = results.headlines | results.modules_own, results.stem.removeprefix(prefix)[:-1]
    for key in dict.fromkeys(key for key in keys if key in values):
        name = prefix + key.removeprefix(results.stem) if key.startswith(results.stem) else key
        if name in history or len(history) < _MOST_CURVES:
            points = history.setdefault(name, {}).setdefault(line, [])
            points[:] = [each for each in points if each[1] < step]  # A resumed run repeats some.
            points.append([results.epoch, step, values[key]])
            if len(points) > _MOST_POINTS:
                points[:] = _thinned(points)


def _thinned(points: list[list[float]]) -> list[list[float]]:
    """Evenly spaced in steps, with the lowest, the highest and the last."""
    gap = (points[-1][1] - points[0][1]) / (_MOST_POINTS // 2)
    kept = {(each[1] - points[0][1]) // gap: each for each in reversed(points)}
    ends = (pick(points, key=lambda each: each[2]) for pick in (min, max))
    return sorted({each[1]: each for each in (*kept.values(), *ends, points[-1])}.values())


def charts(history: History, best: tuple[int, int] | None) -> Iterator[Chart]:
    """Training and validation together. `best` is the best epoch and its step."""
    for name, every in history.items():
        lines = dict(list(every.items())[:MAX_LINES])
        if max(map(len, lines.values())) < 2:
            continue
        by_step = any(len({point[0] for point in own}) < len(own) for own in lines.values())
        data = [[[p[by_step] for p in own], [p[2] for p in own]] for own in lines.values()]
        guides = [[best[by_step], 0.0, best[by_step], 1.0]] if best else []
        axes, note = ["Step" if by_step else "Epoch", ""], "Dashed: the best." * bool(best)
        yield chart(
            name, printable(name), "epochs", axes, data, dict(enumerate(lines)), note, guides
        )


def overfitting(history: History) -> str:
    """What the first loss that was both trained on and validated shows."""
    losses = (lines for name, lines in history.items() if name.endswith("loss"))
    lines = next((own for own in losses if "train" in own and len(own) > 1), {})
    val = next((_finite(own) for name, own in lines.items() if name != "train"), [])
    if len(val) < 3 or not (train := _finite(lines["train"])):
        return ""
    (epoch, step, lowest), last = min(val, key=lambda point: point[2]), val[-1][2]
    if step == val[-1][1]:
        return "The validation loss was lowest at the very end, so more training may help."
    # An epoch's training loss is a mean over weights that are older than its validation's.
    then = next((point for point in train[:-1] if point[1] > step), train[max(len(train) - 2, 0)])[
        2
    ]
    if min(point[2] for point in val[-2:] if point[1] > step) <= lowest + _RISE * abs(lowest):
        return "The validation loss ended near its lowest, so there is no sign of overfitting."
    rise = f"After epoch {epoch:g}, the validation loss rose from {score_text(lowest)}"
    rise += f" to {score_text(last)}"
    if train[-1][2] >= then:
        return f"{rise}, and the training loss did not fall either."
    fall = f"the training loss fell from {score_text(then)} to {score_text(train[-1][2])}"
    return f"{rise} while {fall}: a sign of overfitting."


def _finite(points: list[list[float]]) -> list[list[float]]:
    return [point for point in points if math.isfinite(point[2])]
