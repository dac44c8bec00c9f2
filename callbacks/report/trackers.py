"""Hands figures, tables and the page to MLflow and TensorBoard."""

import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightmeter.callbacks.report.findings import Findings, HeadFindings, Table
from lightmeter.loggers import MLflowLogger
from lightmeter.loggers.mlflow.summary import marked
from lightmeter.loggers.mlflow.tags import DESCRIPTION

PAGE = "report.html"


def take_figures(loggers: Iterable[Logger]) -> bool:
    """Whether any of the loggers shows figures."""
    return any(isinstance(logger, MLflowLogger | TensorBoardLogger) for logger in loggers)


def send_figures(loggers: Iterable[Logger], found: Findings, pngs: Mapping[int, bytes]) -> None:
    """Send a pass's figures. `pngs` has those that were drawn, by their chart's `id`."""
    from PIL import Image

    drawn = [
        (_path(found, head, _folder(chart["name"])), pngs[id(chart)])
        for head in found["heads"]
        for chart in head["charts"]
        if id(chart) in pngs
    ]
    for logger in loggers:
        for path, png in drawn:
            if isinstance(logger, MLflowLogger):
                logger.log_file(png, f"{path}.png")
            elif isinstance(logger, TensorBoardLogger):
                pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
                tag = f"figures/{path}"  # a section of their own, apart from the curves
                logger.experiment.add_image(tag, pixels, found["step"], dataformats="HWC")


def send_page(
    loggers: Iterable[Logger], page: str, passes: Sequence[Findings], summary: str
) -> None:
    """Send the page and its tables to MLflow, and make its summary the run's description."""
    for logger in loggers:
        if isinstance(logger, MLflowLogger):
            logger.log_file(page, PAGE)
            logger.set_tags({DESCRIPTION: marked(summary)})
            tables = dict(_tables(passes))
            for path, table in tables.items():
                logger.log_file(_as_json(table), path)
            if tables:
                logger.list_tables(tables)


def _tables(passes: Sequence[Findings]) -> Iterator[tuple[str, Table]]:
    for found in passes:
        for head in found["heads"]:
            yield from ((_path(found, head, f"{t['name']}.json"), t) for t in head["tables"])


def _as_json(table: Table) -> str:
    def cell(value: str | float) -> str | float | None:
        if isinstance(value, str | int):
            return value
        return float(f"{value:.7g}" if value % 1 else value) if math.isfinite(value) else None

    data = [[cell(value) for value in row] for row in table["data"]]
    return json.dumps({"columns": table["columns"], "data": data})


def _path(found: Findings, head: HeadFindings, name: str) -> str:
    folders = [*found["stem"].removesuffix("/").split("/"), *head["route"]]
    return "/".join([*map(_folder, folders), name])


def _folder(name: str) -> str:
    """A user's name as one harmless folder, which no other name shares."""
    safe = re.sub(r"[^\w-]", "_", name)[:48]
    return name if name and safe == name else f"{safe}-{zlib.crc32(ascii(name).encode()):08x}"
