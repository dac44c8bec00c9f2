"""The types of the callbacks' options.

An editor and `LightningCLI` read the same annotations, but the second refuses any YAML that does
not match them to the letter. So `Unparsed` is exact for a type checker, and wider at run time,
where the callbacks check the values themselves.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np
from torch import Tensor

_T = TypeVar("_T")

Mode: TypeAlias = Literal["min", "max"]
Stage: TypeAlias = Literal["train", "val", "test"]
Source: TypeAlias = str | Callable[..., Any]
Labels: TypeAlias = int | Sequence[str] | Mapping[int, str] | Mapping[str, int]
_Scale: TypeAlias = float | Sequence[float] | str | Tensor | np.ndarray
Scaling: TypeAlias = _Scale | Mapping[str, _Scale]

if TYPE_CHECKING:
    Unparsed: TypeAlias = Annotated[_T, "passed on as the YAML has it"]
else:

    class Unparsed:
        def __class_getitem__(cls, exact):
            return Annotated[Any, exact]
