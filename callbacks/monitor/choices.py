"""A monitor's options, as people type them, made into metrics and names."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightmeter import naming
from lightmeter.callbacks.monitor.gauge import Gauge
from lightmeter.metrics import MetricStack, stack_of
from lightmeter.metrics.core.head import Path

STAGES = ("train", "val", "test")
# These describe the data, so they hold whether or not a metric needs to know.
_HOW_TO_READ = {"from_logits", "mask_target", "class_dim", "tasks", "task_weights", "matrix"}
_SPELLINGS = {
    "fit": "train",
    "training": "train",
    "valid": "val",
    "validate": "val",
    "validation": "val",
}


def stacks(metrics: Any, heads: Any, kind: Any, options: Any) -> dict[Path, MetricStack]:
    """The stack of each head by its route, which is `()` when there are no heads."""
    found = _stacks(metrics, heads, kind, options)
    chosen = {type(member.metric) for stack in found.values() for member in stack.members()}
    lists = [naming.option_names(cls) for cls in chosen]
    taken = {name for names in lists for name in ((options or ()) if names is None else names)}
    for option, value in (options or {}).items():
        if value is not None and option not in taken | _HOW_TO_READ and (option,) not in found:
            raise ValueError(f"None of the chosen metrics has the option {option!r}. Remove it.")
    return found


def _stacks(metrics: Any, heads: Any, kind: Any, options: Any) -> dict[Path, MetricStack]:
    if heads is None and not isinstance(kind, Mapping):
        return {(): stack_of(metrics, kind, options)}
    if metrics is not None:
        raise ValueError("Give either `metrics` or `heads`: each head lists its own metrics.")
    if heads is not None and not isinstance(heads, Mapping):
        raise ValueError(f"`heads` must map each head's name to its metrics, not be {heads!r}.")
    kinds = kind if isinstance(kind, Mapping) else dict.fromkeys(heads or (), kind)
    members = {**dict.fromkeys(kinds), **(heads or {})}
    options = dict(options or {})
    own = {head: options.pop(head) for head in members if isinstance(options.get(head), Mapping)}
    names = naming.labels("heads", list(members))
    return {
        (name,): stack_of(members[head], kinds.get(head), {**options, **own.get(head, {})})
        for name, head in zip(names, members, strict=True)
    }


def class_names(classes: Any, routes: Sequence[Path]) -> dict[Path, Sequence[str]]:
    """The class names of each head that has some."""
    if classes is None:
        return {}
    if list(routes) == [()]:
        return {(): naming.labels("classes", classes)}
    if not isinstance(classes, Mapping):
        raise ValueError("With heads, `classes` must map a head's name to its class names.")
    naming.refuse_unknown("`classes`, by head,", map(str, classes), [route[0] for route in routes])
    return {(str(head),): naming.labels("classes", names) for head, names in classes.items()}


def stages(option: str, value: Any) -> tuple[str, ...]:
    """Some of "train", "val" and "test"."""
    names = [name.lower() for name in naming.labels(option, value)]
    return tuple(naming.one_of(option, _SPELLINGS.get(name, name), STAGES) for name in names)


def shown(prog_bar: Any, gauge: Gauge) -> list[str]:
    """The patterns of the keys for the progress bar."""
    if not prog_bar or str(prog_bar).lower() in ("true", "false", "yes", "no"):
        return ["*"] if naming.flag("prog_bar", prog_bar) else []
    patterns = [
        gauge.prefix + p.removeprefix(gauge.prefix) for p in naming.labels("prog_bar", prog_bar)
    ]
    for key in patterns:
        if "*" not in key and not (gauge.look_up(key) or gauge.look_up(key.rpartition("/")[0])):
            raise ValueError(f"prog_bar has {key!r}, which is not logged. {gauge.suggestion(key)}")
    return patterns
