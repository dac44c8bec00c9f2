"""Metrics of the order in which a model puts each query's candidates."""

from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np

from lightmeter import naming
from lightmeter.metrics.cell_metric import CellMetric, options
from lightmeter.metrics.engine.queries import QueryReader
from lightmeter.metrics.kernels import arrays
from lightmeter.metrics.kernels.arrays import library
from lightmeter.metrics.kernels.rankings import Ranking
from lightmeter.metrics.maths import Array, ratio
from lightmeter.metrics.metric import Direction
from lightmeter.metrics.registry import register
from lightmeter.metrics.statistics import DefinedMeans, QueryMean, Statistic


@options
class RetrievalMetric(CellMetric):
    """A score of each query's `k` best candidates, or of all, averaged over the queries.

    Inputs are any real scores, as (queries, candidates). Targets are gains of that shape, of which
    any above 0 is relevant; or for each query, the index of its one relevant candidate. A `mask` of
    the inputs' shape leaves out padding. Equal scores give the mean over all of their orders, and a
    query with nothing relevant is left out.
    """

    k: int | None = field(default=None, kw_only=False)
    mask_target: int | Sequence[int] | None = field(default=-1, repr=False)

    direction = Direction.MAXIMIZE
    kind = "retrieval"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(mask_target=naming.ignored_labels(self.mask_target))
        if self.k is not None:
            self._set_count("k", 1)

    @property
    def reader(self) -> QueryReader:
        return QueryReader(**self.reading, mask_target=tuple(naming.as_list(self.mask_target)))

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        """Each query's score, from the first `k` places of its list."""
        raise NotImplementedError

    def statistic(self) -> QueryMean:
        name = type(self).alias if self.is_built_in else None
        return QueryMean(self.reader, self.of_ranking, self.k, name)

    def formula(self, means: DefinedMeans) -> Array:
        return means.values[:, 0]

    def guess_statistics(self) -> Sequence[Statistic]:
        return (replace(self.statistic(), at_random=True),)

    def guesses(self, means: DefinedMeans) -> list[Array]:
        return [np.asarray(self.formula(means))]

    def recall_curve(self, k: int, at_random: bool) -> Statistic:
        """The statistic of the recall within the first 1, 2, ... `k` places."""
        return QueryMean(self.reader, _recall_by_place, k, at_random=at_random)


@register("retrieval_ndcg")
@options
class NDCG(RetrievalMetric):
    """The normalised discounted cumulative gain, averaged over queries.

    It is the sum of gain / log2(place + 1), as a share of the most that any order would get.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        discount = 1 / library(top.gain).log2(top.place + 1)
        return ratio((top.gain * discount).sum(1), (top.ideal * discount).sum(1))


@register("retrieval_mrr")
@options
class MeanReciprocalRank(RetrievalMetric):
    """The mean of 1 / the place of a query's first relevant candidate, or 0 if that is past `k`.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    alias = "mrr"

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        return (top.first_hit / top.place).sum(1)


@register("retrieval_recall")
@options
class RecallAtK(RetrievalMetric):
    """The mean share of a query's relevant candidates that are among the first `k`.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        return ratio(top.hit.sum(1), top.relevant[:, 0])


@register("retrieval_precision")
@options
class PrecisionAtK(RetrievalMetric):
    """The mean share of a query's first `k` candidates that are relevant.

    It divides by `k` even if the list is shorter.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        return top.hit.sum(1) / k if k else ratio(top.hit.sum(1), top.candidates[:, 0])


@register("retrieval_map", "retrieval_average_precision")
@options
class AveragePrecisionAtK(RetrievalMetric):
    """The mean average precision (MAP) of the queries.

    A query's precisions at its relevant places are summed, and divided by the lesser of `k` and its
    number of relevant candidates.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        # The hits up to a place, given that it is one: before its tie, itself, and within the tie.
        before = top.hit.cumsum(1) - top.hit * (top.ahead + 1)
        hits = before + 1 + top.ahead * ratio(top.hit * top.tied - 1, top.tied - 1)
        return ratio((top.hit * hits / top.place).sum(1), (top.ideal > 0).sum(1))


@register("retrieval_hit_rate")
@options
class HitRate(RetrievalMetric):
    """The share of queries that have a relevant candidate among the first `k`.

    Shapes:
        Inputs (queries, candidates) are any real scores. Targets are gains of that shape, where
        above 0 is relevant, or the index of each query's relevant candidate (queries,).

    Args:
        k: How many of the best candidates count. None counts all.
        mask_target: The target values that mean padding.
        tasks: A count or names of positions, for inputs of (N, positions, candidates).
        task_weights: A weight for each position.
        per_sample: Whether to average each row's positions first, and then the rows.
    """

    @staticmethod
    def of_ranking(top: Ranking, k: int | None) -> Array:
        return top.first_hit.sum(1)


def _recall_by_place(top: Ranking, k: int | None) -> Array:
    places = arrays.arange(k or 1, top.hit).clip(0, top.hit.shape[1] - 1)  # A list may end sooner.
    return ratio(top.hit.cumsum(1)[:, places], top.relevant)
