"""The life of a run, the same in both trackers: when it opens, and what a checkpoint does to it."""

import atexit
import os
import sys
import time
from abc import abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightmeter import naming
from lightmeter.loggers import variables
from lightmeter.loggers.endings import ending_of
from lightmeter.loggers.files import DiskGuard, LocalLog, RemoteLog
from lightmeter.loggers.mailbox import Mailbox
from lightmeter.loggers.run_folder import RunFolder

_MOST_WAITING_RECORDS = 50_000
_SECONDS_BETWEEN_ATTEMPTS = 5.0

Identity = dict[str, Any]
"""Plain data that names a run: what a checkpoint keeps of a logger."""


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a trainer loaded: its run, how far it was, and what it is loaded for."""

    run: Identity
    global_step: int
    stage: str
    step: int  # the loggers'
    is_for_a_sweep: bool = False  # whose jobs may start from a finished run, and must not take it

    @property
    def training(self) -> bool:
        """Whether the checkpoint is trained on, rather than evaluated."""
        return self.stage == "fit"


def is_rank_zero() -> bool:
    """Whether this is the one process that writes."""
    return not rank_zero_only.rank  # type: ignore[attr-defined]


class ResumableLogger(Logger):
    """A logger that appends records to one file, and opens it only once it knows its run.

    Scripts log hyperparameters before `fit` reads a checkpoint, so those wait in memory for the
    first point. `RunKeeper` calls `hold`, `restore`, `begin` and `finish_training`, in that order.
    """

    tracker: ClassVar[str]
    """The name under which checkpoints keep this kind of logger's run."""
    LOGGER_JOIN_CHAR: str
    _prefix: str

    def _set_up(self, run: Identity, resume: bool, pinned: bool) -> None:
        self._run = run
        self._resume = naming.flag("resume", resume)
        self._pinned = pinned  # the user named the run
        self._begun = False  # something of this run has been written
        self._is_settled = False  # a stage has begun in this run, so its name stays
        self._visiting = False  # only evaluating a checkpoint of a run that others trained
        self._held = False  # a checkpoint may yet be loaded
        self._in_stage = False  # between `begin` and the end of a fit, test, ...
        self._running = False
        self._origin: Origin | None = None
        self._waiting: list[bytes] = []
        self._next_attempt = 0.0  # to open the file, after the disk refused
        self._file: LocalLog | RemoteLog | None = None
        self._folder: RunFolder | None = None
        errors = Exception if "://" in str(self.save_dir) else OSError
        self._guard = DiskGuard(type(self).__name__, str(self.save_dir), errors)
        variables.note_hydra_job()
        self._mailbox = Mailbox()

    @property
    def _key_prefix(self) -> str:
        return f"{self._prefix}{self.LOGGER_JOIN_CHAR}" if self._prefix else ""

    @property
    def identity(self) -> Identity:
        """Plain, secret-free data that names the current run."""
        self._on_use()
        self._catch_up()
        return self._run

    @property
    def run_name(self) -> str | None:
        """The run's name, if `RunRecorder` or the user gave it one."""
        self._catch_up()
        return self._run.get("name")

    @property
    def takes_a_name(self) -> bool:
        """Whether the run may still be renamed."""
        self._on_use()
        self._catch_up()
        return not (self._pinned or (self._begun and self._is_settled))

    @property
    def runs_folder(self) -> str:
        """The folder that has one for each of the experiment's runs."""
        return os.path.join(self.save_dir or "", self.name or "")

    def rename(self, name: str | None) -> None:
        """Take a name whose folder is reserved, and give back the earlier one's."""
        self._give_back()
        self._run = self._run | {"name": name}

    def _give_back(self) -> None:
        """Remove the folder that was reserved for the run, if it is still unused."""
        if name := self._run.get("name"):
            with suppress(OSError):
                os.rmdir(os.path.join(self.runs_folder, name))

    @rank_zero_only
    def hold(self) -> None:
        """Keep records in memory until `begin`, since a checkpoint may yet change the run."""
        self._on_use()
        self._catch_up()
        self._held, self._origin = True, None

    @rank_zero_only
    def restore(self, origin: Origin) -> None:
        """Continue the checkpoint's run, or start a new one if that would mix two histories."""
        own = self._is_current(origin.run)
        if not self._held or (own and not self._begun):  # a tuner going back to where it started
            return
        self._origin = origin
        has_own_run = self._begun and not self._visiting
        if self._pinned or (has_own_run and not (own and origin.training)):
            return
        self._close(None)
        self._visiting = not origin.training
        if self._resume and self._take_over(origin):
            if not self._begun:
                self._give_back()
            self._move_to(origin.run)
            self._begun = self._is_settled = True
        else:
            self._renew(origin if self._resume else None)
            self._begun = False

    @rank_zero_only
    def begin(self, step: int, training: bool) -> None:
        """Open the run for a stage that starts logging at `step`."""
        if not self._held:
            return
        origin, self._origin = self._origin, None
        if training and self._visiting:  # training from step 0 is no part of the visited run
            self._close(None)
            self._renew(None)
            self._visiting = False
        self._held, self._in_stage, self._is_settled = False, True, True
        if origin and (training or (self._visiting and not self._is_current(origin.run))):
            self._waiting.insert(0, self._resume_record(origin.run, step))
        self._open(running=True)
        with self._guard():
            if training and self._folder:
                self._folder.mark_unfinished()
            if not training:
                self._on_evaluating(step)

    @rank_zero_only
    def finish_training(self, global_step: int) -> None:
        """Note the regular end of training, which no earlier checkpoint may then overwrite."""
        if self._folder:
            with self._guard():
                self._folder.mark_finished(global_step)

    def save(self) -> None:
        """Open the run if need be. Nothing needs flushing, which Lightning asks at every point."""
        if not (self._running or self._held) and is_rank_zero():
            self._open(running=True)

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        """End the run as FINISHED, FAILED or KILLED. Logging again reopens it."""
        if status == "finished" and self._in_stage:
            return  # SLURM is about to requeue the job, and its checkpoint must not wait for us
        self._catch_up()
        self._held = self._in_stage = False
        self._next_attempt = 0.0
        ending = ending_of(status, sys.exc_info()[1])
        # A spawned worker's exception is only known to the main process's copy of the logger.
        if self._waiting or (self._begun and ending != "FINISHED"):
            self._open(running=False)
        self._close(ending)

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            self._on_use()
        self._catch_up()
        closed = {"_file": None, "_folder": None, "_running": False}
        is_template = not (self._begun or self._pinned or self._held or get_spawning_popen())
        copied = {"_waiting": list(self._waiting), "_copy": (is_template, variables.noted())}
        return self.__dict__ | closed | copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Each copy of an unused logger has a run of its own, as in a loop over folds."""
        is_template, names = state.pop("_copy", (False, ()))
        vars(self).update(state)
        variables.note(names)
        if is_template:
            self._mailbox = Mailbox()
            self._run = self._another_run()

    def _write(self, record: bytes, opens: bool = True) -> None:
        if self._file:
            self._file.write(record)
            return
        self._catch_up()
        if not self._waiting:
            atexit.register(self._at_exit)
        if len(self._waiting) < _MOST_WAITING_RECORDS:
            self._waiting.append(record)
        if (opens or self._begun) and not self._held:
            self._open(running=False)

    def _open(self, running: bool) -> None:
        """Open the file. A late addition to an ended run does not make it `running` again."""
        self._on_use()
        self._catch_up()
        running = running or not self._begun
        if not self._file and time.monotonic() >= self._next_attempt:
            self._next_attempt = time.monotonic() + _SECONDS_BETWEEN_ATTEMPTS
            with self._guard():
                self._file = self._open_file()
                self._begun, self._next_attempt = True, 0.0
                atexit.register(self._at_exit)
                self._mailbox.post([self._run, self._visiting])
        if not self._file:
            return
        if running and not self._running:
            self._running = True
            self._on_running()
        waiting, self._waiting = self._waiting, []
        for record in waiting:
            self._file.write(record)

    def _close(self, ending: str | None) -> None:
        file = self._file
        if file:
            self._on_closing(ending or ("FINISHED" if self._running else None))
            file.close()
        if self._folder:
            self._folder.release()
        self._file = self._folder = None
        self._running = False
        if not self._waiting:
            atexit.unregister(self._at_exit)
        if file:
            self._on_closed()

    def _at_exit(self) -> None:
        self._catch_up()
        if self._waiting:
            self._open(running=False)
        uncaught = getattr(sys, "last_value", None)
        self._close(ending_of("failed", uncaught) if uncaught and self._running else None)

    def _take_over(self, origin: Origin) -> bool:
        with self._guard():
            folder = self._folder_of(origin.run)
            if folder and folder.claim():
                is_foreign = origin.is_for_a_sweep and not self._is_current(origin.run)
                if not (
                    origin.training
                    and folder.finished_beyond(-1 if is_foreign else origin.global_step)
                ):
                    self._folder = folder
                    return True
                folder.release()
        return False

    def _catch_up(self) -> None:
        if not self._file and (news := self._mailbox.collect()):
            self._run, self._visiting = news
            self._begun = self._is_settled = True
            self._waiting = []  # the worker wrote what was waiting

    @abstractmethod
    def _is_current(self, run: Identity) -> bool:
        """Whether `run` is the one that this logger writes."""

    @abstractmethod
    def _folder_of(self, run: Identity) -> RunFolder | None:
        """The folder of a run in this logger's store and experiment, if it still exists."""

    @abstractmethod
    def _move_to(self, run: Identity) -> None:
        """Make an existing run the current one."""

    @abstractmethod
    def _another_run(self) -> Identity:
        """A run that nobody has written."""

    @abstractmethod
    def _renew(self, wanted: Origin | None) -> None:
        """Make a new run the current one; `wanted` is what could not be taken over."""

    @abstractmethod
    def _open_file(self) -> LocalLog | RemoteLog:
        """Claim the run's folder as `_folder`, and start a new file in it."""

    @abstractmethod
    def _resume_record(self, source: Identity, step: int) -> bytes:
        """The record saying that this run goes on at `step` from a checkpoint of `source`."""

    def _on_use(self) -> None:
        """The logger needs a run: it is no mere template for copies."""

    def _on_running(self) -> None:
        """The run has started, or started again."""

    def _on_evaluating(self, step: int) -> None:
        """A validation or test has started, whose points go at `step`."""

    def _on_closing(self, ending: str | None) -> None:
        """The last chance to write. Without an `ending`, the run's status stays as it is."""

    def _on_closed(self) -> None:
        """The file is complete and the folder free."""
