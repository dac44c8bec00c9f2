"""A monitor's options, as people type them, made into metrics and names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightmeter import naming
from lightmeter.callbacks.monitor.keys import MOVED
from lightmeter.metrics import MultiHeadMetric, stack_of
from lightmeter.metrics.snapshot import Member, Name

STAGES = ("train", "val", "test")
# These describe the data, so they hold whether or not a metric needs to know.
_HOW_TO_READ = {
    *("from_logits", "mask_target", "class_dim", "soft_targets", "tasks", "task_weights", "matrix")
}
_BY_STAGE = ("metrics", "heads", "options", "preds", "targets", "extras")
_SPELLINGS = {
    "fit": "train",
    "training": "train",
    "valid": "val",
    "validate": "val",
    "validation": "val",
}


class Choice(NamedTuple):
    """What is measured in one stage."""

    members: list[Member]
    assuming: list[Member]  # those whose values depend on logits that are only assumed
    paths: dict[str, Any]
    is_listed: bool  # in `stages`
    may_be_bare: bool  # whether its step need return nothing to score


def by_stage(stages: Any, shared: Mapping[str, Any], kind: Any, options: Any) -> dict[str, Choice]:
    """Each stage's choice, from the `shared` metrics, heads and paths and from its own."""
    listed, heads = _listed(stages), shared["heads"]
    kind = _without_layout(kind, heads)
    if heads is not None and not isinstance(heads, Mapping):
        raise ValueError(f"`heads` must map each head's name to its metrics, not be {heads!r}.")
    if isinstance(kind, Mapping) or heads is not None:
        if shared["metrics"] is not None:
            raise ValueError("Give either `metrics` or `heads`: each head lists its own metrics.")
        heads = {**dict.fromkeys(kind if isinstance(kind, Mapping) else ()), **(heads or {})}
    found, built = {}, None
    for stage in STAGES:
        own = listed.get(stage, {})
        metrics = own.get("heads", own.get("metrics"))
        given = _merged(options or {}, own.get("options", {}))
        if stage not in listed:
            chosen: Any = [], []
        elif metrics is None and "options" not in own:
            chosen = built = built or _assuming_logits(shared["metrics"], heads, kind, given)
        elif metrics is None:
            chosen = _assuming_logits(shared["metrics"], heads, kind, given)
        elif heads is None and "heads" not in own:
            chosen = _assuming_logits(metrics, None, kind, given)
        else:
            chosen = _assuming_logits(None, _heads_in(stage, metrics, heads), kind, given)
        _refuse_unused(own.get("options"), heads, chosen[0])
        paths = {name: own.get(name, shared[name]) for name in ("preds", "targets")}
        paths |= {**(shared["extras"] or {}), **own.get("extras", {})}
        paths = _of_heads({k: v for k, v in paths.items() if v is not None}, heads, chosen[0])
        may_be_bare = stage == "train" and "preds" not in own
        found[stage] = Choice(chosen[0], chosen[1], paths, stage in listed, may_be_bare)
    _refuse_unused(options, heads, [member for each in found.values() for member in each.members])
    return found


def _listed(value: Any) -> dict[str, dict[str, Any]]:
    """The stages that are measured, each with what it does not share."""
    if not isinstance(value, Mapping):
        return {stage: {} for stage in (STAGES if value is None else stages("stages", value))}
    found = {}
    for stage, own in zip(stages("stages", list(value)), value.values(), strict=True):
        if not (isinstance(own, Mapping | bool) or own is None):
            raise ValueError(
                f"stages.{stage} must be a mapping, such as {{metrics: [f1]}}: {own!r}."
            )
        if own is not False:
            own = own if isinstance(own, Mapping) else {}
            naming.refuse_unknown(f"stages.{stage}", map(str, own), _BY_STAGE)
            found[stage] = {name: part for name, part in own.items() if part is not None}
    return found


def _merged(shared: Any, own: Any) -> Any:
    if not (isinstance(shared, Mapping) and isinstance(own, Mapping)):
        return own
    return {**shared, **{name: _merged(shared.get(name), part) for name, part in own.items()}}


def _without_layout(kind: Any, heads: Any) -> Any:
    """Two presets are named for their layout, and are no kind of problem."""
    name = naming.folded(kind) if isinstance(kind, str) else None
    if name == "multihead" and heads is None:
        raise ValueError("Give each head its kind, as in kind={digit: multiclass, odd: binary}.")
    return None if name in ("multihead", "loss") else kind


