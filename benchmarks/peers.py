"""Each metric as we, torchmetrics, torcheval and ignite write it. Peers skip their checks."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torchmetrics

from lightmeter import metrics

# torcheval and MONAI need these to load. Python 3.15 has no TorchScript, so they run as written.
for decorator in ("script", "interface"):
    vars(torch.jit).setdefault(decorator, lambda code: code)

LIBRARIES = [
    name for name in ("torchmetrics", "torcheval", "ignite") if importlib.util.find_spec(name)
]
MACRO = {"average": "macro"}
_FROM_A_MATRIX = {"accuracy", "precision", "recall", "f1", "iou", "confusion"}


@dataclass(frozen=True)
class Spelling:
    """A metric's class and function in each library: "Class function", or None if it has none."""

    ours: str
    torchmetrics: str
    torcheval: str | None = None
    ignite: str | None = None
    options: dict[str, Any] = field(default_factory=dict)


BINARY = {
    "accuracy": Spelling(
        "BinaryAccuracy",
        "BinaryAccuracy binary_accuracy",
        "BinaryAccuracy binary_accuracy",
        "Accuracy",
    ),
    "precision": Spelling(
        "BinaryPrecision",
        "BinaryPrecision binary_precision",
        "BinaryPrecision binary_precision",
        "Precision",
    ),
    "recall": Spelling(
        "BinaryRecall", "BinaryRecall binary_recall", "BinaryRecall binary_recall", "Recall"
    ),
    "f1": Spelling(
        "BinaryF1", "BinaryF1Score binary_f1_score", "BinaryF1Score binary_f1_score", "Fbeta"
    ),
    "mcc": Spelling("BinaryMCC", "BinaryMatthewsCorrCoef binary_matthews_corrcoef"),
    "iou": Spelling("BinaryJaccard", "BinaryJaccardIndex binary_jaccard_index"),
    "ece": Spelling("BinaryCalibrationError", "BinaryCalibrationError binary_calibration_error"),
    "auroc": Spelling("BinaryAUROC", "BinaryAUROC binary_auroc", "BinaryAUROC binary_auroc"),
    "auprc": Spelling(
        "BinaryAUPRC", "BinaryAveragePrecision binary_average_precision", "BinaryAUPRC binary_auprc"
    ),
}
MULTICLASS = {
    "accuracy": Spelling(
        "CategoricalAccuracy",
        "MulticlassAccuracy multiclass_accuracy",
        "MulticlassAccuracy multiclass_accuracy",
        "Accuracy",
        {"average": "micro"},
    ),
    "precision": Spelling(
        "CategoricalPrecision",
        "MulticlassPrecision multiclass_precision",
        "MulticlassPrecision multiclass_precision",
        "Precision",
        MACRO,
    ),
    "recall": Spelling(
        "CategoricalRecall",
        "MulticlassRecall multiclass_recall",
        "MulticlassRecall multiclass_recall",
        "Recall",
        MACRO,
    ),
    "f1": Spelling(
        "CategoricalF1",
        "MulticlassF1Score multiclass_f1_score",
        "MulticlassF1Score multiclass_f1_score",
        "Fbeta",
        MACRO,
    ),
    "top 3": Spelling(
        "TopKAccuracy",
        "MulticlassAccuracy multiclass_accuracy",
        options={"average": "micro", "top_k": 3},
    ),
    "mcc": Spelling("CategoricalMCC", "MulticlassMatthewsCorrCoef multiclass_matthews_corrcoef"),
    "iou": Spelling("CategoricalJaccard", "MulticlassJaccardIndex multiclass_jaccard_index"),
    "kappa": Spelling("CategoricalCohenKappa", "MulticlassCohenKappa multiclass_cohen_kappa"),
    "confusion": Spelling(
        "ConfusionMatrix",
        "MulticlassConfusionMatrix multiclass_confusion_matrix",
        "MulticlassConfusionMatrix multiclass_confusion_matrix",
    ),
    "ece": Spelling(
        "CategoricalCalibrationError", "MulticlassCalibrationError multiclass_calibration_error"
    ),
    "auroc": Spelling(
        "CategoricalAUROC", "MulticlassAUROC multiclass_auroc", "MulticlassAUROC multiclass_auroc"
    ),
}
REGRESSION = {
    "mse": Spelling(
        "MSE",
        "MeanSquaredError mean_squared_error",
        "MeanSquaredError mean_squared_error",
        "MeanSquaredError",
    ),
    "mae": Spelling("MAE", "MeanAbsoluteError mean_absolute_error", None, "MeanAbsoluteError"),
    "mape": Spelling("MAPE", "MeanAbsolutePercentageError mean_absolute_percentage_error"),
    "r2": Spelling("R2Score", "R2Score r2_score", "R2Score r2_score", "regression.R2Score"),
    "pearson": Spelling(
        "PearsonCorrCoef", "PearsonCorrCoef pearson_corrcoef", None, "regression.PearsonCorrelation"
    ),
    "spearman": Spelling("SpearmanCorrCoef", "SpearmanCorrCoef spearman_corrcoef"),
}
FAMILIES = {"binary": BINARY, "multiclass": MULTICLASS, "regression": REGRESSION}


