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
_RESHAPES = re.compile(
    "(Unsafe)?View|Reshape|(Uns|S)queeze|Select|Slice|Index|Permute|Transpose|TBack|Clone|ToCopy"
    "|Cat|Stack|Unbind|Split|Alias|Expand|Upsample|Clamp"
)
_LAYERS = re.compile("Addmm|MmBack|MvBack|Bmm|Baddbmm|Linear|Convolution")


class AssumedLogits:
    """Raises if one of these members' heads gives probabilities in a stage."""

    def __init__(self, stage: str, members: Sequence[Member]) -> None:
        self._stage = stage
        self._statistics = {head: ScoreRange(metric.reader) for head, _, metric in members}
        self._settled: set[Name] = set()  # the heads that have shown logits
        self._so_far: dict[Name, State] = {}

    def statistics(self) -> list[tuple[Name, ScoreRange]]:
        """What to gather, by head."""
        return [each for each in self._statistics.items() if each[0] not in self._settled]

    def check_graph(self, preds: Any) -> None:
        """Look at the operation that made a training step's predictions."""
        for head, _ in self.statistics():
            node = getattr(preds[head[0]] if head else preds, "grad_fn", None)
            while node is not None and _RESHAPES.match(node.name()):
                node = node.next_functions[0][0]
            if found := node and re.match("Sigmoid|Softmax", node.name()):
                raise _error(head, f"come out of a {found[0].lower()} in training")
            if node and _LAYERS.match(node.name()):
                self._settled.add(head)

    def check(self, snapshot: Snapshot, is_window: bool = False) -> None:
        """Look at the scores of an epoch, or of one more window of training."""
        for head, statistic in self.statistics():
            if not (found := snapshot.summary(head, statistic)):
                continue
            if is_window:
                found = self._so_far[head] = statistic.merge(self._so_far.get(head, {}), found)
            low, high = (float(found[end]) for end in ("low", "high"))
            if found.get("unnormalised") or (
                math.isfinite(low + high) and not 0 <= low <= high <= 1
            ):
                self._settled.add(head)
            elif found["cells"] >= (ENOUGH_SO_FAR if is_window else ENOUGH_IN_AN_EPOCH):
                if "unnormalised" in found:
                    raise _error(head, f"sum to 1 in every row of {self._stage!r}")
                if low >= 0 and high - low > _SPAN and high <= 1:
                    raise _error(head, f"stay between {low:.2g} and {high:.2g} in {self._stage!r}")


def _error(head: Name, evidence: str) -> ValueError:
    option = ".".join(["callbacks.metrics.options", *head, "from_logits"])
    override = "+" * bool(head) + option
    return ValueError(
        f"The predictions{f' of head {head[0]!r}' if head else ''} are assumed to be logits, but "
        f"they {evidence}, as probabilities do. Have every step return logits; or if all return "
        f"probabilities, set {override}=false. If they really are logits, set it to true."
    )
