"""Batches of sequences that differ in length, padded so that many are read at once.

Cells that are pooled need none of this: the backlog lays them end to end.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from lightmeter.metrics.engine.backlog import Form
from lightmeter.metrics.engine.batch import Batch
from lightmeter.metrics.engine.readers import Reader
from lightmeter.metrics.engine.shapes import Layout, aligned
from lightmeter.metrics.kernels import arrays

Joined: TypeAlias = tuple[Form, Batch, dict[Layout, list[Reader]]]


def padded(batches: Iterable[Joined]) -> Iterator[Joined]:
    """The same rows in fewer batches, none of which grows to twice its length."""
    alike: dict[Any, list[Joined]] = {}
    for each in batches:
        form, batch, (layout,) = each
        is_sequence = len(layout.shape) > 1 and (layout.class_axis or 2) > 1
        is_plain = batch.inputs.shape[:2] == batch.targets.shape[:2] == layout.shape[:2]
        if not (is_sequence and is_plain) or layout.masks_scores or batch.memo:
            yield each
            continue
        per_row = [name for name in batch.extras if batch.is_per_row(name)]
        rest = batch.inputs.shape[2:], batch.targets.shape[2:], *layout[1:], *per_row
        alike.setdefault((form.kinds, layout.shape[1].bit_length(), *rest), []).append(each)
    for own in alike.values():
        yield own[0] if len(own) == 1 else _together(own)


def _together(batches: Sequence[Joined]) -> Joined:
    form, first, ((layout, readers),) = *batches[0][:2], batches[0][2].items()
    shapes = [next(iter(readers)).shape for *_, readers in batches]
    size = sum(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
    own = [batch for _, batch, _ in batches]

    def stacked(parts: Sequence[Any], rest: Sequence[int]) -> Any:
        found, start = arrays.zeros((*size, *rest), parts[0]), 0
        for part, (rows, length, *_) in zip(parts, shapes, strict=True):
            found[start : (start := start + rows), :length] = part
        return found

    def keyword(name: str) -> Any:
        if not hasattr(value := first.extras.get(name, True), "shape") and name != "mask":
            return value
        if name != "mask" and first.is_per_row(name):
            return arrays.library(value).concatenate([b.extras[name].reshape(-1) for b in own])
        values = [batch.extras.get(name, value) for batch in own]
        if not hasattr(value, "shape"):
            return stacked(
                [arrays.beside(value, first.targets)] * len(own), [1] * (len(shapes[0]) - 2)
            )
        pairs = zip(values, shapes, strict=True)
        return stacked([v.reshape(aligned(name, v.shape, s)) for v, s in pairs], shapes[0][2:])

    inputs = stacked([batch.inputs for batch in own], first.inputs.shape[2:])
    targets = stacked([batch.targets for batch in own], first.targets.shape[2:])
    batch = Batch(inputs, targets, {name: keyword(name) for name in {"mask", *first.extras}})
    return form, batch, {layout._replace(shape=(*size, *layout.shape[2:])): readers}
