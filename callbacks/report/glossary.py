"""A line for each term that a report uses."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

from lightmeter.callbacks.report.findings import Findings

# By a metric's alias, where its docstring is a formula or does not say what its values mean.
_METRICS = {
    "precision": "Of the rows that were predicted as a class, the share that truly are.",
    "recall": "Of the rows that truly are of a class, the share that were found.",
    "specificity": "Of the rows that are not of a class, the share that were rightly passed over.",
    "negative_predictive_value": "Of the rows that were passed over, the share that rightly were.",
    "f1": "The harmonic mean of precision and recall: 1 if nothing is missed or wrongly found.",
    "jaccard": "What is both true and predicted, as a share of what is either.",
    "roc": "The chance that a positive row scores above a negative one. Guessing gets 0.5.",
    "r2": "1 is perfect, 0 is as good as always predicting the mean, and less is worse than that.",
    "spearman_corr_coef": "How well the predictions order the rows, from -1 to 1.",
    "perplexity": "Among how many equally likely tokens the model is, in effect, guessing.",
    "bounded-rmse": "The root of the mean squared error. A bound that is kept is no error.",
    "bounded-mae": "The mean absolute error. A bound that is kept is no error.",
    "cost": "The expected cost of a row, if each is acted on with the model's probability.",
    "decision_cost": "The mean cost of a row, if all above the cut-off are acted on.",
    "savings": "The share of a baseline's cost that the model saves. By default, the baseline is "
    "the cheaper of acting on everybody and on nobody. Below 0, the model costs more.",
}
_TERMS = {
    "support": "How many targets were scored, or their total weight.",
    "constant guess": "What the best prediction that is the same for every row would score.",
    "interval": "Where the value would likely fall on another test set of this size.",
    "not judged": "Some constant prediction is always perfect at this metric.",
    "tuned": "At the cut-off that was chosen on validation data.",
    "skill": "How far a task has come from the constant guess (0) to a perfect score (1).",
}


def about(metric: Any) -> str:
    """What a built-in metric measures."""
    if not (metric.is_built_in and metric.has_lanes):
        return ""
    names = (re.sub("^(binary|categorical)_", "", each.alias) for each in (type(metric), metric))
    if text := next(filter(None, map(_METRICS.get, names)), None):
        return text
    return (inspect.getdoc(metric) or "").partition("\n")[0].replace("`", "")


def entries(passes: Sequence[Findings]) -> Iterator[tuple[str, str]]:
    """Each term that these passes show, with its meaning."""
    lines = [line for each in passes for line in each["lines"]]
    tables = [table for each in passes for head in each["heads"] for table in head["tables"]]
    meanings: dict[str, dict[str, str]] = {}  # by a name's last part, and then by their text
    for line in (line for line in lines if line.get("about")):
        meanings.setdefault(line["name"].rpartition("/")[2], {}).setdefault(
            line["about"], line["name"]
        )
    for short, own in meanings.items():
        yield from ((name if len(own) > 1 else short, text) for text, name in own.items())
    is_shown = {
        "support": any(line["support"] is not None for line in lines),
        "constant guess": any(line["guess"] is not None for line in lines),
        "interval": any(line["interval"] for line in lines),
        "not judged": any(line["verdict"] == "unbeatable" for line in lines),
        "tuned": any("tuned/" in line["name"] for line in lines),
        "skill": any("skill" in table["columns"] for table in tables),
    }
    yield from ((term, text) for term, text in _TERMS.items() if is_shown[term])
