"""Checks a preset's assumption that a model returns logits."""

import math
import re
from collections.abc import Sequence
from typing import Any

from lightmeter.metrics.snapshot import Member, Name, Snapshot
from lightmeter.metrics.statistics import ScoreRange, State

# The fewest scores that tell: of a whole epoch, and of one that is still going on.
ENOUGH_IN_AN_EPOCH, ENOUGH_SO_FAR = 8, 10_000
_SPAN = 0.3  # An untrained model's logits may all be in [0, 1], but are then close together.
_NARROW = -0.5, 1.5  # Training logits within these may well lie in [0, 1] elsewhere.
_ROUNDING = 1e-3
_RESHAPES = re.compile(
    "(Unsafe)?View|Reshape|(Uns|S)queeze|Select|Slice|Index|Permute|Transpose|TBack|Clone|ToCopy"
    "|Cat|Stack|Unbind|Split|Alias|Expand|Upsample|Clamp|Rsub"
)
_LAYERS = re.compile("Addmm|MmBack|MvBack|Bmm|Baddbmm|Linear|Convolution")


class AssumedLogits:
    """Raises if one of these members' heads gives probabilities in a stage.

    The stages share `narrow`: the heads that training has shown to give logits, and small ones.
    """

    def __init__(self, stage: str, members: Sequence[Member], narrow: set[Name]) -> None:
        self._stage, self._narrow = stage, narrow
        self._statistics = {head: ScoreRange(metric.reader) for head, _, metric in members}
        self._settled: set[Name] = set()  # the heads that have shown logits
        self._so_far: dict[Name, State] = {}

    def statistics(self) -> list[tuple[Name, ScoreRange]]:
        """What to gather, by head."""
        return [each for each in self._statistics.items() if each[0] not in self._settled]

    def check_graph(self, preds: Any) -> None:
        """Look at the operation that made a training step's predictions."""
        for head, _ in self.statistics():
            makers = _makers(getattr(preds[head[0]] if head else preds, "grad_fn", None))
            if makers and all(re.match("Sigmoid|Softmax", name) for name in makers):
                raise _error(head, f"come out of a {makers[0][:7].lower()} in training")
            if makers and all(map(_LAYERS.match, makers)):
                self._settled.add(head)
                self._narrow.add(head)

    def check(self, snapshot: Snapshot, is_window: bool = False) -> None:
        """Look at the scores of an epoch, or of one more window of training."""
        for head, statistic in self._statistics.items():
            is_narrow = head in self._narrow
            if head in self._settled and not (is_narrow and self._stage == "train"):
                continue
            if not (found := snapshot.summary(head, statistic)):
                continue
            if is_window:
                found = self._so_far[head] = statistic.merge(self._so_far.get(head, {}), found)
            low, high = (float(found[end]) for end in ("low", "high"))
            if head in self._settled:
                if low < _NARROW[0] or high > _NARROW[1]:
                    self._narrow.discard(head)
                continue
            is_within = low >= -_ROUNDING and high <= 1 + _ROUNDING
            if found.get("unnormalised") or (math.isfinite(low + high) and not is_within):
                self._settled.add(head)
            elif found["cells"] >= (ENOUGH_SO_FAR if is_window else ENOUGH_IN_AN_EPOCH):
                if "unnormalised" in found:
                    raise _error(head, f"sum to 1 in every row of {self._stage!r}")
                if is_within and high - low > _SPAN and not is_narrow:
                    raise _error(head, f"stay between {low:.2g} and {high:.2g} in {self._stage!r}")


def _makers(last: Any) -> list[str]:
    """The names of the operations whose results were only rearranged to give the `last` one's."""
    found, seen, waiting = [], set(), [last]
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        if _RESHAPES.match(node.name()):
            waiting += [parent for parent, _ in node.next_functions]
        else:
            found.append(node.name())
    return found


def _error(head: Name, evidence: str) -> ValueError:
    option = ".".join(["callbacks.metrics.options", *head, "from_logits"])
    override = "+" * bool(head) + option
    return ValueError(
        f"The predictions{f' of head {head[0]!r}' if head else ''} are assumed to be logits, but "
        f"they {evidence}, as probabilities do. Have every step return logits; or if all return "
        f"probabilities, set {override}=false. If they really are logits, set it to true."
    )
