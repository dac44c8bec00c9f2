"""The report's section on training itself."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lightmeter.callbacks.health.record import Record
from lightmeter.callbacks.report.chart_data import MAX_LINES, chart
from lightmeter.callbacks.report.findings import Chart, printable

_CURVES = (  # a title, its axis, and what its keys start with
    ("Gradient norm", "Norm", ("grad_norm", "grad_norm_max")),
    ("Gradient norm by module", "Norm", ("grad_norm_by_module",)),
    ("Weight norm", "Norm", ("weight_norm",)),
    ("Learning rate", "Rate", ("lr",)),
    ("Speed", "Rows per second", ("rows_per_s",)),
    ("Waiting for data", "Share of the time", ("data_wait",)),
)
_LABELS = {"grad_norm": "mean", "grad_norm_max": "largest"}


class Health(NamedTuple):
    """`alarm` stands at the top of the page, and the `notes` above the charts."""

    alarm: str
    notes: list[str]
    charts: list[Chart]


def section(record: Record) -> Health:
    """What a `HealthMonitor` has found."""
    notes = list(map(printable, record.diagnoses()))
    alarm = notes.pop(0) if record.alarm else ""
    return Health(alarm, notes, list(_charts(record)))


def _charts(record: Record) -> Iterator[Chart]:
    lines: dict[str, list[tuple[int, float]]] = {}
    for step, values in record.history:
        for key, value in values.items():
            lines.setdefault(key, []).append((step, value))
    for title, axis, stems in _CURVES:
        own = {k: np.array(v).T for k, v in lines.items() if k.partition("/")[0] in stems}
        peaks = {k: np.max(y, initial=-1, where=np.isfinite(y)) for k, (_, y) in own.items()}
        keys = sorted((k for k in own if peaks[k] >= 0), key=lambda k: -peaks[k])[:MAX_LINES]
        if not keys:
            continue
        names = [_LABELS.get(key, key.partition("/")[2] or key) for key in keys]
        note = f"The {MAX_LINES} largest of {len(own)}. " * (len(own) > MAX_LINES)
        guides: list[Any] = []
        if record.first_step is not None and axis == "Norm":
            guides = [[record.first_step, 0, record.first_step, 1]]
            note += "Dashed: the first non-finite step."
        named = dict(enumerate(names)) if keys[1:] or "/" in keys[0] else {}
        data = [own[key] for key in keys]
        yield chart(stems[0], title, "steps", ["Step", axis], data, named, note, guides)
