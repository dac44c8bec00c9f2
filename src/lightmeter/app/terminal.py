"""What `lightmeter train` shows as it runs. Only the command may change its process so."""

import logging
import re
import shutil
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.callbacks.progress.rich_progress import RichProgressBarTheme
from rich.progress import BarColumn

# Listed one by one, since a user's own messages and early stopping's use the same loggers.
_ROUTINE = re.compile(
    r"[GTHI]PU available: |LOCAL_RANK: |💡 Tip: |`Trainer.fit` stopped: `max_"
    r"|Restoring states from |Loaded model weights from "
)
_SPEED_ADVICE = "You are using a CUDA device"
_BESIDE_THE_BAR = 74  # characters


def quieten(is_example: bool) -> None:
    """Keep Lightning's routine lines off the terminal. Hydra's log file still gets them.

    Advice on speed is left out only for the examples, whose data is small and in memory.
    """

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno > logging.INFO or "lightning" not in record.name:
            return True
        text = record.getMessage()
        return not (_ROUTINE.match(text) or (is_example and text.startswith(_SPEED_ADVICE)))

    root = logging.getLogger()
    loggers = [*map(logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric"))]
    if root.handlers:  # Hydra prints each record, so Lightning's handlers would double it.
        for logger in loggers:
            logger.handlers, logger.propagate = [], True
    for logger in (root, *loggers, logging.getLogger("pytorch_lightning")):
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.addFilter(is_news)
    # Lightning calls something that torch has deprecated, which no user can change.
    warnings.filterwarnings("ignore", ".*LeafSpec", module=r"lightning\.")
    if is_example:
        warnings.filterwarnings("ignore", ".*does not have many workers")


class Bar(RichProgressBar):
    """Lightning's progress bar, with a line for each value so that it fits a narrow terminal."""

    def __init__(self) -> None:
        super().__init__(theme=RichProgressBarTheme(metrics_text_delimiter="\n"))

    def configure_columns(self, trainer: Trainer) -> list[Any]:
        """The bar gives way to the names, which would otherwise be cut short."""
        columns = super().configure_columns(trainer)
        for column in columns:
            if isinstance(column, BarColumn):
                room = shutil.get_terminal_size().columns - _BESIDE_THE_BAR
                column.bar_width = min(max(room, 5), 40)
        return columns

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Without `v_num`, which would be the last four characters of the run's name."""
        return {k: v for k, v in super().get_metrics(trainer, pl_module).items() if k != "v_num"}
