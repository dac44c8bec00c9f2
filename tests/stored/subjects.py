"""What the stored files were made from. Add to it freely, but change nothing that is here."""

import functools
from dataclasses import dataclass

import sympy
import sympy.stats
import torch
import torchmetrics

from lightmeter import callbacks
from lightmeter import metrics as m
from lightmeter.metrics import cost
from lightmeter.metrics.statistics import Mean, Statistic
from tests.callbacks.toys import Echo, Resumable, loader, rows, trainer
from tests.metrics.catalogue import MATRIX, REGISTERED, Case, cases


class PowerError(m.ElementwiseMetric):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def unreduced(self, inputs, targets):
        return (inputs - targets).abs() ** self.power


class PowerMean(m.RegressionMetric):
    def __init__(self, power):
        super().__init__()
        self._power = power

    def statistic(self):
        return Mean(self.reader, self._error)

    def _error(self, cells):
        return abs(cells.inputs - cells.targets) ** self._power


@dataclass(frozen=True)
class Exceeding(Statistic):
    limit: float

    def from_batch(self, cells):
        return {"count": cells.count(cells.inputs > self.limit)}


class CountAbove(m.RegressionMetric):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def statistic(self):
        return Exceeding(self.reader, self.limit)

    def formula(self, state):
        return state["count"] * 1.0


class LargestError(m.Metric):
    def forward(self, inputs, targets):
        return (inputs - targets).abs().max()


def power_error(inputs, targets, power=1):
    return ((inputs - targets).abs() ** power).mean()


def symbolic_costs():
    clv, share = sympy.Symbol("clv"), sympy.stats.Beta("share", 2, sympy.Symbol("b") + 1)
    matrix = cost.CostMatrix(defaults={"b": 3})
    matrix.add_tp_benefit((clv + 1) * (clv + 2) * 2 * share / 3)
    matrix.add_fp_cost(sympy.Piecewise((0.1 + 0.2, clv < 5), (sympy.ceiling(clv / sympy.pi), True)))
    matrix.constrain(lambda values: values["clv"] > 0).constrain("clv", 0, 1e6, message="a) of b")
    return m.MetricStack(cost.CostMetric(matrix, "savings"), cost.CostMetric(matrix, "auepc"))


def mixture(weight):
    part = cost.CostMetric(MATRIX, "max_profit")
    parts = [cost.MixtureComponent(weight, part, {"c": 3}), cost.MixtureComponent("1 - p", part)]
    return cost.MixtureMetric(parts, {"p": 0.3})


def with_options(cls, **options):
    case = Case(cls, options)
    return case.metric, case


def prebuilt(name):
    defaults = {} if "clv" in getattr(cost, name).parameter_names else {"clv": None}
    return lambda: getattr(cost, name), MONEY, defaults


BINARY, REAL, MONEY = (Case(m.MetricRegistry[name], {}) for name in ("f1", "mae", "cost"))
UNWEIGHTED = {"sample_weight": None}
# By name: how to build it, the case whose batches it takes, and any changes to those.
SUBJECTS = {
    **{str(case): (case.metric, case) for cls in REGISTERED for case in cases(cls)},
    **{name: prebuilt(name) for name in cost.prebuilt.RECIPES},
    "named tasks": with_options(m.BinaryF1, tasks=["a", "b"], task_weights=[1, 3]),
    "a threshold per task": with_options(m.BinaryF1, tasks=2, threshold=[0.25, 1]),
    "weighted columns": (lambda: m.MAE(task_weights=[1, 2.5]), Case(m.MAE, {"tasks": 2})),
    "ignored labels": with_options(m.CategoricalF1, mask_target=[0, -100], num_classes=4),
    "no ignored label": with_options(m.BinaryAUROC, mask_target=None),
    "a class axis": with_options(m.Perplexity, class_dim=1),
    "transformed inputs": with_options(m.PearsonCorrCoef, transform_inputs="tanh"),
    "a prior baseline": with_options(m.MetricRegistry["savings"], baseline="prior"),
    "symbolic costs": (symbolic_costs, MONEY),
    "a mixture": (lambda: mixture("p"), MONEY),
    "a mixture by a function": (lambda: mixture(lambda values: values["p"]), MONEY),
    "elementwise": (lambda: m.MetricStack(a=PowerError(1), b=PowerError(3)), REAL),
    "a user's mean": (lambda: m.MetricStack(a=PowerMean(1), b=PowerMean(3)), REAL),
    "a user's statistic": (lambda: m.MetricStack(a=CountAbove(2), b=CountAbove(5.5)), REAL),
    "a lone function": (lambda: power_error, REAL, UNWEIGHTED),
    "foreign": (
        lambda: m.MetricStack(
            LargestError(),
            torch.nn.HuberLoss(delta=2),
            torchmetrics.MeanSquaredError(),
            torchmetrics.PearsonCorrCoef(),
            cubed=functools.partial(power_error, power=3),
        ),
        REAL,
        UNWEIGHTED,
    ),
}


def batch_for(name, seed):
    _, case, *changes = SUBJECTS[name]
    batch = case.batch(12, seed) | {"groups": torch.arange(12) % 3 - 1}
    return batch | (changes[0] if changes else {})


def fed(running, batch):
    running.update(**batch | ({} if running.groups else {"groups": None}))
    return running


def heads(model, outputs, batch, batch_idx):
    """The model does best in its first validation, so a forgotten best would show."""
    logits, labels = batch
    logits = logits if model.training else logits + model.global_step * logits.roll(1, 0) / 10
    return outputs | {
        "preds": {"class": logits, "is_two": logits[:, 2], "real": logits[:, 2]},
        "targets": {"class": labels, "is_two": labels == 2, "real": labels},
        "groups": labels % 2,
    }


def five_callbacks():
    monitor = callbacks.MetricMonitor(
        heads={"class": ["f1"], "is_two": ["f1", "auroc", "savings"], "real": ["rmse"]},
        kind={"class": "multiclass", "is_two": "binary", "real": "regression"},
        options={"from_logits": True, "is_two": {"matrix": {"fp_cost": 1, "fn_cost": "2 + 3"}}},
        groups=["even", "odd"],
    )
    return (
        monitor,
        callbacks.BestMetrics("val/class/f1"),
        callbacks.ThresholdTuner(),
        callbacks.MetricReport(max_figures=0),
        callbacks.RunRecorder({"model": {"width": 3}}),
    )


def fit(*listed, ckpt_path=None, **options):
    """Two epochs of ten batches, each with a validation in its middle and at its end."""
    run = trainer(*listed, max_epochs=2, val_check_interval=5, log_every_n_steps=4, **options)
    run.fit(Echo(heads), Resumable(rows(80), 8), loader(rows(24, seed=1)), ckpt_path=ckpt_path)
    return run
