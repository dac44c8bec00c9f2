"""Lightning callbacks that measure a run and write through `trainer.loggers`."""
