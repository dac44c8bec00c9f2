"""How often 95% intervals hold the true value, by simulation: `python -m benchmarks.coverage`.

The truth is the metric on two million rows of the same distribution.
"""

import numpy as np

from lightmeter.metrics import Bootstrap, MultiHeadMetric, Running, stack_of

ROWS, TRIALS = 500, 1000
HEADS = MultiHeadMetric(
    binary=stack_of(
        "accuracy, precision, recall, f1, mcc, auroc, auprc, brier_score, ece", "binary"
    ),
    multiclass=stack_of("accuracy, f1, cohen_kappa, cross_entropy", "multiclass"),
    regression=stack_of("rmse, mae, r2, pearson, spearman"),
)


def draw(rng: np.random.Generator, rows: int) -> tuple[dict, dict]:
    chance, real = rng.beta(0.8, 1.4, rows), rng.normal(size=rows)
    classes = rng.dirichlet([0.4] * 4, rows)
    labels = (rng.random((rows, 1)) > classes.cumsum(1)[:, :3]).sum(1)
    preds = {"binary": chance**1.5, "multiclass": classes, "regression": real}
    targets = {"binary": rng.random(rows) < chance, "multiclass": labels}
    return preds, targets | {"regression": real + rng.normal(size=rows)}


def main() -> None:
    rng, everyone = np.random.default_rng(0), Running(HEADS)
    everyone.update(*draw(rng, 2_000_000))
    truth = {name: score.value for name, score in everyone.scores().items()}
    covered = dict.fromkeys(truth, 0)
    for trial in range(TRIALS):
        bootstrap = Bootstrap(HEADS, seed=trial)
        bootstrap.update(*draw(rng, ROWS))
        for path, (low, high) in bootstrap.intervals().items():
            covered[path] += low <= truth[path] <= high
    for path, count in covered.items():
        print(f"{'/'.join(path):28}{count / TRIALS:.1%}")


if __name__ == "__main__":
    main()
