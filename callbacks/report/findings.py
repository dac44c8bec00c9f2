"""What a report says, as plain data: small enough for a checkpoint, and not yet drawn."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

Verdict = Literal["better", "not clearly better", "no better", "unbeatable", ""]


class Line(TypedDict):
    """A headline score, and what to hold it against."""

    name: str
    value: float
    support: float | None
    interval: list[float] | None
    guess: float | None  # what the best constant prediction gets
    is_estimate: bool  # whether `guess` comes from a sample
    verdict: Verdict
    worst_group: str
    about: NotRequired[str]  # what the metric measures


class Chart(TypedDict):
    """A figure. `labels` are the user's words; `numbers` stand in where a font lacks them."""

    name: str
    title: str
    kind: Literal["lines", "points", "matrix", "bars", "histogram", "steps", "epochs"]
    axes: list[str]
    labels: list[str]
    numbers: list[str]
    data: list[list[list[float]]]  # x and y per label; else one matrix, or one row of bars
    guides: list[list[float]]  # dashed lines, each through two points
    note: str
    guide_labels: NotRequired[list[str]]
    task: NotRequired[str]  # if it shows one alone


class Table(TypedDict):
    """Values by class, task, group or quantile; or the worst rows."""

    name: str
    title: str
    columns: list[str]
    data: list[list[str | float]]
    note: NotRequired[str]


class HeadFindings(TypedDict):
    """Where one head fails."""

    route: list[str]
    notes: list[str]
    charts: list[Chart]
    tables: list[Table]
    summary: NotRequired[list[str]]  # its sentences for the top of the page


class Findings(TypedDict):
    """One pass over one dataloader."""

    stem: str
    title: str
    about: str
    step: int
    epoch: NotRequired[int]
    level: float | None  # of the intervals
    lines: list[Line]
    heads: list[HeadFindings]


def printable(text: str) -> str:
    """The text, with control characters and broken Unicode spelt out."""
    needed = "\u200c\u200d\u00a0\u3000"  # joiners and spaces that some scripts use
    return "".join(c if c.isprintable() or c in needed else ascii(c)[1:-1] for c in text)


def score_text(value: float) -> str:
    """A score, short enough for a column."""
    if value == 0:
        return "0.0000"
    if 1e4 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 else f"{value:.3g}"


def count_text(weight: float) -> str:
    """A count, which sample weights may have made a fraction."""
    return f"{weight:,.0f}" if weight % 1 == 0 or weight >= 1000 else f"{weight:.4g}"


def guess_text(line: Line) -> str:
    """The constant guess's score, marked if it is an estimate."""
    return "" if line["guess"] is None else "~" * line["is_estimate"] + score_text(line["guess"])


def cell_text(value: str | float) -> str:
    """An id, a label or a number, of one row."""
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def listed(texts: list[str], most: int, joint: str = " and") -> str:
    """The first few, and how many more there are."""
    return ", ".join(texts[:most]) + f"{joint} {len(texts) - most:,} more" * (len(texts) > most)
