"""`lightmeter compare`: what it prints, and its exit code."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

from lightmeter.comparison.pairs import Comparison, compare
from lightmeter.comparison.settings import LEVEL, Mean, Standings, rank
from lightmeter.loggers.mlflow.sweeps.description import runs_text

_LONGEST_PARAM = 40


def run(options: Namespace) -> int:
    """Returns 1 for a B that is worse, if that was asked, and 2 if there is no answer."""
    where = {"tracking_uri": options.tracking_uri, "experiment": options.experiment}
    found: Comparison | Standings
    try:
        if options.b is not None:
            found = compare(options.a, options.b, options.metric, **where)
        elif options.fail_if_worse:
            raise ValueError("--fail-if-worse needs two runs.")
        else:
            found = rank(options.a, options.metric, **where)
    except (ValueError, ConnectionError) as error:
        print(error, file=sys.stderr)
        return 2
    if options.json:
        print(
            json.dumps(_as_json(found.metrics if isinstance(found, Comparison) else found.places))
        )
    else:
        print(*(_pair(found) if isinstance(found, Comparison) else _sweep(found)), sep="\n")
    for note in found.notes:
        print(_printable(note), file=sys.stderr if options.json else sys.stdout)
    if not (options.fail_if_worse and isinstance(found, Comparison)):
        return 0
    verdicts = {each.verdict for each in found.metrics.values()}
    return 1 if "worse" in verdicts else 2 if verdicts == {None} else 0


def _pair(found: Comparison) -> Iterable[str]:
    yield _printable(f"A: {found.a}")
    yield _printable(f"B: {found.b}")
    rows = [["metric", "A", "B", "B - A", f"{100 * (found.level or LEVEL):g}% interval", "B is"]]
    for key, (a, b, gain, low, high, verdict) in found.metrics.items():
        interval = "" if low is None else f"{low:+.3g} to {high:+.3g}"
        rows.append([key, f"{a:.5g}", f"{b:.5g}", f"{gain:+.3g}", interval, verdict or ""])
    is_paired = any(row[4] for row in rows[1:])
    yield from _table([row if is_paired else row[:4] for row in rows])
    if found.params:
        params = [[key, *map(_param, values)] for key, values in found.params.items()]
        yield from _table([["param", "A", "B"], *params])
    yield ""


def _sweep(found: Standings) -> Iterable[str]:
    end = "lowest" if found.mode == "min" else "highest"
    yield _printable(f"{found.name}, from the {end} mean of {found.key}")
    rows = [["setting", "runs", *found.shown]]
    for setting, scored, runs, metrics in found.places:
        name = " ".join(f"{key}={value}" for key, value in setting.items()) or "all"
        rows.append([name, runs_text(scored, runs), *(_mean(metrics[key]) for key in found.shown)])
    yield from _table(rows)
    yield ""
    if any(each.scored > 1 for each in found.places):
        yield f"In brackets is the {100 * LEVEL:g}% interval of the mean over the runs."


def _mean(own: Mean) -> str:
    interval = f" ({own.low:.4g} to {own.high:.4g})" * (own.runs > 1)
    return f"{own.mean:.5g}{interval}" if own.runs else ""


def _param(value: str | None) -> str:
    text = "not set" if value is None else value
    half = _LONGEST_PARAM // 2
    return text if len(text) <= _LONGEST_PARAM else f"{text[: half - 3]}...{text[-half:]}"


def _table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """Never wrapped or cut to the terminal's width, so that it can be pasted and searched."""
    cells = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _as_json(value: Any) -> Any:
    """JSON has no NaN."""
    if hasattr(value, "_asdict") or isinstance(value, dict):
        items = value if isinstance(value, dict) else value._asdict()
        return {key: _as_json(item) for key, item in items.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
