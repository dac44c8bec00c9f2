"""Cost metrics beside empulse 0.13.1, on NumPy float64 rows.

empulse is AGPL, so it is never installed with lightmeter. It runs as a black box in a throwaway
environment, whose Python is named by EMPULSE_PYTHON.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import bare
from benchmarks.harness import Comparison, elsewhere, race
from lightmeter.metrics import cost

Workload = tuple[str, int, float]  # metric, rows, target ratio
WORKLOADS: tuple[Workload, ...] = (
    ("empc_score", 1_000_000, 4),
    ("empcs_score", 1_000_000, 3),
    ("expected_cost_loss", 1_000_000, 3),
    ("empc_score", 1_000, 2),
    ("empcs_score", 1_000, 2),
)
PARAMETERS = {"expected_cost_loss": {"fp_cost": 1.0, "fn_cost": 5.0}}

# For each line it is sent, the peer makes its calls and answers with the value.
PEER = """
import ast, sys
import numpy as np
import empulse.metrics

path, name, parameters, calls = sys.argv[1:]
metric, parameters = getattr(empulse.metrics, name), ast.literal_eval(parameters)
with np.load(path) as rows:
    labels, scores = rows["labels"], rows["scores"]
for _ in sys.stdin:
    print([float(metric(labels, scores, **parameters)) for _ in range(int(calls))][0], flush=True)
"""


def comparisons(workloads: Sequence[Workload] = WORKLOADS) -> Iterator[Comparison]:
    """One comparison per workload; none, saying so, without an environment for the peer."""
    if not (python := os.environ.get("EMPULSE_PYTHON")):
        print("Skipping cost: set EMPULSE_PYTHON to a Python with empulse 0.13.1.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads:
            yield from _compare(python, Path(folder) / "rows.npz", *workload)


def scored(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Labels, and the scores of a model that is somewhat right."""
    random = np.random.default_rng(0)
    labels = (random.random(rows) < 0.3).astype(np.int64)
    return labels, 1 / (1 + np.exp(1 - 1.5 * labels - random.normal(size=rows)))


def _compare(python: str, path: Path, name: str, rows: int, target: float) -> Iterator[Comparison]:
    labels, scores = scored(rows)
    np.savez(path, labels=labels, scores=scores)
    metric, parameters = getattr(cost, name), PARAMETERS.get(name, {})
    calls = max(1, 100_000 // rows)  # so that the pipe's delay is lost in the peer's time
    with elsewhere(python, PEER, path, name, parameters, calls) as theirs:

        def ours() -> list[float]:
            return [metric(labels, scores, **parameters) for _ in range(calls)]

        np.testing.assert_allclose(ours(), theirs(), rtol=1e-6)
        runners = {f"{name}, {rows:,} rows": ours, "peer": theirs}
        if name == "empc_score":
            runners[f"limit: only the hull, {rows:,} rows"] = lambda: [
                bare.hull(labels, scores) for _ in range(calls)
            ]
        times = race(runners)
    peer = times.pop("peer")
    for workload, seconds in times.items():
        yield Comparison(workload, seconds / calls, peer / calls, "empulse", target)
