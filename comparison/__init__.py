"""Is one run really better than another, and which of a sweep's settings is best?

Nothing here imports torch.
"""

from lightmeter.comparison.pairs import Comparison, Difference, compare
from lightmeter.comparison.settings import Place, Standings, rank

__all__ = ["Comparison", "Difference", "Place", "Standings", "compare", "rank"]
