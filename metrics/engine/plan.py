"""A metric, a stack or several heads, laid out for computing."""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from lightmeter.metrics.engine.batch import CELL_KEYWORDS
from lightmeter.metrics.engine.head import Head, Member, Name
from lightmeter.metrics.engine.readers import has_cells
from lightmeter.metrics.engine.statistic import Statistic
from lightmeter.naming import suggestion


class Plan:
    """The heads of some members, and the keywords that they take; None if they take any."""

    def __init__(
        self,
        members: Iterable[Member],
        groups: tuple[str, ...],
        extra: Iterable[tuple[Name, Statistic]],
        limit: float,
    ) -> None:
        self.members, self.groups, extra = list(members), groups, list(extra)
        self.heads: dict[Name, Head] = {}
        for name in dict.fromkeys(member.head for member in self.members):
            own = [member for member in self.members if member.head == name]
            statistics = [statistic for head, statistic in extra if head == name]
            self.heads[name] = Head(own, len(groups) or None, statistics, limit)
        statistics = [each for head in self.heads.values() for each in head.keys]
        named = [each.keywords or each.named_keywords for each in statistics]
        self.named_keywords = {*CELL_KEYWORDS}.union(
            *named, *(h.keywords for h in self.heads.values())
        )
        is_open = any(each.keywords is None for each in statistics)
        self.keywords = None if is_open else self.named_keywords
        self.first_settings: dict[Name, Any] = {}  # of users' metrics, before they ran
        self._warned = False

    def given(
        self, mask: Any, sample_weight: Any, lt_mask: Any, gt_mask: Any, extras: dict[str, Any]
    ) -> dict[str, Any]:
        """The keywords of a call that are not None. One that no member takes warns, once."""
        named = zip(CELL_KEYWORDS, (mask, sample_weight, lt_mask, gt_mask), strict=True)
        extras = {name: value for name, value in (*named, *extras.items()) if value is not None}
        if not (self._warned or self.keywords is None or self.keywords.issuperset(extras)):
            self._warned = True
            unused = next(name for name in extras if name not in self.keywords)
            hint = suggestion(unused, sorted(self.keywords))
            warnings.warn(
                f"No metric here takes {unused!r}, so it is ignored. {hint}", stacklevel=3
            )
        return extras

    def has_cells(self, inputs: Any, targets: Any, extras: dict[str, Any]) -> Any:
        """Whether any cell of a batch counts: a flag on its device, or a plain one."""
        if inputs is None:
            mask = extras.get("mask")
            return mask.any() if isinstance(mask, Tensor) else True
        parts = [(head, head.select(inputs, targets, extras)) for head in self.heads.values()]
        found = [has_cells(*own[1:], head.ignored) for head, own in parts if own]
        return functools.reduce(operator.or_, found) if found else True

    def nested(self, values: Mapping[Name, Any], mapping: Callable[[], Any]) -> Any:
        """Values by name, nested as the members are."""
        if () in values:
            return values[()]
        result = mapping()
        for member in self.members:
            level = result
            for key in member.name[:-1]:
                level = level.setdefault(key, mapping())
            level[member.name[-1]] = values[member.name]
        return result
