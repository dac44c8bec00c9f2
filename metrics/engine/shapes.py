"""Which shapes fit together. Nothing here looks at a value, so errors are raised at once."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

Shape = tuple[int, ...]


SQUEEZED = (
    " If `squeeze()` took the first axis from a batch of one row, name the axis: `squeeze(-1)`."
)


class Layout(NamedTuple):
    """How a batch is laid out: the shape of its cells, and where its classes are, if it has any.

    A binary batch with two scores for each target has a `class_axis`, but no `classes`.
    """

    shape: Shape
    classes: int = 0
    class_axis: int | None = None
    is_soft: bool = False  # whether the targets have the class axis too
    from_logits: bool | None = None  # how two scores for a binary target are read
    masks_scores: bool = False  # whether the mask has the class axis too, which is then the last

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def scores(self) -> int:
        """How many inputs each cell has."""
        return 1 if self.class_axis is None else self.classes or 2

    def with_classes(self, entries: tuple[Any, ...], classes: Any) -> tuple[Any, ...]:
        """An entry for each axis of the cells, with one more at the class axis if there is one."""
        at = self.class_axis
        return entries if at is None else (*entries[:at], classes, *entries[at:])


def trimmed(shape: Shape) -> Shape:
    """The shape without trailing axes of 1, but with at least one axis."""
    end = len(shape)
    while end > 1 and shape[end - 1] == 1:
        end -= 1
    return tuple(shape[:end]) or (1,)


def squeezed(shape: Shape) -> Shape:
    """The shape without axes of 1 after the first. Shapes fit if they are the same like this."""
    return (*(shape[:1] or (1,)), *(size for size in shape[1:] if size != 1))


@lru_cache(maxsize=256)
def same_shape(inputs: Shape, targets: Shape) -> Layout:
    """The layout of one input per target."""
    if squeezed(inputs) != squeezed(targets):
        raise ValueError(
            f"{_both(inputs, targets)} do not match. This metric takes one input per target. For "
            'a score per class, use a Categorical metric, as a monitor does with kind="multiclass".'
            " Of a mean and a variance, pick the mean, as in [..., 0]. To score the median of some "
            "quantiles, give it a head of its own." + _if_squeezed(inputs, targets)
        )
    return Layout(trimmed(targets))


@lru_cache(maxsize=256)
def binary(inputs: Shape, targets: Shape, from_logits: bool) -> Layout:
    """The layout of one score per target, or of two: on the last axis, or else on the second."""
    own, cells = squeezed(inputs), squeezed(targets)
    axes = {at for at in (1, len(own) - 1) if at and own == (*cells[:at], 2, *cells[at:])}
    if len(axes) > 1:
        raise ValueError(
            f"{_both(inputs, targets)} leave open which axis has the two classes. Pass one score "
            "per target: the second probability, or the second logit less the first."
        )
    if not axes or own == cells:
        return same_shape(inputs, targets)
    axis = [at for at, size in enumerate(inputs) if size != 1 or not at][axes.pop()]
    return Layout(trimmed(_without(inputs, axis)), 0, axis, from_logits=from_logits)


@lru_cache(maxsize=256)
def with_classes(
    inputs: Shape, floating: bool, targets: Shape, class_dim: int, classes: int | None
) -> Layout:
    """The layout of a score per class and target, or of a predicted label per target."""
    shape, scores = squeezed(targets), tuple(inputs)
    if not floating and squeezed(scores) == shape:
        if class_dim in range(1, len(scores) - 1) and scores[class_dim] == classes:
            raise ValueError(
                f"Integer inputs of shape {scores} may be one-hot, since axis {class_dim} has "
                "num_classes entries. If so, pass them as floats. If they are predicted labels, "
                "leave class_dim at -1."
            )
        if classes is None:
            raise ValueError(
                "Integer inputs of the targets' shape are predicted labels, which do not show how "
                "many classes there are. If they are one-hot rows, pass the argmax of both, with "
                "num_classes, or else floats; if several labels may hold at once, use a Binary "
                "metric. If they are labels, set num_classes, or pass a score per class."
            )
        return Layout(trimmed(targets), classes)
    axis = class_dim + len(scores) if class_dim < 0 else class_dim
    if class_dim == -1 and len(scores) > 2 and squeezed(scores[:-1]) != shape:
        axis = max(len(trimmed(scores)) - 1, 1)  # as after a pooling layer
    cells, is_soft = _without(scores, axis), axis > 0 and squeezed(scores) == shape
    kept_axis = (*scores[:axis], 1, *scores[axis + 1 :])
    if not 0 <= axis < len(scores) or not (is_soft or shape in map(squeezed, (cells, kept_axis))):
        raise ValueError(
            f"{_both(inputs, targets)} do not match with classes on axis {class_dim}. Inputs need "
            "the targets' shape plus a class axis, which class_dim moves; one-hot or soft targets "
            "have that axis too. For one probability or logit per target, use a Binary metric; "
            "for predicted labels, pass integers." + _if_squeezed(inputs, targets)
        )
    if scores[axis] < 2:
        raise ValueError(
            f"Inputs of shape {scores} have a class axis of {scores[axis]}. For one score per "
            'target, use a Binary metric, as a monitor does with kind="binary" or '
            '"binary_segmentation". Pass predicted labels as integers.'
        )
    if classes not in (None, scores[axis]):
        raise ValueError(f"num_classes is {classes}, but the inputs score {scores[axis]} classes.")
    return Layout(trimmed(cells), scores[axis], axis, is_soft)


@lru_cache(maxsize=256)
def with_quantiles(inputs: Shape, targets: Shape, count: int) -> Layout:
    """The layout of a prediction for each quantile and target."""
    axis = len(trimmed(inputs)) - 1
    if count == 1 and squeezed(inputs) == squeezed(targets):
        return Layout(trimmed(targets))
    if count == 1 or not axis or squeezed(inputs) != (*squeezed(targets), count):
        raise ValueError(
            f"{_both(inputs, targets)} do not match for {count} quantile{'s' * (count > 1)}. "
            "Inputs need the targets' shape, and then a last axis with a prediction for each of "
            "`quantiles`." + _if_squeezed(inputs, targets)
        )
    return Layout(trimmed(inputs[:axis]), count, axis)


@lru_cache(maxsize=256)
def with_candidates(inputs: Shape, targets: Shape, mask: Shape) -> Layout:
    """The layout of a score per query and candidate, with a gain for each or an index per query."""
    axis = max(len(trimmed(inputs)) - 1, 1)
    queries = trimmed(inputs[:axis])
    has_gains = len(targets) > 1 and squeezed(inputs) == squeezed(targets)
    if (
        len(inputs) < 2
        or not inputs[axis]
        or not (has_gains or squeezed(targets) == squeezed(queries))
    ):
        raise ValueError(
            f"{_both(inputs, targets)} do not fit a retrieval metric. Inputs are queries by "
            "candidates: pad the lists to one length, with a `mask` that is false in the padding. "
            "Targets are gains of that shape, such as 1 for each relevant candidate, or one index "
            "per query. A single query needs a first axis: `[None]`."
            + _if_squeezed(inputs, targets)
        )
    try:
        aligned("mask", mask, queries)
    except ValueError:
        aligned("mask", mask, (*queries, inputs[axis]))
        return Layout(queries, inputs[axis], axis, has_gains, masks_scores=True)
    return Layout(queries, inputs[axis], axis, has_gains)


@lru_cache(maxsize=256)
def aligned(name: str, shape: Shape, cells: Shape) -> Shape:
    """The shape under which a value per row or per cell broadcasts to the cells."""
    own = trimmed(shape)
    padded = own + (1,) * (len(cells) - len(own))
    if len(padded) == len(cells) and all(a in (1, b) for a, b in zip(padded, cells, strict=True)):
        return padded
    if squeezed(own) == squeezed(cells):
        return cells
    raise ValueError(
        f"{name} has shape {tuple(shape)}, which does not fit targets of shape {cells}. Give one "
        f"value per row ({cells[0]}) or per target ({math.prod(cells)}, in the targets' shape)."
        + SQUEEZED
        * (cells[0] == 1)
    )


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _if_squeezed(inputs: Shape, targets: Shape) -> str:
    has_one_row = 1 in (squeezed(inputs)[0], squeezed(targets)[0])
    return SQUEEZED * (has_one_row or (len(inputs) == 1 and inputs == targets))


def _both(inputs: Shape, targets: Shape) -> str:
    return f"Inputs of shape {tuple(inputs)} and targets of shape {tuple(targets)}"
