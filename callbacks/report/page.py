"""The HTML report: one file that loads nothing and runs nothing."""

from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from lightmeter.callbacks.report import findings, glossary
from lightmeter.callbacks.report.findings import Chart, Findings
from lightmeter.callbacks.report.health import Health


def render(
    title: str,
    summary: Sequence[str],
    curves: Sequence[Chart],
    passes: Sequence[Findings],
    health: Health | None,
    pictures: Mapping[int, str],
) -> str:
    """The page. `pictures` has the SVG of each chart that was drawn, by the chart's `id`."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        score=findings.score_text,
        amount=findings.count_text,
        cell=findings.cell_text,
        guess=findings.guess_text,
        printable=findings.printable,
        svg=lambda chart: pictures.get(id(chart)),
    )
    template = resources.files("lightmeter.callbacks.report").joinpath("page.html")
    return environment.from_string(template.read_text("utf-8")).render(
        title=title,
        summary=summary,
        curves=curves,
        passes=passes,
        health=health,
        terms=[*glossary.entries(passes)],
    )
