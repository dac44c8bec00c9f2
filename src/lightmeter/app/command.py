"""`lightmeter train`, as far as Hydra. Help and mistakes in the config need no torch."""

import argparse
import os
import sys

import hydra
from omegaconf import DictConfig

HELP = """\
lightmeter train: fit, test and print the results.

  lightmeter train experiment=digits trainer.max_epochs=3
  lightmeter train -m experiment=digits model.lr=0.001,0.01
  lightmeter train model._target_=mine.Model data._target_=mine.Data callbacks=lightmeter/binary

experiment=            digits, multitask, screening, segmentation, vae, language
callbacks=lightmeter/  binary, multiclass, multilabel, regression, multitask, spectral, cost,
                       segmentation, binary_segmentation, retrieval, multihead, loss;
                       in a list with one of those: best, threshold, report, recorder, model
logger=lightmeter/     mlflow, tensorboard, both; '~logger' for none

Override any key below, or add one with +key=value. --hydra-help lists Hydra's own flags.
"""


def main() -> None:
    """Run Hydra on the arguments after `train`."""
    command = sys.argv
    sys.path.append(os.getcwd())  # so that `_target_` finds the user's modules

    @hydra.main("pkg://lightmeter.app.configs", "train", version_base="1.3")
    def job(config: DictConfig) -> float | None:
        from lightmeter.app.train import train

        sys.argv = command  # Lightning starts the other ranks by repeating it.
        return train(config)

    sys.argv = [command[0], *_after_help(command[2:])]
    job()


def _after_help(arguments: list[str]) -> list[str]:
    """Print any help, and have Hydra add the config. Its own help would first list every group."""
    parser = argparse.ArgumentParser(add_help=False)
    for flags in ("-h", "--help"), ("-m", "--multirun"), ("-r", "--run"):
        parser.add_argument(*flags, action="store_true")
    parser.add_argument("-i", "--info", nargs="?")
    asked, rest = parser.parse_known_args(arguments)
    if not asked.help:
        return arguments
    print(HELP)
    return ["--cfg", "job", *([] if asked.multirun else rest)]  # A sweep has no one config.
