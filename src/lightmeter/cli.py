"""The `lightmeter` command. Each subcommand imports only what it needs."""

import argparse
import os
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
    compare = commands.add_parser("compare", help="judge one run against another, or rank a sweep")
    compare.add_argument("a", metavar="A", help="a run's id or name; alone, a sweep's parent")
    compare.add_argument("b", metavar="B", nargs="?", help="the run to judge against A")
    compare.add_argument("--metric", action="append", help="only this key, last part or pattern")
    compare.add_argument("--fail-if-worse", action="store_true", help="exit with 1 if B clearly is")
    compare.add_argument("--json", action="store_true", help="print JSON instead of a table")
    compare.add_argument("--experiment", help="where to look for the names")
    compare.add_argument("--tracking-uri", help="default: MLFLOW_TRACKING_URI, else mlflow.db")

    if sys.argv[1:2] == ["train"]:  # Hydra parses the rest.
        from lightmeter.app.command import main as train

        train()
        return 0

    from_user = parser.parse_args()
    if from_user.command == "compare":
        # MLflow's own defaults would wait four minutes for a server that is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from lightmeter.comparison.command import run

        return run(from_user)

    from lightmeter.loggers.sync import sync as send

    return send(from_user.directory, from_user.tracking_uri)