def _heads_in(stage: str, own: Any, heads: Any) -> dict[str, Any]:
    if heads is None:
        raise ValueError(f"stages.{stage} has heads. Name them all in `heads` or `kind` too.")
    if _is_none(own):
        return {head: [] for head in heads}
    if not isinstance(own, Mapping):
        raise ValueError(f"With heads, the metrics of stages.{stage} must be a mapping by head.")
    naming.refuse_unknown(f"stages.{stage}, by head,", map(str, own), [*map(str, heads)])
    return {**heads, **own}


def _of_heads(paths: dict[str, Any], heads: Any, members: Sequence[Member]) -> dict[str, Any]:
    """The paths, without those of heads that have no metrics here."""
    scored = {member.head[0] for member in members if member.head}
    for name, path in paths.items():
        if isinstance(path, Mapping):
            naming.refuse_unknown(f"`{name}`, by head,", map(str, path), [*map(str, heads or ())])
            paths[name] = {k: v for k, v in path.items() if str(k) in scored or not scored}
    return paths


def _refuse_unused(options: Any, heads: Any, members: Sequence[Member]) -> None:
    _refuse_unmasked(options, members)
    for head in heads or ():
        own = [member for member in members if member.head[:1] == (str(head),)]
        _refuse_unmasked((options or {}).get(head), own)
    lists = [naming.option_names(cls) for cls in {type(member.metric) for member in members}]
    taken = {name for names in lists for name in ((options or ()) if names is None else names)}
    for option, value in (options or {}).items():
        if value is not None and option not in {*taken, *_HOW_TO_READ, *(heads or ())}:
            raise ValueError(f"None of the chosen metrics has the option {option!r}. Remove it.")


def _refuse_unmasked(options: Any, members: Sequence[Member]) -> None:
    """Regression would score a marker of missing targets as a number. A preset's is no marker."""
    own = options if isinstance(options, Mapping) else {}
    if [*naming.as_list(own.get("mask_target", ()))] in ([], [None], [-1, -100]):
        return
    kinds = {getattr(member.metric, "kind", None) for member in members} - {None}
    if kinds and kinds <= {"regression", "spectral"}:
        raise ValueError(
            "mask_target drops class labels, and regression metrics would ignore it. Remove it, "
            "and make missing targets NaN, or return a `mask` that is false for them."
        )


def _assuming_logits(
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
    found = _members(metrics, heads, kind, as_logits)
    if repr(as_logits) == repr(as_probabilities):
        return found, []
    pairs = zip(found, _members(metrics, heads, kind, as_probabilities), strict=True)
    return found, [
        a
        for a, b in pairs
        if getattr(a.metric, "from_logits", 0) != getattr(b.metric, "from_logits", 0)
    ]


def is_assumed(from_logits: Any) -> bool:
    """Whether the option says that logits are only assumed."""
    return isinstance(from_logits, str) and naming.folded(from_logits) == "assumed"


def _members(metrics: Any, heads: Any, kind: Any, options: Any) -> list[Member]:
    if heads is None:
        is_none = _is_none(metrics) or (metrics is None and kind is None)
        return [] if is_none else list(stack_of(metrics, kind, options).members())
    kinds = kind if isinstance(kind, Mapping) else dict.fromkeys(heads, kind)
    options = dict(options)
    own = {head: options.pop(head) for head in heads if isinstance(options.get(head), Mapping)}
    stacks = {
        name: stack_of(heads[head], kinds.get(head), options | dict(own.get(head, {})))
        for name, head in zip(naming.labels("heads", list(heads)), heads, strict=True)
        if not _is_none(heads[head])
    }
    return list(MultiHeadMetric(**stacks).members()) if stacks else []


def _is_none(metrics: Any) -> bool:
    return isinstance(metrics, Sequence) and not metrics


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


def shown(prog_bar: Any, prefix: str) -> list[str]:
    """The patterns of the keys for the progress bar."""
    if not prog_bar or str(prog_bar).lower() in ("true", "false", "yes", "no"):
        return ["*"] if naming.flag("prog_bar", prog_bar) else []
    patterns = [pattern.removeprefix(prefix) for pattern in naming.labels("prog_bar", prog_bar)]
    for key in patterns:
        if "*" not in key and key.removeprefix(MOVED).partition("/")[0] not in STAGES:
            raise ValueError(f"prog_bar has {key!r}, but keys start with train/, val/ or test/.")
    return [prefix + pattern for pattern in patterns]
