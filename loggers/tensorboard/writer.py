"""torch's `SummaryWriter`, writing into the logger's event file.

TensorBoard follows one file per run at a time, so images and scalars must share it.
"""

from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter, SummaryWriter

from lightmeter.loggers.tensorboard import events


class SharedFileWriter(FileWriter):
    """Hands each event to `write`, with no queue, thread or file of its own."""

    def __init__(self, write: Callable[[bytes], None], log_dir: Callable[[], str]) -> None:
        self.event_writer = _EventSink(write, log_dir)


class SharedSummaryWriter(SummaryWriter):
    """A `SummaryWriter` that touches no disk until it is used, and follows a resumed run."""

    all_writers: Any
    file_writer: Any

    def __init__(self, file_writer: SharedFileWriter, **options: Any) -> None:
        self._shared = file_writer
        super().__init__(log_dir="unused", **options)
        self.file_writer = file_writer
        del self.log_dir

    def __getattr__(self, name: str) -> object:
        if name == "log_dir":
            return self._shared.event_writer.get_logdir()
        raise AttributeError(name)

    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:  # where `add_scalars` keeps the writers of its sub-runs
            self.all_writers = {}
        return self._shared


class _EventSink:
    def __init__(self, write: Callable[[bytes], None], log_dir: Callable[[], str]) -> None:
        self._write = write
        self.get_logdir = log_dir

    def add_event(self, event: Event) -> None:
        self._write(events.encode(event))

    def flush(self) -> None:
        """Every event has already been handed on."""

    close = reopen = flush
