"""An independent answer for every metric, and data to ask with.

An oracle takes the valid rows of one task as float64 arrays: `(x, y, w)`. Binary `x` is
probabilities, and categorical `x` a row of probabilities per target.
"""

import functools
import itertools
import math
import warnings

import numpy as np
import scipy.stats
import sklearn.metrics as sk
import torch

from lightmeter import metrics as m
from lightmeter.metrics.retrieval import RetrievalMetric
from lightmeter.metrics.spectral import SpectralMetric

CLASSES, BINS, QUANTILES = 4, 5, (0.1, 0.5, 0.75)
EVERY_CLASS = list(range(CLASSES))
BUILT_IN = sorted(
    {cls for cls in m.MetricRegistry.values() if getattr(m, cls.__name__, None) is cls},
    key=lambda cls: cls.__name__,
)
OPTIONS = {
    m.BinaryFBeta: {"beta": 2},
    m.CategoricalFBeta: {"beta": 0.5},
    m.TopKAccuracy: {"k": 2},
    m.PinballLoss: {"quantiles": QUANTILES},
    # `test_per_sample.py` scores every metric by row.
    m.BinaryDice: {"per_sample": False},
    m.CategoricalDice: {"per_sample": False},
    m.PSNR: {"per_sample": False, "data_range": 8},
    **{cls: {"k": 2} for cls in BUILT_IN if issubclass(cls, RetrievalMetric)},
}


def decisions(score, **options):
    return lambda x, y, w: score(y, x > 0.5, sample_weight=w, **options)


def labels(score, **options):
    return lambda x, y, w: score(y, x.argmax(1), sample_weight=w, **options)


def values(score, **options):
    return lambda x, y, w: score(y, x, sample_weight=w, **options)


def soft(oracle):
    """A probability is a positive of that weight and a negative of the rest."""
    return lambda x, y, w: oracle(
        np.repeat([1.0, 0.0], len(x)), np.tile(y, 2), np.concatenate([w * x, w * (1 - x)])
    )


def per_class(oracle):
    def macro(x, y, w):
        guess = x.argmax(1)
        return np.mean([oracle(guess == c, y == c, w) for c in np.union1d(y, guess)])

    return macro


def one_against_rest(oracle):
    return lambda x, y, w: np.nanmean([oracle(x[:, c], y == c, w) for c in EVERY_CLASS])


def counts(x, y, w):
    tn, fp, fn, tp = sk.confusion_matrix(y, x > 0.5, sample_weight=w, labels=[0, 1]).ravel()
    return {"tp": tp, "fp": fp, "fn": fn, "tn": tn}


def auroc(x, y, w):
    return sk.roc_auc_score(y, x, sample_weight=w) if 0 < y.sum() < len(y) else math.nan


def auprc(x, y, w):
    return sk.average_precision_score(y, x, sample_weight=w) if y.any() else math.nan


def calibration(confidence, outcome, w):
    edges = np.linspace(0, 1, 16)
    bins = np.clip(np.digitize(confidence + 1e-13, edges) - 1, 0, 14)
    return sum(abs(np.sum((w * (confidence - outcome))[bins == b])) for b in range(15)) / w.sum()


def repeated(correlation):
    def oracle(x, y, w):
        times = np.round(w * 2).astype(int)  # Weights are drawn in halves.
        x, y = np.repeat(x, times), np.repeat(y, times)
        return correlation(x, y).statistic if np.ptp(x) and np.ptp(y) else math.nan

    return oracle


def explained(score):
    def oracle(x, y, w):
        if np.ptp(y):
            return score(y, x, sample_weight=w)
        return float((x == y).all() if score is sk.r2_score else np.ptp(x) == 0)

    return oracle


def top_two(x, y, w):
    ranked = np.argsort(-x, axis=1, kind="stable")[:, :2]
    return np.average((ranked == y[:, None]).any(1), weights=w)


def spectra(distance):
    return lambda x, y, w: np.average(distance(x / x.sum(1, keepdims=True), y).mean(1), weights=w)


def cross_entropy(x, y, w):
    return sk.log_loss(y, x, sample_weight=w, labels=EVERY_CLASS)


def brier(x, y, w):
    return CLASSES * sk.mean_squared_error(np.eye(CLASSES)[y], x, sample_weight=w)


