"""Stacks from what a config holds: short names, read as a kind of problem means them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias, cast

from lightmeter import naming
from lightmeter.metrics.registry import MetricRegistry
from lightmeter.metrics.stacks import MetricStack

Kind: TypeAlias = Literal[
    "binary",
    "multiclass",
    "multilabel",
    "cost",
    "regression",
    "multitask",
    "spectral",
    "segmentation",
    "binary_segmentation",
    "retrieval",
]
"""A kind of problem. It chooses the default metrics, and what a short name such as "f1" means."""

_Entry: TypeAlias = (
    str | Callable[..., Any] | Mapping[str, str | Callable[..., Any] | Mapping[str, Any] | None]
)
Metrics: TypeAlias = _Entry | Iterable[_Entry]
"""A name, a metric, a function, `{key: metric}` or `{name: options}`; or a list of those."""

# Per kind: what its short names stand for, and its default metrics.
KINDS = {
    "binary": ("binary_", ("accuracy", "precision", "recall", "f1", "auroc")),
    "multiclass": ("categorical_", ("accuracy", "precision", "recall", "f1")),
    "multilabel": ("binary_", ("accuracy", "precision", "recall", "f1", "auroc")),
    "cost": ("binary_", ("cost", "savings", "accuracy", "precision", "recall")),
    "regression": ("", ("rmse", "mae", "r2")),
    "multitask": ("", ("rmse", "mae", "r2")),
    "spectral": ("", ("sid", "earthmovers")),
    "segmentation": ("categorical_", ("dice", "iou", "accuracy")),
    "binary_segmentation": ("binary_", ("dice", "iou", "precision", "recall")),
    "retrieval": ("retrieval_", ("ndcg", "mrr", "recall", "hit_rate")),
}
_DEFAULT_OPTIONS: dict[Any, dict[str, int]] = {
    "segmentation": {"class_dim": 1},
    "retrieval": {"k": 10},
}


def stack_of(
    metrics: Metrics | None = None,
    kind: Kind | None = None,
    options: Mapping[str, Any] | None = None,
) -> MetricStack:
    """A `MetricStack` from names and options, as a config holds them.

    Args:
        metrics: A list of names or metrics, or a mapping of them by key. `{name: {option: value}}`
            gives a metric its own options. "recall@20" has k=20, and is called "recall_at_20". None
            gives the defaults of `kind`.
        kind: The kind of problem. With it, a short name such as "f1" is that kind's F1.
        options: Shared options. Each metric chosen by name gets those that it has.

    Example:
        >>> chosen = ["f1", {"top_k_accuracy": {"k": 3}}]
        >>> stack_of(chosen, "multiclass", {"mask_target": -100}).keys()
        ['f1', 'top_k_accuracy']
    """
    kind = kind and cast(Kind, naming.one_of("kind", kind, KINDS))
    prefix, defaults = KINDS[kind] if kind else ("", None)
    if metrics is None and defaults is None:
        raise ValueError(f"Give some metrics, or a kind: {', '.join(KINDS)}.")
    if kind == "cost" and "matrix" not in (options or {}):
        raise ValueError("The cost kind needs options.matrix, such as {fp_cost: 1, fn_cost: 20}.")
    shared = {name: value for name, value in (options or {}).items() if value is not None}
    known: set[str] = set()
    for name in MetricRegistry:  # Cost metrics come last, so they are imported only for their own.
        if known.issuperset(shared):
            break
        known.update(naming.option_names(MetricRegistry[name]) or shared)
    naming.refuse_unknown("A metric", shared, sorted(known))
    shared |= {"multilabel": True} if kind == "multilabel" else {}
    shared |= {k: v for k, v in _DEFAULT_OPTIONS.get(kind, {}).items() if k not in (options or ())}

    def chosen(name: str, own: Mapping[str, Any]) -> Any:
        if at := name not in MetricRegistry and re.fullmatch(r"(.+)(?:@|_at_)([\d.]+)", name):
            name, own = at[1], {**own, "k": at[2]}
        full_name = prefix + name if prefix + name in MetricRegistry else name
        if full_name not in MetricRegistry:
            short = [known[len(prefix) :] for known in MetricRegistry if known.startswith(prefix)]
            hint = naming.suggestion(name, short) + (
                " Another kind's metric needs its full name, such as 'binary_auroc'."
                if kind
                else " Short names need a `kind`."
            )
            raise KeyError(f"There is no metric {name!r}. {hint}")
        taken = naming.option_names(MetricRegistry[full_name])
        if at and taken is not None and "k" not in taken:
            raise ValueError(
                f"{name!r} has no k here, so leave out '@{at[2]}'. The metrics that have one are "
                "top_k_accuracy and those of the kind 'retrieval'."
            )
        inherited = {k: v for k, v in shared.items() if taken is None or k in taken}
        if kind == "multitask" and "tasks" in (taken or ()) and "tasks" not in {*inherited, *own}:
            raise ValueError("The multitask kind needs options.tasks: their names, or their count.")
        metric = MetricRegistry.create(full_name, **{**inherited, **own})
        if full_name != name:
            vars(metric)["alias"] = metric.alias[len(prefix) :]
        if at:
            vars(metric)["alias"] = f"{metric.alias.removesuffix('_at_k')}_at_{vars(metric)['k']}"
        return metric

    members = []
    for key, value in _entries(defaults if metrics is None else metrics):
        if key is not None and (value is None or isinstance(value, Mapping)):
            members.append(chosen(key, value or {}))
        else:
            member = chosen(value, {}) if isinstance(value, str) else value
            members.append(member if key is None else MetricStack(**{key: member}))
    return MetricStack(*members)


def _entries(metrics: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(metrics, str):
        metrics = naming.labels("metrics", metrics)
    for entry in [metrics] if callable(metrics) or isinstance(metrics, Mapping) else metrics:
        if isinstance(entry, Mapping) and not callable(entry):
            yield from ((str(key), value) for key, value in entry.items())
        else:
            yield None, entry
