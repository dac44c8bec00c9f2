"""Reads states of versions 1 and 2, which named a statistic by its Python classes and functions.

The tables hold those names as they were, so nothing here follows a rename in the code.
"""

import ast
import re
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields, is_dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from lightmeter.metrics.engine.head import Head
from lightmeter.metrics.engine.keys import Key
from lightmeter.metrics.statistics import Calibration, Mean, Statistic

_OLD_NAME = re.compile(r"(?s)(\w+)\(reader=(None|\w+\((?:[^()]|\([^()]*\))*\))(?:, )?(.*)\)")
_MEANS = {  # by function: the key's name, and that of its one option
    "_is_hit": ("hits", ""),
    "_is_in_top": ("top_k_hits", "k"),
    "_binary_surprise": ("binary_cross_entropy", "logits"),
    "_binary_squared_gap": ("binary_brier", "logits"),
    "_surprise": ("cross_entropy", "logits"),
    "_squared_distance": ("brier", "logits"),
    "_squared_error": ("squared_error", "bounded"),
    "_absolute_error": ("absolute_error", "bounded"),
    "_relative_error": ("relative_error", ""),
    "_divergence": ("spectral_divergence", "threshold"),
    "_earth_moved": ("earth_moved", "threshold"),
    "ElementwiseMetric._values": ("elementwise", ""),
}
_OPEN_TO_USERS: dict[type, str] = {Mean: "Mean", Calibration: "Calibration"}
_OPTIONS = {  # those that a key spells otherwise
    "from_logits": "logits",
    "softmax": "logits",
    "mask_target": "ignored",
    "num_classes": "classes",
    "class_dim": "class_axis",
    "column_weights": "task_weights",
}


def current_names(head: Head, old_names: Collection[str]) -> dict[str, str]:
    """For each of the head's statistics that surely has a stored state, that state's old name."""
    outlines = {
        name: _outline(statistic)
        for name, statistic in head.statistics.items()
        if name in head.own_keys
    }
    found: dict[str, str] = {}
    unowned = {}
    for old in old_names:
        description, owned = _split(head, old)
        wanted = _old_outlines(description)
        fitting = [name for name in owned or outlines if outlines[name] in wanted]
        found |= {name: old for name in fitting if name not in head.owners}
        custom = [name for name in fitting if name in head.owners]
        if owned:
            found |= dict.fromkeys(custom[-1:], old)
        else:
            unowned[old] = custom
    # Of a user's statistics with one description, the first was stored without its metric's name.
    for old, custom in unowned.items():
        left = [name for name in custom if name not in found]
        twins = {other for other in old_names if other.startswith(f"{old} of ")}
        if len(left) == 1 and twins <= {*found.values()}:
            found[left[0]] = old
    return found


def _split(head: Head, old: str) -> tuple[str, tuple[str, ...]]:
    """The description in an old name, and the statistics of the member that it ends with."""
    for name, needs in head.needs.items():
        if old.endswith(") " + (ending := f"of {'/'.join(name)}")):
            return old.removesuffix(f" {ending}"), (*needs, *head.grouped_needs[name])
    return old, ()


def _outline(statistic: Statistic) -> tuple[str, str | None]:
    """What an old name says of a statistic and its reader. It has formulas as SymPy prints them."""
    reader = None if statistic.reader is None else statistic.reader.stored_key().text()
    if (key := statistic.stored_key()).name != "custom":
        return key.text(attrgetter("text")), reader
    return _described(statistic), reader


def _old_outlines(description: str) -> list[tuple[str, str | None]]:
    """The outlines that it may have: as a user's statistic, or as one of ours."""
    if not (parts := _OLD_NAME.fullmatch(description)):
        return []
    own, reader = f"{parts[1]}({parts[3]})", _translated(parts[2])
    return [(text, reader) for text in (own, _translated(own)) if text]