def pinball(x, y, w):
    each = enumerate(QUANTILES)
    return np.mean([sk.mean_pinball_loss(y, x[:, at], sample_weight=w, alpha=q) for at, q in each])


def psnr(x, y, w):
    return 10 * np.log10(64 / np.float64(sk.mean_squared_error(y, x, sample_weight=w)))


def of_list(cls, gains, k):
    """A retrieval metric of gains that are in one definite order."""
    hits = [place for place, gain in enumerate(gains[:k], 1) if gain > 0]
    relevant, k = sum(gain > 0 for gain in gains), k or len(gains)

    def dcg(gains):
        return sum(gain / math.log2(place + 1) for place, gain in enumerate(gains[:k], 1))

    return {
        m.NDCG: dcg(gains) / dcg(sorted(gains, reverse=True)),
        m.MeanReciprocalRank: 1 / hits[0] if hits else 0,
        m.RecallAtK: len(hits) / relevant,
        m.PrecisionAtK: len(hits) / k,
        m.AveragePrecisionAtK: sum(n / at for n, at in enumerate(hits, 1)) / min(k, relevant),
        m.HitRate: float(bool(hits)),
    }[cls]


@functools.cache
def of_query(cls, scores, gains, k):
    """The mean over every order that the scores allow."""
    if not any(gains):
        return math.nan
    ties = [
        [g for s, g in zip(scores, gains, strict=True) if s == one] for one in sorted({*scores})
    ]
    orders = itertools.product(*map(itertools.permutations, reversed(ties)))
    return np.mean([of_list(cls, sum(order, ()), k) for order in orders])


def retrieval(cls):
    def oracle(x, y, w):
        pairs = zip(x.tolist(), np.eye(CLASSES)[y].tolist(), strict=True)
        return np.average([of_query(cls, (*s,), (*g,), 2) for s, g in pairs], weights=w)

    return oracle


def zero_if_nan(oracle):
    return lambda x, y, w: np.nan_to_num(oracle(x, y, w))


ZERO, MACRO = {"zero_division": 0}, {"zero_division": 0, "average": "macro"}
specificity = decisions(sk.recall_score, pos_label=0, **ZERO)
predictive_value = decisions(sk.precision_score, pos_label=0, **ZERO)

