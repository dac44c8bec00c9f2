"""The `lightmeter` command. Each subcommand imports only what it needs."""

import argparse
import sys
from pathlib import Path


def main() -> int:
    """Run the command line, and return its exit code."""
    parser = argparse.ArgumentParser(prog="lightmeter", description="Train, measure and track.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train", help="train from a Hydra config, such as experiment=digits")
    sync = commands.add_parser("sync", help="send what is left in journals to MLflow")
    sync.add_argument("directory", type=Path, help="a journal, or any folder above some")
    sync.add_argument("--tracking-uri", help="send to this store instead of each journal's own")

    if sys.argv[1:2] == ["train"]:  # Hydra parses the rest.
        from lightmeter.app.train import main as train

        train()
        return 0

    from_user = parser.parse_args()
    from lightmeter.loggers.sync import sync as send

    return send(from_user.directory, from_user.tracking_uri)