def _described(value: Any) -> str:
    """The old name of a user's statistic, without its reader."""
    if is_dataclass(value):
        options = [
            f"{field.name}={_described(getattr(value, field.name))}"
            for field in fields(value)
            if field.repr
            and field.name != "reader"
            and (field.default is MISSING or getattr(value, field.name) != field.default)
        ]
        name = _OPEN_TO_USERS.get(type(value), type(value).__name__)
        return f"{name}({', '.join(options)})"
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


def _translated(description: str) -> str | None:
    """The key of one of our statistics or readers; None for anything else."""
    try:
        key: Key = _read(ast.parse(description, mode="eval").body)
    except (SyntaxError, KeyError, TypeError, ValueError):
        return None
    return key and key.text()


def _read(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
            return _CLASSES[name](**{str(each.arg): _read(each.value) for each in keywords})
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np"), attr=dtype), args=[number]):
            return np.dtype(dtype).type(ast.literal_eval(number))
        case ast.Tuple(elts=items):
            return tuple(map(_read, items))
        case ast.Name() | ast.Attribute():
            return ast.unparse(node)
    return ast.literal_eval(node)


def _keyed(name: str, **defaults: Any) -> Callable[..., Key]:
    def key(pricing: Any = None, parameters: Any = None, **given: Any) -> Key:
        options = {_OPTIONS.get(option, option): v for option, v in (defaults | given).items()}
        return Key(name, options | (pricing or parameters or {}))

    return key


def _mean(value: str, options: tuple[Any, ...] = (), reads: Any = ()) -> Key:
    name, option = _MEANS[value]
    return Key(name, {option: options[0]} if option else {})


def _calibration(forecast: str, **given: Any) -> Key:
    name = {"_binary_forecast": "binary_calibration", "_forecast": "calibration"}[forecast]
    return _keyed(name, bins=15)(**given)


def _parameters(
    symbols: Any = (), aliases: Any = (), defaults: Any = (), fixed: Any = (), **_: Any
) -> dict[str, Any]:
    pairs = {"aliases": aliases, "defaults": defaults, "fixed": fixed}
    return {"symbols": symbols} | {name: dict(own) for name, own in pairs.items()}


def _pricing(text: str, variables: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    costs = _read(ast.parse(f"Costs({text})", mode="eval").body)
    return {"costs": costs, "random": dict(variables)} | parameters


_CLASSES: dict[str, Callable[..., Any]] = {
    "Reader": _keyed("real"),
    "BinaryReader": _keyed("binary", mask_target=(-1,), probabilities=True),
    "ClassReader": _keyed("classes", mask_target=(-1,), class_dim=-1),
    "Census": _keyed("census"),
    "BinaryCounts": _keyed("binary_counts", threshold=0.5),
    "ClassCounts": _keyed("class_counts"),
    "PairCounts": _keyed("confusion_matrix"),
    "Moments": _keyed("moments"),
    "KeptScores": _keyed("scores"),
    "KeptClassScores": _keyed("class_scores"),
    "KeptPairs": _keyed("pairs"),
    "BinnedScores": _keyed("binned_scores"),
    "BatchMean": _keyed("batch_mean"),
    "TorchMetricState": _keyed("torchmetrics"),
    **dict.fromkeys(("Mean", "LabelMean", "SpectralMean"), _mean),
    "Calibration": _calibration,
    "ParameterMeans": _keyed("parameter_means"),
    "MeanWeights": _keyed("mixture_weights"),
    "MeanCost": _keyed("expected_cost"),
    "DecidedCost": _keyed("decision_cost", threshold=0.5),
    "BaselineCost": _keyed("baseline_cost"),
    "KeptGains": _keyed("gains"),
    "Pricing": _pricing,
    "Parameters": _parameters,
    "Costs": lambda **costs: list(costs.values()),
    "RandomVariable": lambda name, family, arguments, requires: (name, [family, *arguments]),
    **dict.fromkeys(("Formula", "Rule"), lambda text: text),
}
