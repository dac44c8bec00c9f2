"""Learning curves: some keys' values at each epoch, and whether they show overfitting."""

import math
from collections.abc import Collection, Iterator
from typing import TypeAlias

from lightmeter.callbacks.monitor.keys import Results
from lightmeter.callbacks.report.chart_data import MAX_LINES, chart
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


def overfitting(history: History, judged: str) -> str:
    """What the first loss shows that was both trained on and validated; by the `judged` loader."""
    losses = (lines for name, lines in history.items() if name.endswith("loss"))
    lines = dict(next((own for own in losses if "train" in own and len(own) > 1), {}))
    if not (train := lines.pop("train", None)):
        return ""
    name = next((each for each in lines if f"{each}/" in judged), next(iter(lines)))
    val, loss = lines[name], f"validation loss{f' of {printable(name)}' * (len(lines) > 1)}"
    if not math.isfinite(last := val[-1][2]):
        return f"The {loss} ended as {last}: training may have diverged."
    if len(val := [point for point in val if math.isfinite(point[2])]) < 3:
        return ""
    epoch, step, lowest = min(val, key=lambda point: point[2])
    if step == val[-1][1]:
        return f"The {loss} was lowest at the very end, so more training may help."
    # A loss below 0 has an offset that says nothing of its size.
    limit = lowest + _RISE * (lowest if lowest > 0 else max(point[2] for point in val) - lowest)
    if last <= limit:
        return f"The {loss} ended near its lowest, so there is no sign of overfitting."
    rise = f"The {loss} rose from {score_text(lowest)} in epoch {epoch:g} to {score_text(last)}"
    if val[-2][2] <= limit:
        return f"{rise}, but only at the last validation, which may be noise."
    # An epoch's training loss is a mean over weights that are older than its validation's.
    if len(since := [point[2] for point in train if point[1] > step]) < 2:
        return f"{rise}, which may be overfitting."
    if not since[-1] < since[0]:
        return f"{rise}, and the training loss did not fall either."
    fall = f"the training loss fell from {score_text(since[0])} to {score_text(since[-1])}"
    return f"{rise} while {fall}: a sign of overfitting."
