"""A chart as plain data, with labels that are short enough to draw."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from lightmeter.callbacks.report.findings import Chart, printable

MAX_LINES, MAX_CORNERS = 5, 150
_LONGEST_LABEL = 24


def short_labels(names: dict[int, Any]) -> dict[int, str]:
    """Short, and still distinct: long names lose what all of them begin with, then their middle."""
    texts = {number: printable(str(name)) for number, name in names.items()}
    if len(texts) > 1 and max(map(len, texts.values())) > _LONGEST_LABEL:
        same = takewhile(lambda letters: len({*letters}) == 1, zip(*texts.values(), strict=False))
        shared = re.sub(r"[^\W_]*$", "", "".join(each[0] for each in same))
        texts = {k: f"…{v.removeprefix(shared)}" if shared[3:] else v for k, v in texts.items()}
    half = _LONGEST_LABEL // 2
    texts = {
        k: v if len(v) <= _LONGEST_LABEL else f"{v[:half]}…{v[1 - half :]}"
        for k, v in texts.items()
    }
    counts = Counter(texts.values())
    return {k: f"{v} #{k}" if counts[v] > 1 else v for k, v in texts.items()}


def chart(
    name: str,
    title: str,
    kind: Any,
    axes: list[str],
    data: Sequence[Any],
    names: dict[int, Any],
    note: str,
    guides: list[list[float]] | None = None,
) -> Chart:
    """A chart whose lines or bars have some `names`, by their numbers."""
    return Chart(
        name=name,
        title=title,
        kind=kind,
        axes=axes,
        labels=[*short_labels(names).values()],
        numbers=[f"#{number}" for number in names],
        data=[np.asarray(part, dtype=float).tolist() for part in data],
        guides=guides or [],
        note=note.strip(),
    )
