"""What `lightmeter train` prints at the end."""

import shlex
from collections.abc import Mapping

from lightning.pytorch import Trainer
from rich import box
from rich.console import Console
from rich.table import Table

from lightmeter.loggers import MLflowLogger, TensorBoardLogger

STAGES = ("train", "val", "test")


def show(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Print the results, and the commands that open the dashboards."""
    console = Console(markup=False, highlight=False, emoji=False)
    rows: dict[str, dict[str, float]] = {}
    for key, value in values.items():
        stage, _, name = key.partition("/")
        if stage in STAGES and not name.endswith("_step"):
            rows.setdefault(name, {})[stage] = value
    table = Table("metric", box=box.SIMPLE_HEAD)
    for stage in STAGES:
        table.add_column(stage, justify="right")
    for name, row in rows.items():
        table.add_row(name, *(f"{row[stage]:.4f}" if stage in row else "" for stage in STAGES))
    if rows:
        console.print(table)
    for logger in trainer.loggers:
        if isinstance(logger, MLflowLogger):
            uri = logger.tracking_uri
            command = shlex.join(["mlflow", "ui", "--backend-store-uri", uri])
            print(f"MLflow:       {uri if uri.startswith('http') else command}")
        elif isinstance(logger, TensorBoardLogger):
            print(f"TensorBoard:  {shlex.join(['tensorboard', '--logdir', logger.save_dir])}")