@dataclass(frozen=True)
class Problem:
    """Some metrics of one family, and how to run them in each library that has them all."""

    family: str
    names: tuple[str, ...]
    classes: int = 0
    ignored: int | None = None
    class_dim: int = -1
    missing: bool = False  # whether targets may be NaN

    @property
    def spellings(self) -> list[Spelling]:
        return [FAMILIES[self.family][name] for name in self.names]

    def ours(self) -> metrics.MetricStack:
        options = {} if self.ignored is None else {"mask_target": self.ignored}
        options |= {"class_dim": self.class_dim} if self.classes else {}
        return metrics.MetricStack(
            *(
                getattr(metrics, each.ours)(
                    **options, **({"k": 3} if "top_k" in each.options else {})
                )
                for each in self.spellings
            )
        )

    def options(self, library: str, spelling: Spelling) -> dict[str, Any]:
        options = dict(spelling.options) | ({"num_classes": self.classes} if self.classes else {})
        if library == "torchmetrics" and self.family != "regression":
            options |= {"validate_args": False, "ignore_index": self.ignored}
        return options

    def torchmetrics(self, device: torch.device) -> torchmetrics.MetricCollection:
        module = (
            torchmetrics.regression if self.family == "regression" else torchmetrics.classification
        )
        members = {
            name: getattr(module, each.torchmetrics.split()[0])(
                **self.options("torchmetrics", each)
            )
            for name, each in zip(self.names, self.spellings, strict=True)
        }
        return torchmetrics.MetricCollection(members).to(device)

    def streams(self, batches: list[tuple[Any, Any]]) -> dict[str, Callable[[], object]]:
        """Whole passes: build, feed every batch, read."""
        device = batches[0][0].device

        def ours() -> object:
            running = metrics.Running(self.ours())
            for inputs, targets in batches:
                running.update(inputs, targets)
            return running.average

        def with_torchmetrics() -> object:
            collection = self.torchmetrics(device)
            members = list(collection.values())
            metric = members[0] if len(members) == 1 else collection
            for batch in batches:
                metric.update(*self.flat(*batch))
            return metric.compute()

        def with_torcheval() -> object:
            module = importlib.import_module("torcheval.metrics")
            members = [
                getattr(module, each.torcheval.split()[0])(
                    **self.options("torcheval", each), device=device
                )
                for each in self.spellings
            ]
            for batch in batches:
                inputs, targets = self._kept(*batch)
                for member in members:
                    member.update(inputs, targets)
            return [member.compute() for member in members]

        def with_ignite() -> object:
            members, average = {}, bool(self.classes) and "macro"
            for each in self.spellings:  # F1 is arithmetic on a precision and a recall.
                for name in ("Precision", "Recall") if each.ignite == "Fbeta" else [each.ignite]:
                    module, _, last = f"ignite.metrics.{name}".rpartition(".")
                    options = {"average": average} if last in ("Precision", "Recall") else {}
                    members[name] = getattr(importlib.import_module(module), last)(
                        **options, device=device
                    )
            for batch in batches:
                inputs, targets = self._kept(*batch)
                inputs = (inputs > 0.5).long() if self.family == "binary" else inputs
                for member in members.values():
                    member.update((inputs, targets))
            return [member.compute() for member in members.values()]

        def with_ignites_matrix() -> object:
            module = importlib.import_module("ignite.metrics.confusion_matrix")
            matrix = module.ConfusionMatrix(self.classes, device=device)
            for batch in batches:
                matrix.update(self.flat(*batch))  # It drops the labels that are out of range.
            pairs = matrix.compute().double()
            precision, recall = pairs.diag() / pairs.sum(0), pairs.diag() / pairs.sum(1)
            f1 = 2 * precision * recall / (precision + recall)
            return pairs.trace() / pairs.sum(), precision.mean(), recall.mean(), f1.mean()

        peers = {
            "torchmetrics": with_torchmetrics,
            "torcheval": with_torcheval,
            "ignite": with_ignite,
        }
        found = {name: run for name, run in peers.items() if self._has(name)}
        if self.classes and "ignite" in LIBRARIES and _FROM_A_MATRIX.issuperset(self.names):
            found["ignite's matrix"] = with_ignites_matrix
        return {"ours": ours} | found

    def calls(self, inputs: Any, targets: Any, times: int) -> dict[str, Callable[[], object]]:
        """Direct calls of the one metric."""
        (spelling,), ours = self.spellings, next(iter(dict(self.ours().items()).values()))
        runs = {"ours": lambda: [ours(inputs, targets) for _ in range(times)]}
        kind = "regression" if self.family == "regression" else "classification"
        modules = {
            "torchmetrics": f"torchmetrics.functional.{kind}",
            "torcheval": "torcheval.metrics.functional",
        }
        for library, module in modules.items():
            if self._has(library):
                function = getattr(
                    importlib.import_module(module), getattr(spelling, library).split()[1]
                )
                options = self.options(library, spelling)
                runs[library] = lambda f=function, o=options: [
                    f(inputs, targets, **o) for _ in range(times)
                ]
        return runs

    def flat(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """As the peers take sequences, with classes on the second axis, and missing numbers."""
        if self.missing:
            kept = ~targets.isnan()
            return inputs[kept], targets[kept]
        if self.classes and self.class_dim == -1 and inputs.ndim > 2:
            return inputs.flatten(0, -2), targets.flatten()
        return inputs, targets

    def _has(self, library: str) -> bool:
        return library in LIBRARIES and all(getattr(each, library) for each in self.spellings)

    def _kept(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """What a library without masks must be given."""
        if self.ignored is None:
            return self.flat(inputs, targets) if self.missing else (inputs, targets)
        kept = targets != self.ignored
        return inputs[kept], targets[kept]
