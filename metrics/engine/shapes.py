"""Which shapes fit together. Nothing here looks at a value, so errors are raised at once."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """How a batch is laid out: the shape of its cells, and where its classes are, if it has any."""

    shape: Shape
    classes: int = 0
    class_axis: int | None = None

    @property
    def columns(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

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


@lru_cache(maxsize=256)
def same_shape(inputs: Shape, targets: Shape) -> Layout:
    """The layout of one input per target."""
    shape = trimmed(targets)
    if trimmed(inputs) != shape:
        raise ValueError(
            f"{_both(inputs, targets)} do not match. This metric takes one input per target; "
            "for a score per class, use a Categorical metric."
        )
    return Layout(shape)


@lru_cache(maxsize=256)
def with_classes(
    inputs: Shape, floating: bool, targets: Shape, class_dim: int, classes: int | None
) -> Layout:
    """The layout of a score per class and target, or of a predicted label per target."""
    shape, scores = trimmed(targets), tuple(inputs)
    if not floating and trimmed(scores) == shape:
        if classes is None:
            raise ValueError(
                "Integer inputs of the targets' shape are predicted labels, which do not show how "
                "many classes there are. If they are one-hot rows, pass the argmax of both, with "
                "num_classes; if several labels may hold at once, use a Binary metric. Otherwise "
                "set num_classes, or pass a score per class."
            )
        return Layout(shape, classes)
    if len(scores) > len(shape) + 1 and scores[-1] == 1 and scores[:-2] == shape:
        scores = scores[:-1]
    axis = class_dim + len(scores) if class_dim < 0 else class_dim
    cells = scores[:axis] + scores[axis + 1 :]
    kept_axis = (*scores[:axis], 1, *scores[axis + 1 :])
    if not 0 <= axis < len(scores) or shape not in (trimmed(cells), trimmed(kept_axis)):
        raise ValueError(
            f"{_both(inputs, targets)} do not match with classes on axis {class_dim}. Inputs need "
            "the targets' shape plus a class axis, which class_dim moves. Targets are class "
            "indices, not one-hot rows. For one probability or logit per target, use a Binary "
            "metric; for predicted labels, pass integers."
        )
    if scores[axis] < 2:
        raise ValueError(
            f"Inputs of shape {scores} have a class axis of {scores[axis]}. For one score per "
            "target, use a Binary metric."
        )
    if classes not in (None, scores[axis]):
        raise ValueError(f"num_classes is {classes}, but the inputs score {scores[axis]} classes.")
    return Layout(trimmed(cells), scores[axis], axis)


@lru_cache(maxsize=256)
def aligned(name: str, shape: Shape, cells: Shape) -> Shape:
    """The shape under which a value per row or per cell broadcasts to the cells."""
    own = trimmed(shape)
    padded = own + (1,) * (len(cells) - len(own))
    if len(padded) == len(cells) and all(a in (1, b) for a, b in zip(padded, cells, strict=True)):
        return padded
    if len(own) > len(cells) and own[0] == cells[0] and _squeezed(own) == _squeezed(cells):
        return cells
    raise ValueError(
        f"{name} has shape {tuple(shape)}, which does not fit targets of shape {cells}. Give one "
        f"value per row ({cells[0]}) or per target ({math.prod(cells)}, in the targets' shape)."
    )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _both(inputs: Shape, targets: Shape) -> str:
    return f"Inputs of shape {tuple(inputs)} and targets of shape {tuple(targets)}"
