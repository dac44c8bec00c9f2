"""Charts as pictures. Only this module imports matplotlib, and only once a stage is over."""

import io
import warnings
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from lightmeter.callbacks.report.findings import Chart, count_text

_STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",  # The browser sets the text, with fonts for any script.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "legend.fontsize": 8,
}
_GUIDE: dict[str, Any] = {"color": "#8a929c", "linestyle": "--", "linewidth": 0.9, "zorder": 1}
_WIDTH, _HEIGHT = 3.6, 3.2  # inches
_INCHES_PER_LETTER = 0.072


class Picture(NamedTuple):
    """A chart for the page, and for the trackers if there are any."""

    svg: str
    png: bytes


def draw(chart: Chart, with_png: bool) -> Picture:
    """Draw a chart, whatever the user's matplotlib settings are."""
    svg, png = io.StringIO(), io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = _figure(chart, chart["labels"])
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
        if with_png:
            if (labels := _legible(chart)) != chart["labels"]:
                figure = _figure(chart, labels)
            figure.suptitle(chart["title"], y=0.985, fontweight="bold", fontsize=10)
            figure.text(0.5, 0.9, chart["note"], ha="center", fontsize=7, color="#57606a")
            figure.savefig(png, format="png", dpi=130)
    text = svg.getvalue()
    return Picture(text[text.index("<svg") :], png.getvalue())


def _legible(chart: Chart) -> list[str]:
    """The labels, with a number for each that the picture's font cannot write."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    return [
        label if all(font.get_char_index(ord(letter)) for letter in label) else number
        for label, number in zip(chart["labels"], chart["numbers"], strict=True)
    ]


def _figure(chart: Chart, labels: list[str]) -> Figure:
    # Margins are reckoned here: a layout engine would draw everything twice.
    kind, figure = chart["kind"], Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlabel=chart["axes"][0], ylabel=chart["axes"][1])
    if kind == "matrix":
        _matrix(axes, np.array(chart["data"][0]), labels)
    elif kind == "bars":
        axes.barh(range(len(labels)), chart["data"][0][0], tick_label=labels)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=chart["name"] == "confusion"))
        axes.invert_yaxis()
    else:
        _plot(axes, chart, labels)
    room = max((_inches(each.get_text()) for each in axes.get_yticklabels()), default=0)
    left, bottom, grown = 0.4 + room, 0.5, 1.2 * (kind == "matrix" and len(labels) > 10)
    right = max(0.15, max(_inches(each.get_text()) for each in axes.get_xticklabels()) / 2)
    width, height = max(_WIDTH, left + 2.3) + grown, _HEIGHT + grown
    figure.set_size_inches(width, height)
    axes.set_position(
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + 0.38) / height)
    )
    return figure


def _inches(text: str) -> float:
    return len(text.encode("gb18030")) * _INCHES_PER_LETTER  # Wide letters count twice.


def _matrix(axes: Axes, pairs: Any, labels: list[str]) -> None:
    shares = pairs / np.maximum(pairs.sum(1, keepdims=True), np.finfo(float).tiny)
    places = np.arange(len(pairs))
    axes.pcolormesh(places, places, np.sqrt(shares), cmap="Blues", vmin=0, vmax=1.15)
    if max(map(_inches, labels)) * len(labels) > 2.3 and not labels[-1].isdigit():
        axes.set_xticks(places, map(str, places), size=8)  # Only the rows have room for names.
        labels = [f"{label.removesuffix(f' #{at}')}  {at}" for at, label in enumerate(labels)]
    else:
        axes.set_xticks(places, labels)
    axes.set_yticks(places, labels)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    size = min(
        11, 230 / len(pairs) / max(len(count_text(pairs.max())), 2) * (1 + (len(pairs) > 10) / 3)
    )
    for true, predicted in np.argwhere((pairs > 0) | (len(pairs) == 2)):
        colour = "white" if shares[true, predicted] > 0.5 else "black"
        text = count_text(pairs[true, predicted])
        axes.text(predicted, true, text, ha="center", va="center", color=colour, size=size)


def _plot(axes: Axes, chart: Chart, labels: list[str]) -> None:
    look: dict[str, Any] = {"marker": "o" if chart["name"] == "calibration" else "", "ms": 4}
    if chart["kind"] in ("steps", "epochs"):  # A point between two gaps would not show as a line.
        look = {"marker": ".", "ms": 3, "linewidth": 1.2}
    if chart["kind"] == "points":
        look = {"marker": "o", "ms": 3.5, "linestyle": "", "alpha": 0.55, "mew": 0}
    if chart["kind"] == "histogram":
        (edges,), (counts,) = chart["data"]
        lines: list[Any] = [axes.stairs(counts, edges, fill=True, alpha=0.8)]
    else:
        lines = [axes.plot(x, y, **look)[0] for x, y in chart["data"]]
    if chart["kind"] == "epochs":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif chart["name"] == "recall":
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    elif chart["kind"] == "lines" and chart["name"] != "cost":
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    if chart["name"] == "cost" or chart["kind"] in ("steps", "epochs"):
        heights = [y for _, line in chart["data"] for y in line if np.isfinite(y)]
        if heights and 0 < 30 * min(heights) < max(heights):
            axes.set_yscale("log")  # A spike would flatten the part that matters.
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        elif chart["kind"] == "steps":
            axes.set_ylim(0, 1.08 * max(heights, default=0) or 1)
            axes.ticklabel_format(axis="y", scilimits=(-2, 4))
    if chart["kind"] == "steps" or chart["name"] == "cost":
        axes.update_datalim(
            [(x, 1) for x, *_ in chart["guides"]] or np.empty((0, 2)), updatey=False
        )
        axes.autoscale_view(scaley=False)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # Guides must not stretch the view.
    guides = [
        axes.axvline(x1, **_GUIDE) if x1 == x2 else axes.axline((x1, y1), (x2, y2), **_GUIDE)
        for x1, y1, x2, y2 in chart["guides"]
    ]
    if chart.get("guide_labels"):
        for guide, colour in zip(guides, ("#57606a", "#d95f02"), strict=False):
            guide.set(color=colour, linewidth=1.2)
        lines, labels = guides, chart["guide_labels"]
    axes.locator_params("x", nbins=5)
    for axis in (axes.xaxis, axes.yaxis) if chart["kind"] != "steps" else ():
        if axis.get_scale() == "linear" and 1e4 <= max(map(abs, axis.get_view_interval())) < 1e10:
            axis.set_major_formatter("{x:,.12g}")  # in full, and not as an offset in a corner
            axis.set_major_locator(MaxNLocator(3 if axis is axes.xaxis else 6))
    if labels and chart["kind"] == "points":
        axes.set_xlabel(f"{chart['axes'][0]}: {labels[0]}")
    elif labels:
        corners = {"roc": "lower right", "precision_recall": "lower left"}
        corner: Any = corners.get(chart["name"], "best")
        axes.legend(lines, labels, loc=corner)