ORACLES = {
    m.ConfusionCounts: counts,
    m.BinaryAccuracy: decisions(sk.accuracy_score),
    m.BinaryBalancedAccuracy: decisions(sk.balanced_accuracy_score),
    m.BinaryPrecision: decisions(sk.precision_score, **ZERO),
    m.BinaryRecall: decisions(sk.recall_score, **ZERO),
    m.BinaryF1: decisions(sk.f1_score, **ZERO),
    m.BinaryFBeta: decisions(sk.fbeta_score, beta=2, **ZERO),
    m.BinarySpecificity: specificity,
    m.BinaryNegativePredictiveValue: predictive_value,
    m.BinaryJaccard: decisions(sk.jaccard_score, **ZERO),
    m.BinaryCohenKappa: zero_if_nan(decisions(sk.cohen_kappa_score)),
    m.BinaryMCC: decisions(sk.matthews_corrcoef),
    m.SoftBinaryPrecision: soft(decisions(sk.precision_score, **ZERO)),
    m.SoftBinaryRecall: soft(decisions(sk.recall_score, **ZERO)),
    m.SoftBinaryMCC: soft(decisions(sk.matthews_corrcoef)),
    m.BinaryCrossEntropy: values(sk.log_loss, labels=[0, 1]),
    m.BinaryBrierScore: values(sk.brier_score_loss, pos_label=1),
    m.BinaryCalibrationError: calibration,
    m.BinaryAUROC: auroc,
    m.BinaryAUPRC: auprc,
    m.CategoricalAccuracy: labels(sk.accuracy_score),
    m.TopKAccuracy: top_two,
    m.CategoricalBalancedAccuracy: labels(sk.balanced_accuracy_score),
    m.CategoricalPrecision: labels(sk.precision_score, **MACRO),
    m.CategoricalRecall: labels(sk.recall_score, **MACRO),
    m.CategoricalF1: labels(sk.f1_score, **MACRO),
    m.CategoricalFBeta: labels(sk.fbeta_score, beta=0.5, **MACRO),
    m.CategoricalSpecificity: per_class(specificity),
    m.CategoricalNegativePredictiveValue: per_class(predictive_value),
    m.CategoricalJaccard: labels(sk.jaccard_score, **MACRO),
    m.CategoricalCohenKappa: zero_if_nan(labels(sk.cohen_kappa_score)),
    m.CategoricalMCC: labels(sk.matthews_corrcoef),
    m.ConfusionMatrix: labels(sk.confusion_matrix, labels=EVERY_CLASS),
    m.CategoricalCrossEntropy: cross_entropy,
    m.Perplexity: lambda x, y, w: math.exp(cross_entropy(x, y, w)),
    m.CategoricalBrierScore: brier,
    m.CategoricalCalibrationError: lambda x, y, w: calibration(x.max(1), x.argmax(1) == y, w),
    m.CategoricalAUROC: one_against_rest(auroc),
    m.CategoricalAUPRC: one_against_rest(auprc),
    m.MSE: values(sk.mean_squared_error),
    m.MAE: values(sk.mean_absolute_error),
    m.RMSE: values(sk.root_mean_squared_error),
    m.BoundedMSE: values(sk.mean_squared_error),
    m.BoundedMAE: values(sk.mean_absolute_error),
    m.BoundedRMSE: values(sk.root_mean_squared_error),
    m.MAPE: values(sk.mean_absolute_percentage_error),
    m.R2Score: explained(sk.r2_score),
    m.ExplainedVariance: explained(sk.explained_variance_score),
    m.PearsonCorrCoef: repeated(scipy.stats.pearsonr),
    m.SpearmanCorrCoef: repeated(scipy.stats.spearmanr),
    m.BinaryDice: decisions(sk.f1_score, **ZERO),
    m.CategoricalDice: labels(sk.f1_score, **MACRO),
    m.PSNR: psnr,
    m.PinballLoss: pinball,
    **{cls: retrieval(cls) for cls in BUILT_IN if issubclass(cls, RetrievalMetric)},
    m.SID: spectra(lambda q, y: scipy.special.rel_entr(q, y) + scipy.special.rel_entr(y, q)),
    m.Wasserstein: spectra(lambda q, y: abs(np.cumsum(q, 1) - np.cumsum(y, 1))),
}


def answer(cls, x, y, w):
    """The oracle's answer for the rows of positive weight."""
    kept = w > 0
    if not kept.any():
        empty = dict.fromkeys(("tp", "fp", "fn", "tn"), 0.0), np.zeros((CLASSES, CLASSES))
        return {m.ConfusionCounts: empty[0], m.ConfusionMatrix: empty[1]}.get(cls, math.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ORACLES[cls](x[kept].astype(float), y[kept], w[kept].astype(float))


def build(cls, **options):
    return cls(**OPTIONS.get(cls, {}) | options)


def is_spectral(cls):
    return issubclass(cls, SpectralMetric)


def sample(cls, shape, seed=0, dtype=torch.float32):
    """Inputs and targets with many ties, in steps that every float type holds exactly."""
    rng = np.random.default_rng(seed)
    if is_spectral(cls):
        x, y = rng.integers(1, 16, (2, *shape, BINS)) / 16
    elif cls is m.PinballLoss:
        x, y = rng.integers(1, 32, (*shape, len(QUANTILES))) / 4, rng.integers(1, 32, shape) / 4
    elif issubclass(cls, m.CategoricalMetric | RetrievalMetric):
        x = (rng.multinomial(12, [1 / CLASSES] * CLASSES, shape) + 1) / 16
        y = rng.integers(0, CLASSES, shape)
    elif issubclass(cls, m.BinaryMetric):
        x, y = rng.integers(1, 16, shape) / 16, rng.integers(0, 2, shape)
    else:
        x, y = rng.integers(1, 32, (2, *shape)) / 4
    return torch.tensor(x, dtype=dtype), torch.tensor(y)


def numbers(value):
    """Any result as a flat array."""
    if isinstance(value, dict):
        return np.concatenate([numbers(part) for part in value.values()])
    return np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value, float).ravel()


def assert_same(got, want, tolerance=2e-6):
    np.testing.assert_allclose(numbers(got), numbers(want), rtol=tolerance, atol=tolerance)
