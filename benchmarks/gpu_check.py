"""`make gpu-check`: the CUDA tests and the GPU benchmark, with what is installed, into one file."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

RESULTS = Path("gpu-check.md")


def run(title: str, arguments: list[str], limit: int, fence: str = "") -> bool:
    """Run Python for at most `limit` seconds, and add its output to the results."""
    print(f"{title}...", flush=True)
    start = time.monotonic()
    with RESULTS.open("a", encoding="utf-8") as results:
        print(f"\n## {title}\n\n{fence}", file=results, flush=True)
        command = [sys.executable, "-u", "-m", *arguments]
        try:
            code = subprocess.call(command, stdout=results, stderr=results, timeout=limit)
            verdict = "failed" if code else "passed"
        except subprocess.TimeoutExpired:
            verdict = "was stopped"
        print(f"{fence}\nThis {verdict} after {time.monotonic() - start:.0f} s.", file=results)
    return verdict == "passed"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            f"The torch of {sys.executable} ({torch.__version__}) sees no CUDA device. Activate "
            "an environment whose torch does, or name its Python: make gpu-check PYTHON=..."
        )
    RESULTS.write_text("# GPU check\n", encoding="utf-8")
    tests = ["pytest", "-q", "-rfEs", "--tb=short", "--disable-warnings", "-m", "cuda"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(os.cpu_count() or 1, 8))]
    passed = [
        run("CUDA tests", [*tests, "tests/accelerator"], limit=280, fence="```"),
        run("Benchmark", ["benchmarks", "--device", "cuda"], limit=1500),
    ]
    print(RESULTS.read_text(encoding="utf-8"), f"This is in {RESULTS}.", sep="\n")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
