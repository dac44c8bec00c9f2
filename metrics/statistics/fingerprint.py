"""What shows whether two passes scored the same rows."""

from collections.abc import Collection
from dataclasses import dataclass

from lightmeter.metrics.engine.batch import ROW_KEYS
from lightmeter.metrics.engine.cells import Cells
from lightmeter.metrics.engine.statistic import State, Statistic
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.hashing import ODD, bits, mixed

_BITS_OF_ONE = 0x3F800000


@dataclass(frozen=True)
class Fingerprint(Statistic):
    """The sum of a `hash` of each cell's row key, task, target, bounds and weight.

    So no order, batching or padding changes it. Runs store it: what it hashes must stay as it is.
    """

    reads_scores = by_class = False
    cellwise = True

    @property
    def keywords(self) -> Collection[str]:
        return (ROW_KEYS,)

    def from_batch(self, cells: Cells) -> State:
        targets = cells.targets if cells.soft is None else cells.soft
        if cells.layout.is_soft and hasattr(cells, "candidates"):
            targets = arrays.real(cells.candidates.gains).sum(1).reshape(-1, cells.tasks)
        keys = cells.extra(ROW_KEYS) + arrays.arange(cells.tasks, targets)
        for at, bound in enumerate(("lt_mask", "gt_mask")):
            keys = keys + (
                cells.flags(bound) * 2 ** (40 + at) if bound in cells.batch.extras else 0
            )
        weights = 0 if cells.weight is None else bits(cells.weight) - _BITS_OF_ONE
        hashes = mixed(keys + (bits(targets) + weights * 2**32) * ODD)
        return {"hash": (hashes if cells.valid is None else hashes * cells.valid).sum()}
