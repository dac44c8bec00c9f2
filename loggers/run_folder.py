"""The two facts that decide whether a run can be continued: who writes it, where it finished."""

from pathlib import Path

from filelock import FileLock, Timeout

from lightmeter.loggers.files import read_json, write_json


class RunFolder:
    """A run's local folder. Its writer holds a lock, which the system frees however it dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".writer.lock", thread_local=False)
        self._finish = path / ".finished.json"

    def claim(self, patience: float = 1.0) -> bool:
        """Become the run's only writer. `patience` outlasts those who are merely looking."""
        try:
            if not self._lock.is_locked:
                self._lock.acquire(timeout=patience, poll_interval=0.01)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        """Stop being the writer."""
        self._lock.release()

    def has_writer(self) -> bool:
        """Whether a live process has claimed the run."""
        onlooker = RunFolder(self.path)
        free = onlooker.claim(patience=0)
        onlooker.release()
        return not free

    def is_finished(self) -> bool:
        """Whether training came to its regular end."""
        return self._finish.exists()

    def finished_beyond(self, global_step: int) -> bool:
        """Whether training came to its regular end later than `global_step`."""
        finish = read_json(self._finish)
        return finish is not None and finish["global_step"] > global_step

    def mark_finished(self, global_step: int) -> None:
        """Note that training came to its regular end."""
        write_json(self._finish, {"version": 1, "global_step": global_step})

    def mark_unfinished(self) -> None:
        """Note that training is under way again."""
        self._finish.unlink(missing_ok=True)
