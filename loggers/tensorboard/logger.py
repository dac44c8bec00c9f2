"""`TensorBoardLogger`: Lightning's, with cheap writes that outlive a kill, and resuming."""

import itertools
import os
import socket
import time
import uuid
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning
from fsspec.implementations.local import LocalFileSystem
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch import loggers as stock
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter, summary

from lightmeter.loggers.files import LocalLog, RemoteLog
from lightmeter.loggers.hydra_config import with_job_values
from lightmeter.loggers.images import as_picture
from lightmeter.loggers.inputs import flatten, numbers_in, reject_unknown_options, storable
from lightmeter.loggers.names import as_folder
from lightmeter.loggers.plain import plain
from lightmeter.loggers.redaction import redact_keeping_types, redact_text
from lightmeter.loggers.resumable import Identity, Origin, ResumableLogger, is_rank_zero
from lightmeter.loggers.run_folder import RunFolder
from lightmeter.loggers.tensorboard import events, hparams_file
from lightmeter.loggers.tensorboard.writer import SharedFileWriter, SharedSummaryWriter

_WRITER_OPTIONS = ("comment", "purge_step", "max_queue", "flush_secs", "filename_suffix")
_EVALUATED = ".evaluated-at-"


class TensorBoardLogger(ResumableLogger, stock.TensorBoardLogger):
    """Logs to `save_dir/name/version`, handing every point to the operating system at once.

    A killed process therefore loses no point that it logged to a local disk. The class takes the
    arguments of Lightning's `TensorBoardLogger`, and `resume`.

    Args:
        save_dir: The folder to give to `tensorboard --logdir`. It may be on remote storage.
        name: The name of the experiment, which is a folder in `save_dir`.
        version: The number or name of the run. The default is the name that `RunRecorder` gives
            it, or else the next free number.
        log_graph: Whether to log the model's graph, which needs its `example_input_array`.
        default_hp_metric: Whether to log the placeholder `hp_metric`. It is off, so that the
            HParams tab lists the real metrics.
        prefix: A text to put before the key of every metric.
        sub_dir: A folder within the run's folder for the event files.
        resume: Whether a run that starts from a checkpoint continues that checkpoint's run.
        **kwargs: The options of `SummaryWriter`: `comment`, `purge_step`, `max_queue`,
            `flush_secs` and `filename_suffix`. On remote storage, a thread uploads every
            `flush_secs` seconds, which is 10 by default.
    """

    tracker = "tensorboard"

    def __init__(
        self,
        save_dir: str | Path = "logs",
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = False,
        prefix: str = "",
        sub_dir: str | Path | None = None,
        *,
        resume: bool = True,
        **kwargs: Any,
    ) -> None:
        reject_unknown_options(TensorBoardLogger, kwargs, also=_WRITER_OPTIONS)
        name = "" if name is None else str(name)
        super().__init__(
            save_dir, name, version, log_graph, default_hp_metric, prefix, sub_dir, **kwargs
        )
        self._local = isinstance(self._fs, LocalFileSystem)
        if self._local:  # a later change of directory must not move the run
            self._root_dir = self._fs._strip_protocol(os.path.expandvars(self._root_dir))
        self._purge_step = kwargs.get("purge_step")
        self.hparams: dict[str, Any] = {}
        self._hparams_unwritten = False
        self._hparam_metrics: dict[str, Any] = {}
        run = {"root": redact_text(self.root_dir), "version": version, "key": uuid.uuid4().hex}
        self._set_up(run, resume, pinned=version is not None)

    @property
    def save_dir(self) -> str:
        """The folder to give to `tensorboard --logdir`."""
        return self._root_dir

    @property
    def version(self) -> int | str:
        """The run's number, reserved on first use so that parallel jobs never share one."""
        if self._version is not None and not (self._pinned or self._begun):  # It was set later.
            self._run, self._pinned = self._run | {"version": self._version}, True
        if super().identity["version"] is None:
            self._run = self._run | {"version": self._reserve_version()}
        version: int | str = self._run["version"]
        return version

    @property
    def run_name(self) -> str | None:
        """The run's name, if `RunRecorder` gave it one, or its `version` is a text."""
        return super().run_name or (self._version if isinstance(self._version, str) else None)

    @property
    def takes_a_name(self) -> bool:
        """Whether the run's folder may still change."""
        return super().takes_a_name and not self._begun and self._version is None

    def rename(self, name: str | None) -> None:
        """Take a name whose folder is reserved, in place of a number."""
        super().rename(name)
        self._run["version"] = name

    @property
    def log_dir(self) -> str:
        """The run's folder. It is made, since callbacks write into it before the first point."""
        folder = super().log_dir
        if self._local and is_rank_zero():
            with self._guard():
                os.makedirs(folder, exist_ok=True)
        return folder

    @property
    def identity(self) -> Identity:
        """Plain data that names the current run."""
        return super().identity | {"version": self.version}

    @property
    @rank_zero_experiment
    def experiment(self) -> SummaryWriter:
        """A `SummaryWriter` for images, histograms and the like, on this run's event file."""
        if self._experiment is None:
            file_writer = SharedFileWriter(self._write, lambda: self.log_dir)
            self._experiment = SharedSummaryWriter(file_writer, **self._kwargs)
        return self._experiment

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Append the values as one event. A dict of values is drawn on one chart."""
        if not is_rank_zero():
            return
        step = int(step or 0)
        if self._hparams_unwritten and self._file:
            self._write_hparams()
        if self._visiting:  # TensorBoard cuts a curve off where a point goes back in time
            metrics = {key: value for key, value in metrics.items() if key != "epoch"}
        try:
            record = events.scalars(self._key_prefix, metrics, step)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            charts = {key: value for key, value in metrics.items() if isinstance(value, dict)}
            for key, lines in charts.items():
                with self._guard():
                    self.experiment.add_scalars(self._key_prefix + key, numbers_in(lines), step)
            rest = {key: value for key, value in metrics.items() if key not in charts}
            record = events.scalars(self._key_prefix, numbers_in(rest), step)
        self._write(record)

    @rank_zero_only
    def log_hyperparams(
        self,
        params: Mapping[str, Any] | Namespace,
        metrics: Mapping[str, Any] | float | None = None,
        step: int | None = None,
    ) -> None:
        """Record hyperparameters, less their secrets, for the HParams tab and `hparams.yaml`.

        `metrics` are logged, and become the tab's only columns; without them it offers all.
        """
        params = vars(params) if isinstance(params, Namespace) else params or {}
        self.hparams.update(redact_keeping_types(with_job_values(params)))
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, Mapping):
            metrics = {"hp_metric": metrics}
        self._hparam_metrics.update({self._key_prefix + key: 0 for key in metrics})
        # TensorBoard reads a run's first hyperparameters only, so all before a stage's first
        # point are merged.
        self._hparams_unwritten = True
        values = events.scalars(self._key_prefix, numbers_in(metrics), int(step or 0))
        self._write(values if metrics else b"", opens=False)
        if self._file and not self._in_stage:
            self._write_hparams()

    @rank_zero_only
    def log_image(self, key: str, image: Any, step: int | None = None) -> None:
        """Show a tensor, an array, a figure or a PIL image in the Images tab, by step."""
        pixels, tag = np.asarray(as_picture(image)), storable(f"{self._key_prefix}{key}")
        self.experiment.add_image(tag, pixels, int(step or 0), dataformats="HWC")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_experiment": None}

    def _reserve_version(self) -> int | str:
        with self._guard():
            first = self._get_next_version()
            if not (self._local and is_rank_zero()):
                return first
            Path(self.root_dir).mkdir(parents=True, exist_ok=True)
            for version in itertools.count(first):
                with suppress(FileExistsError):
                    self._path_of(version).mkdir()
                    return version
        # Storage that cannot be listed may hold any number.
        return self._get_next_version() if self._local else f"version_{self._run['key'][:8]}"

    def _path_of(self, version: int | str) -> Path:
        return Path(self.root_dir, _folder_name(version))

    def _marks_of(self, version: int | str) -> str:
        """How the files start that say at which steps a run was evaluated."""
        return os.path.join(self.root_dir, _folder_name(version), self.sub_dir or "", _EVALUATED)

    def _on_evaluating(self, step: int) -> None:
        if self._file:
            self._put(f"{self._marks_of(self.version)}{step}", b"")

    def _was_evaluated_after(self, origin: Origin) -> bool:
        folder = os.path.dirname(self._marks_of(origin.run["version"]))
        with self._guard():
            self._fs.invalidate_cache(folder)
            names = self._fs.ls(folder, detail=False) if self._fs.exists(folder) else []
            steps = (os.path.basename(name).partition(_EVALUATED)[2] for name in names)
            return any(int(step) > origin.step for step in steps if step.isdigit())
        return True

    def _put(self, path: str, content: bytes) -> None:
        if isinstance(self._file, RemoteLog):
            self._file.put(path, content)
        else:
            Path(path).write_bytes(content)

    def _is_current(self, run: Identity) -> bool:
        # Numbers are given out again once a folder is deleted, so a key tells such runs apart.
        fields = ("root", "version") if self._pinned else ("key",)
        return all(run[field] == self._run[field] for field in fields)

    def _folder_of(self, run: Identity) -> RunFolder | None:
        if not (self._local and self._could_write(run)):
            return None
        path = self._path_of(run["version"]) / (self.sub_dir or "")
        return RunFolder(path) if (path / f".run-{run['key']}").exists() else None

    def _could_write(self, run: Identity) -> bool:
        is_ours = isinstance(run["version"], int) or run["version"] == as_folder(
            str(run.get("name"))
        )
        return run["root"] == self._run["root"] and is_ours

    def _take_over(self, origin: Origin) -> bool:
        if (
            not origin.training
            and self._could_write(origin.run)
            and self._was_evaluated_after(origin)
        ):
            return False  # TensorBoard would hide the later values behind those of an earlier step.
        if not self._local:  # no lock tells a dead writer from a live one, so replace nothing
            return self._could_write(origin.run) and origin.stage == "test"
        if origin.stage == "validate" and (folder := self._folder_of(origin.run)):
            # Anywhere but at their end, a new point would cut the validation curves off.
            at_end = folder.is_finished() and not folder.finished_beyond(origin.global_step)
            return at_end and super()._take_over(origin)
        return super()._take_over(origin)

    def _give_back(self) -> None:
        if self._local and self._run["version"] is not None:
            with suppress(OSError):
                if self.sub_dir and (self._path_of(self._run["version"]) / self.sub_dir).exists():
                    (self._path_of(self._run["version"]) / self.sub_dir).rmdir()
                self._path_of(self._run["version"]).rmdir()

    def _move_to(self, run: Identity) -> None:
        self._run = run

    def _another_run(self) -> Identity:
        return self._run | {"version": None, "name": None, "key": uuid.uuid4().hex}

    def _renew(self, wanted: Origin | None) -> None:
        if self._begun:
            self._run = self._another_run()
            self._hparams_unwritten = bool(self.hparams)

    def _open_file(self) -> LocalLog | RemoteLog:
        # TensorBoard reads a run's files in the order of their names.
        suffix = self._kwargs.get("filename_suffix", "")
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}{suffix}"
        file: LocalLog | RemoteLog
        if self._local:
            os.makedirs(self.log_dir, exist_ok=True)
            self._folder = self._folder or RunFolder(Path(self.log_dir))
            self._folder.claim()
            Path(self.log_dir, f".run-{self._run['key']}").touch()
            file = LocalLog(Path(self.log_dir, name), self._guard)
            file.write(events.file_header())
            if not (hparams := Path(self.log_dir, self.NAME_HPARAMS_FILE)).exists():
                hparams.write_bytes(hparams_file.encode(redact_keeping_types(self.hparams)))
        else:
            every = self._kwargs.get("flush_secs", 10)
            path = f"{self.log_dir}/{name}"
            file = RemoteLog(self._fs, path, events.file_header(), self._guard, every)
        if self._purge_step is not None:
            file.write(events.restart(self._purge_step))
            self._purge_step = None
        return file

    def _open(self, running: bool) -> None:
        super()._open(running)
        if self._file and self._hparams_unwritten and not self._in_stage:
            self._write_hparams()

    def _on_closing(self, ending: str | None) -> None:
        if self._hparams_unwritten:
            self._write_hparams()

    def _write_hparams(self) -> None:
        self._hparams_unwritten = False
        self._write(events.hparams(flatten(plain(self.hparams)), self._hparam_metrics))
        path = f"{self.log_dir}/{self.NAME_HPARAMS_FILE}"
        with self._guard():
            if not (self._visiting and self._fs.exists(path)):
                self._put(path, hparams_file.encode(self.hparams))

    def _resume_record(self, source: Identity, step: int) -> bytes:
        if self._is_current(source):
            nothing_to_replay = self._folder and self._folder.is_finished()
            return b"" if nothing_to_replay else events.restart(step)
        # Indented, so that TensorBoard's Markdown shows the path as it is.
        place = " ".join(f"{source['root']}, version {source['version']}".splitlines())
        link = summary.text("lightmeter/branched_from", f"    {storable(place)}")  # type: ignore[no-untyped-call]
        return events.encode(Event(wall_time=time.time(), step=step, summary=link))

    def _on_closed(self) -> None:
        if self._experiment is not None:
            with self._guard():
                self._experiment.close()


def _folder_name(version: int | str) -> str:
    return version if isinstance(version, str) else f"version_{version}"


# For code that imports that package, and asks `isinstance`.
pytorch_lightning.loggers.TensorBoardLogger.register(TensorBoardLogger)
