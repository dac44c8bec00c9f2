"""A sweep in words and as a table, for its parent run."""

import math
import re
from collections import Counter
from typing import Any

from lightmeter.loggers.headlines import is_of_the_test
from lightmeter.loggers.mlflow.sweeps.ranking import Ranking, Spread

TABLE = "settings.json"
_LONGEST = 5000  # that MLflow's editor takes
_ENDINGS = {"FAILED": "failed", "KILLED": "stopped", "RUNNING": "still running"}


def description(ranking: Ranking, has_ended: bool, lost: int) -> str:
    """Markdown that names the winner and the key that decided, and lists the first settings."""
    key, leader = _code(ranking.key), ranking.leader
    if leader is None:
        return f"{no_winner(key)} {tally(ranking, lost)}"
    score = leader.spread(ranking.key)
    over = f"{spread_text(score)} over {_count(score.runs, 'run')}"
    if ranking.settings[1:]:
        title = "Winner" if has_ended else "Best so far"
        end = "lowest" if ranking.mode == "min" else "highest"
        text = f"**{title}: {_code(leader.name)}**, with the {end} mean of {key}: {over}."
    else:
        text = f"{key} is **{over}**."
    if (missing := len(leader.runs) - score.runs) and has_ended:
        text += f" That leaves out {_count(missing, 'run')} of it without a result."
    text += f" {tally(ranking, lost)}"
    text += " After ± stands the standard deviation." * any(s.runs[1:] for s in ranking.settings)
    keys = shown_keys(ranking)
    text += "\n\n" + _row("Setting", "Runs", *map(_code, keys)) + _row(*[":--"] * (2 + len(keys)))
    for at, setting in enumerate(ranking.settings):
        scores = (spread_text(setting.spread(each)) for each in keys)
        row = _row(
            _code(setting.name) if setting.values else "all",
            runs_text(setting.spread(ranking.key).runs, len(setting.runs)),
            *scores,
        )
        if len(text) + len(row) > _LONGEST - 200 or at == 20:
            break
        text += row
    return f"{text}\nThe artifact {TABLE} has every setting and key."


def table(ranking: Ranking) -> dict[str, Any]:
    """Every setting's mean and standard deviation of every headline, as MLflow keeps tables."""
    varied = list(dict.fromkeys(key for setting in ranking.settings for key in setting.values))
    keys, data = ranking.headlines(), []
    for place, setting in enumerate(ranking.settings, 1):
        numbers = [number for key in keys for number in setting.spread(key)[:2]]
        counts = setting.spread(ranking.key).runs, len(setting.runs)
        finite = (number if math.isfinite(number) else None for number in numbers)
        data.append([place, *map(setting.values.get, varied), *counts, *finite])
    scores = (key + suffix for key in keys for suffix in ("", "_std"))
    return {"columns": ["#", *varied, "scored runs", "all runs", *scores], "data": data}


def shown_keys(ranking: Ranking) -> list[str]:
    """The key that decides, and the test's counterpart or else its first."""
    tested = list(filter(is_of_the_test, ranking.headlines()))
    twin = re.sub("(^|/)val(?=[/_])", r"\1test", ranking.key.removeprefix("best/"), count=1)
    return [ranking.key, *([twin] if twin in tested else tested[:1])]


def no_winner(key: str) -> str:
    """What to say if no setting has a score."""
    return f"No finished run has {key}, so there is no winner. BestMetrics chooses the key."


def tally(ranking: Ranking, lost: int = 0) -> str:
    """How the runs ended."""
    endings = Counter(run.info.status for run in ranking.runs)
    others = "".join(f", {endings[k]} {word}" for k, word in _ENDINGS.items() if endings[k])
    text = f"Of {_count(len(ranking.runs), 'run')}, {endings['FINISHED']} finished{others}."
    return text + f" {_count(lost, 'job')} failed before training, or never started." * bool(lost)


def runs_text(scored: int, runs: int) -> str:
    """How many of a setting's runs count."""
    return str(runs) if scored == runs else f"{scored} of {runs}"


def spread_text(spread: Spread) -> str:
    """The mean, and the standard deviation if there is one."""
    if not spread.runs:
        return "none"
    return f"{spread.mean:.5g}" + f" ± {spread.std:.2g}" * (spread.runs > 1)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _row(*cells: str) -> str:
    """With a wide space after each cell, since MLflow's page leaves none."""
    texts = (cell if cell == ":--" else cell.replace("|", r"\|") + "&emsp;" for cell in cells)
    return f"| {' | '.join(texts)} |\n"


def _code(text: str) -> str:
    """A user's text, which Markdown then shows as it is."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text[:300]}{fence}" if len(fence) == 1 else f"{fence} {text[:300]} {fence}"
