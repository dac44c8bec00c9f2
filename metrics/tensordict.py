"""The result of a stack or of several heads."""

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor


class TensorDict(dict[str, Any]):
    """A dict of tensors, possibly nested, with attribute access and arithmetic per key.

    >>> scores = TensorDict(a=torch.tensor(1.0), b=torch.tensor(3.0))
    >>> (scores * 2).item(), scores.a, scores.mean()
    ({'a': 2.0, 'b': 6.0}, tensor(1.), tensor(2.))
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no {name!r} among {list(self)}.")
        return self[name]

    def __getitem__(self, index: Any) -> Any:
        """The value of a key; any other index slices every value."""
        if isinstance(index, str):
            return super().__getitem__(index)
        return self._map(lambda value: value[index])

    def item(self) -> dict[str, Any]:
        """The values as Python numbers."""
        return {k: v.item() if isinstance(v, TensorDict) else v.tolist() for k, v in self.items()}

    def to(self, *args: Any, **kwargs: Any) -> "TensorDict":
        """A copy with `Tensor.to` applied to every value."""
        return self._map(lambda value: value.to(*args, **kwargs))

    def min(self) -> Tensor:
        """The least value across all keys."""
        return self._stacked().amin(0)

    def max(self) -> Tensor:
        """The greatest value across all keys."""
        return self._stacked().amax(0)

    def sum(self) -> Tensor:
        """The sum across all keys."""
        return self._stacked().sum(0)

    def mean(self) -> Tensor:
        """The mean across all keys."""
        return self._stacked().mean(0)

    def _leaves(self) -> Iterator[Tensor]:
        for value in self.values():
            yield from value._leaves() if isinstance(value, TensorDict) else [value]

    def _stacked(self) -> Tensor:
        return torch.stack(list(self._leaves()))

    def _map(self, function: Callable[[Any], Any]) -> "TensorDict":
        return TensorDict({key: function(value) for key, value in self.items()})

    def _apply(self, op: Callable[[Any, Any], Any], reflected: bool, other: Any) -> "TensorDict":
        if not isinstance(other, Mapping):
            other = dict.fromkeys(self, other)
        if other.keys() != self.keys():
            raise KeyError(f"The keys differ: {list(self)} and {list(other)}.")
        left, right = (other, self) if reflected else (self, other)
        return TensorDict({key: op(left[key], right[key]) for key in self})

    __add__ = partialmethod(_apply, operator.add, False)
    __radd__ = partialmethod(_apply, operator.add, True)
    __sub__ = partialmethod(_apply, operator.sub, False)
    __rsub__ = partialmethod(_apply, operator.sub, True)
    __mul__ = partialmethod(_apply, operator.mul, False)
    __rmul__ = partialmethod(_apply, operator.mul, True)
    __truediv__ = partialmethod(_apply, operator.truediv, False)
    __rtruediv__ = partialmethod(_apply, operator.truediv, True)
    __pow__ = partialmethod(_apply, operator.pow, False)
    __rpow__ = partialmethod(_apply, operator.pow, True)

    def __neg__(self) -> "TensorDict":
        return self._map(operator.neg)
