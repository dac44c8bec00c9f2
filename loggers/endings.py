"""How a run ended, in MLflow's words."""


def is_sigterm(error: BaseException | None) -> bool:
    """Whether Lightning is stopping for SIGTERM. By name: `pytorch_lightning` has its own class."""
    return type(error).__name__ == "SIGTERMException"


def ending_of(status: str, error: BaseException | None) -> str:
    """Lightning says "failed" for interruptions too, but does so while it handles the `error`."""
    if status.lower() in ("success", "finished"):
        return "FINISHED"
    interrupted = isinstance(error, KeyboardInterrupt) or is_sigterm(error)
    return "KILLED" if interrupted or status.lower() in ("killed", "aborted") else "FAILED"
