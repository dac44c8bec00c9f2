"""From what a step returned to what the metrics take."""

import dataclasses
import difflib
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightmeter import naming
from lightmeter.callbacks.monitor.batches import RowCounter
from lightmeter.callbacks.monitor.paths import FunctionPath, NotFound, Path, describe
from lightmeter.callbacks.monitor.rows import Rows, rows_of
from lightmeter.callbacks.monitor.submodules import SubmodulePath
from lightmeter.callbacks.monitor.terms import Terms, flattened, is_number
from lightmeter.metrics import Snapshot

HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_SCORED, _RESERVED = ("preds", "targets"), {"preds", "targets", "loss", "batch_size"}
_LOSSES = Tensor | Real | None
_MAPPINGS = dict, Mapping  # The first is quick to test for.


@dataclasses.dataclass(slots=True)
class Step:
    """One batch. With heads, `preds` and `targets` are dicts by head."""

    preds: Any
    targets: Any
    extras: dict[str, Any]
    means: dict[str, Any]  # the loss and the terms
    weight: Any  # of those
    hidden: tuple[str, ...] = ()  # those that are terms only if another batch says so
    ids: Any = None

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with this batch too."""
        has_rows = self.preds is not None and self.targets is not None
        batch = (self.preds, self.targets, self.extras) if has_rows else ()
        snapshot = snapshot.updated(*batch) if batch else snapshot
        if not self.means:
            return snapshot
        return snapshot.with_means(
            self.means, self.weight, self.hidden, batch or (None, None, self.extras)
        )


class Keywords(NamedTuple):
    """What metrics take beside predictions and targets."""

    own: Collection[str] | None  # in this stage; None for any
    named: Collection[str]  # by a metric of any stage
    is_open: bool  # whether a metric of any stage takes any


class _Route(NamedTuple):
    """How to read all outputs that have the same keys."""

    returned: list[tuple[str, Any]]  # what to take from which key
    followed: list[tuple[str, bool]]  # what to take by its path, and whether it must be there
    others: list[str]  # the keys that may be terms
    is_scored: bool


class Paths:
    """Finds one stage's predictions, targets, keywords, loss and terms.

    `heads` is None if the stage has no metrics. Unless it `is_strict`, nothing need be there.
    A step that `may_be_bare` need return nothing to score.
    """

    def __init__(
        self,
        stage: str,
        given: Mapping[str, Any],
        heads: Sequence[str] | None,
        keywords: Keywords,
        is_strict: bool,
        may_be_bare: bool,
    ) -> None:
        if taken := _RESERVED & {*keywords.named}:
            raise ValueError(
                f"A metric has a parameter {taken.pop()!r}, a key that means something else in a "
                "step's output. Rename the parameter."
            )
        self._stage, self._heads, self._keywords = stage, heads, keywords
        self._is_strict, self._may_be_bare = is_strict, may_be_bare
        self._paths: dict[str, Any] = {name: _path(path) for name, path in given.items()}
        self._used = {p.keys[0] for p in self._each(*given) if p.root == "outputs" and p.keys}
        self._terms = [name for name in given if name not in {*_RESERVED, *keywords.named, "ids"}]
        for name in () if keywords.is_open else self._terms:
            if name == "groups" or _is_near(name, {*keywords.named, *_RESERVED} - {"loss"}):
                raise TypeError(f"`extras` has no option {name!r}. {self._hint(name)}")
        self._unscored = [name for name in given if name in ("loss", "batch_size", *self._terms)]
        own = given if keywords.own is None else (*keywords.own, *_SCORED)
        self._passes_ids = keywords.own is None or "ids" in keywords.own
        self._ids = () if stage == "train" else ("ids",)  # They name an evaluation's worst rows.
        self._scoring = [name for name in given if name in (*own, *self._ids) and heads is not None]
        each = self._each(*dict.fromkeys([*self._scoring, *self._unscored]))
        self.into_module = [path for path in each if isinstance(path, SubmodulePath)]
        needed = _SCORED if heads is not None else self._unscored if is_strict else ()
        self._needs_outputs = any(path.root == "outputs" for path in self._each(*needed))
        self._routes: dict[Any, _Route] = {}
        self._found_terms, self._rows = Terms(), {head: Rows() for head in heads or [""]}
        self._unscored_rows = Rows()

    def _each(self, *names: str) -> Iterator[Path]:
        for path in map(self._paths.__getitem__, names):
            yield from path.values() if isinstance(path, dict) else [path]

    def read(self, outputs: Any, batch: Any, module: nn.Module, count: RowCounter) -> Step | None:
        """The step's values; None if it was skipped. Else a `ValueError` says what it lacks."""
        named: Any = outputs if isinstance(outputs, _MAPPINGS) else _named(outputs)
        keys = type(outputs) if named is None else tuple(named)
        if (is_empty := outputs is None or not keys) and self._needs_outputs:
            return None
        route = self._routes.get(keys) or self._learn(keys, named, outputs, batch, module)
        found: dict[str, Any] = {}
        if named is None and is_number(outputs):
            found["loss"] = outputs
        for name, key in route.returned:
            found[name] = named[key]
        for name, is_needed in route.followed:
            try:
                found[name] = self._follow(name, outputs, batch, module)
            except NotFound as error:
                if is_needed and is_empty and self._reads_outputs(name):
                    return None
                if is_needed:
                    message = f"Cannot find {name}: {error} {self._advice()}"
                    raise ValueError(message) from error.__cause__
        preds, targets = found.pop("preds", None), found.pop("targets", None)
        if route.is_scored:
            preds, targets, rows = self._scored(preds, targets, batch, count)
        elif isinstance(targets, Tensor):
            *_, rows = self._unscored_rows.of(targets, targets, batch, count)
        else:
            rows = rows_of(targets) or 0
        loss, weight = found.pop("loss", None), found.pop("batch_size", None)
        if weight is None:
            weight = rows or count(batch) or 1
        step = Step(preds, targets, found, {} if loss is None else {"loss": loss}, weight)
        if "ids" in found:
            step.ids = found["ids"] if self._passes_ids else found.pop("ids")
        if route.others:
            self._found_terms.among(named, route.others, step)
        if found:
            self._take_terms(step)
        return step

    def _follow(self, name: str, *roots: Any) -> Any:
        if isinstance(path := self._paths[name], dict):
            return {head: own.read(*roots) for head, own in path.items()}
        return path.read(*roots)

    def _reads_outputs(self, name: str) -> bool:
        paths = self._each(name)
        return any(p.root == "outputs" or getattr(p, "takes_outputs", False) for p in paths)

    def _learn(self, keys: Any, outputs: Any, *roots: Any) -> _Route:
        (own, named, _), known = self._keywords, () if isinstance(keys, type) else keys
        is_scored = self._heads is not None and not self._is_loss_only(known, outputs, *roots)
        returned = {key: key for key in {*known} & {"loss", "batch_size"} - self._paths.keys()}
        if "loss" in returned and not (self._is_strict or isinstance(outputs["loss"], _LOSSES)):
            del returned["loss"]
        free = [key for key in known if key not in _RESERVED | self._used]
        for key in free if is_scored else ():
            if own is None or key in own or key in self._ids:
                returned[key] = key
            elif key not in named and not any(key in each.others for each in self._routes.values()):
                self._warn_if_near(key, outputs[key])
        followed = dict.fromkeys(self._unscored, self._is_strict)
        if is_scored:
            followed |= dict.fromkeys(self._scoring, True)
        elif all(type(path) is Path for path in self._each("targets")):
            followed["targets"] = False  # They only count the rows.
        if not is_scored and "mask" in self._paths:  # It only excuses a NaN.
            followed |= {"mask": False} if type(self._paths["mask"]) is Path else {}
        elif not is_scored and "mask" in known:
            returned["mask"] = "mask"
        for name, is_needed in list(followed.items()) if known else ():
            key = getattr(self._paths[name], "key", None)
            if key is not None and (key in known or not is_needed):
                returned |= {name: key} if key in known else {}
                del followed[name]
        not_terms = {*named, *self._terms, "groups"}
        others = [key for key in free if isinstance(key, str) and key not in not_terms]
        route = _Route([*returned.items()], [*followed.items()], others, is_scored)
        if len(self._routes) < 1024:  # Keys that never repeat would fill it.
            self._routes[keys] = route
        return route

    def _is_loss_only(self, keys: Sequence[Any], outputs: Any, *roots: Any) -> bool:
        """Whether a training step returned nothing but numbers, and so nothing to score."""
        wanted = [name for name in _SCORED if self._reads_outputs(name)]
        if not (self._may_be_bare and keys and wanted):
            return False
        exempt = {"loss", *self._keywords.named}
        exempt |= {path.keys[0] for path in self._each(*self._unscored) if path.keys}
        for key in {*keys} - exempt:
            parts = outputs[key].values() if isinstance(outputs[key], Mapping) else [outputs[key]]
            if _is_near(key, _SCORED) or not all(map(_is_plain, parts)):
                return False
        for name in wanted:
            with suppress(NotFound):
                self._follow(name, *roots)
                return False
        return True

    def _scored(
        self, preds: Any, targets: Any, batch: Any, count: RowCounter
    ) -> tuple[Any, Any, int]:
        """Those of the heads that have metrics, and the most rows that any has."""
        if not self._heads:
            return self._rows[""].of(preds, targets, batch, count)
        own_preds, own_targets, most = {}, {}, 0
        for head, rows in self._rows.items():
            name, values = "preds", preds
            try:
                x = preds[head] if isinstance(preds, _MAPPINGS) else getattr(preds, head)
                name, values = "targets", targets
                y = targets[head] if isinstance(targets, _MAPPINGS) else getattr(targets, head)
            except (KeyError, AttributeError):
                raise ValueError(
                    f"{name} must have the heads {[*self._rows]}, but is {describe(values)}. "
                    f"{self._advice()} A head with nothing in a batch may be None."
                ) from None
            own_preds[head], own_targets[head], own = rows.of(x, y, batch, count)
            most = own if own > most else most
        return own_preds, own_targets, most

    def _take_terms(self, step: Step) -> None:
        """Move the terms that have a path from among the step's keywords."""
        step.extras = {name: value for name, value in step.extras.items() if value is not None}
        names = [name for name in self._terms if name in step.extras]
        if self._keywords.is_open:  # A metric may be reading them.
            self._found_terms.among(step.extras, names, step)
            return
        for name in names:
            for key, value in flattened(name, step.extras.pop(name)):
                if isinstance(value, str) or not _is_plain(value):
                    raise ValueError(
                        f"No metric takes {name!r} of `extras`, so it is a term to average. But it "
                        f"is {describe(value)}, and not one number. Give a function that takes "
                        f"its mean. If it is for the metrics, rename it. {self._hint(name)}"
                    )
                step.means[key] = value

    def _warn_if_near(self, key: Any, value: Any) -> None:
        """Steps also return things for other callbacks, so only a near miss is named."""
        if key == "weights" or _is_near(key, {*self._keywords.named, "groups"}):
            fate = "is only logged as a term" if is_number(value) else "is ignored"
            warnings.warn(
                f"The step returns {key!r}, which {fate}. {self._hint(key)}", stacklevel=1
            )

    def _hint(self, key: str) -> str:
        if key == "groups":
            return "Name them with MetricMonitor(groups=[...])."
        choices = sorted({*self._keywords.named, *_RESERVED})
        return naming.suggestion(key.removesuffix("s"), choices)

    def nothing_returned(self) -> ValueError:
        """The error for an epoch in which every step returned None."""
        wanted = " and ".join(path.text for path in self._each(*_SCORED))
        return ValueError(
            f"{HOOKS[self._stage]} returned None for every batch, so there is no {wanted}. "
            f"{self._advice()}"
        )

    def _advice(self) -> str:
        if self._heads is None:
            return "If stages differ, give each its own `extras` in `stages`."
        shape = "{" + ", ".join(f'"{h}": ...' for h in self._heads) + "}" if self._heads else "..."
        return (
            f'Have {HOOKS[self._stage]} return {{"loss": loss, "preds": {shape}, "targets": '
            f'{shape}}}, or give MetricMonitor paths, such as preds="module.net" and '
            'targets="batch.1". To leave a stage out, or give it paths of its own, set `stages`.'
        )


def _named(outputs: Any) -> Mapping[str, Any] | None:
    """The fields of a named tuple or a dataclass."""
    if dataclasses.is_dataclass(outputs):
        return {field.name: getattr(outputs, field.name) for field in dataclasses.fields(outputs)}
    return outputs._asdict() if hasattr(outputs, "_asdict") else None


def _path(path: Any) -> Any:
    if isinstance(path, Mapping):
        return {str(head): _path(own) for head, own in path.items()}
    if callable(path):
        return FunctionPath(path)
    return SubmodulePath(path) if Path(path).root == "module" else Path(path)


def _is_near(key: Any, choices: Collection[str]) -> bool:
    return bool(difflib.get_close_matches(str(key), choices, cutoff=0.8))


def _is_plain(value: Any) -> bool:
    is_one = math.prod(getattr(value, "shape", [0])) == 1
    return is_one or value is None or isinstance(value, str | int | float)
