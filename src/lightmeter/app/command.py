"""`lightmeter train`, as far as Hydra. Help and mistakes in the config need no torch."""

import os
import sys

import hydra
from omegaconf import DictConfig


def main() -> None:
    """Run Hydra on the arguments after `train`."""
    command = sys.argv
    sys.path.append(os.getcwd())  # so that `_target_` finds the user's modules

    @hydra.main("pkg://lightmeter.app.configs", "train", version_base="1.3")
    def job(config: DictConfig) -> float | None:
        from lightmeter.app.train import train

        sys.argv = command  # Lightning starts the other ranks by repeating it.
        return train(config)

    sys.argv = [command[0], *command[2:]]
    job()
