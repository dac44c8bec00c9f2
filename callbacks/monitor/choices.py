"""A monitor's options, as people type them, made into metrics and names."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightmeter import naming
from lightmeter.callbacks.monitor.spec import Spec
from lightmeter.metrics import MetricStack, MultiHeadMetric, stack_of
from lightmeter.metrics.snapshot import Member, Name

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


def members(metrics: Any, heads: Any, kind: Any, options: Any) -> list[Member]:
    """The chosen metrics, each with its head and its name."""
    found = list(_chosen(metrics, heads, kind, options).members())
    chosen = {type(member.metric) for member in found}
    lists = [naming.option_names(cls) for cls in chosen]
    taken = {name for names in lists for name in ((options or ()) if names is None else names)}
    for option, value in (options or {}).items():
        is_head = any(member.head == (option,) for member in found)
        if value is not None and option not in taken | _HOW_TO_READ and not is_head:
            raise ValueError(f"None of the chosen metrics has the option {option!r}. Remove it.")
    return found


def assuming_logits(
    metrics: Any, heads: Any, kind: Any, options: Any
) -> tuple[list[Member], list[Member]]:
    """The members, where `from_logits="assumed"` is true; and those whose values depend on that."""

    def settled(options: Any, value: bool) -> Any:
        found = {
            k: settled(v, value) if isinstance(v, Mapping) and k != "matrix" else v
            for k, v in options.items()
        }
        return found | ({"from_logits": value} if is_assumed(found.get("from_logits")) else {})

    as_logits, as_probabilities = (settled(options or {}, value) for value in (True, False))
    found = members(metrics, heads, kind, as_logits)
    if repr(as_logits) == repr(as_probabilities):
        return found, []
    pairs = zip(found, members(metrics, heads, kind, as_probabilities), strict=True)
    return found, [
        a
        for a, b in pairs
        if getattr(a.metric, "from_logits", 0) != getattr(b.metric, "from_logits", 0)
    ]


def is_assumed(from_logits: Any) -> bool:
    """Whether the option says that logits are only assumed."""
    return isinstance(from_logits, str) and naming.folded(from_logits) == "assumed"


def _chosen(metrics: Any, heads: Any, kind: Any, options: Any) -> MetricStack | MultiHeadMetric:
    if heads is None and not isinstance(kind, Mapping):
        return stack_of(metrics, kind, options)
    if metrics is not None:
        raise ValueError("Give either `metrics` or `heads`: each head lists its own metrics.")
    if heads is not None and not isinstance(heads, Mapping):
        raise ValueError(f"`heads` must map each head's name to its metrics, not be {heads!r}.")
    kinds = kind if isinstance(kind, Mapping) else dict.fromkeys(heads or (), kind)
    given = {**dict.fromkeys(kinds), **(heads or {})}
    options = dict(options or {})
    own = {head: options.pop(head) for head in given if isinstance(options.get(head), Mapping)}
    names = zip(naming.labels("heads", list(given)), given, strict=True)
    stacks = {k: stack_of(given[h], kinds.get(h), options | dict(own.get(h, {}))) for k, h in names}
    return MultiHeadMetric(**stacks)


def class_names(classes: Any, members: Sequence[Member]) -> dict[Name, Sequence[str]]:
    """The class names of each head that has some."""
    if classes is None:
        return {}
    if not members[0].head:
        return {(): naming.labels("classes", classes)}
    if not isinstance(classes, Mapping):
        raise ValueError("With heads, `classes` must map a head's name to its class names.")
    naming.refuse_unknown("`classes`, by head,", map(str, classes), [m.head[0] for m in members])
    return {(str(head),): naming.labels("classes", names) for head, names in classes.items()}


def stages(option: str, value: Any) -> tuple[str, ...]:
    """Some of "train", "val" and "test"."""
    names = [name.lower() for name in naming.labels(option, value)]
    return tuple(naming.one_of(option, _SPELLINGS.get(name, name), STAGES) for name in names)


def shown(prog_bar: Any, spec: Spec) -> list[str]:
    """The patterns of the keys for the progress bar."""
    if not prog_bar or str(prog_bar).lower() in ("true", "false", "yes", "no"):
        return ["*"] if naming.flag("prog_bar", prog_bar) else []
    patterns = [
        spec.prefix + p.removeprefix(spec.prefix) for p in naming.labels("prog_bar", prog_bar)
    ]
    for key in patterns:
        if "*" not in key and not spec.look_up(key):
            raise ValueError(f"prog_bar has {key!r}, which is not logged. {spec.suggestion(key)}")
    return patterns
