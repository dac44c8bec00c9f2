"""What all of lightmeter's callbacks share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback
from typing_extensions import Self

from lightmeter.naming import Spellchecked

if TYPE_CHECKING:

    class _TwinCallback: ...

else:  # The Trainer of pytorch_lightning 2.5 takes only callbacks of its own class.
    from pytorch_lightning import Callback as _TwinCallback

_EVERY_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


class LightCallback(Spellchecked, Callback, _TwinCallback):
    """A callback that costs a training step nothing for the hooks it has no use for.

    Lightning wraps every hook that it calls in a profiler context, which costs more than most of
    our hooks do, but it passes over one that is None.
    """

    def __new__(cls, *args: Any, **options: Any) -> Self:
        callback = super().__new__(cls, *args, **options)
        callback.skip_hooks(Callback, *_EVERY_STEP)
        return callback

    def skip_hooks(self, owner: type, *hooks: str) -> None:
        """Have Lightning pass over these hooks, where they are still `owner`'s own."""
        for hook in hooks:
            if getattr(type(self), hook) is getattr(owner, hook):
                vars(self)[hook] = None

    def check_version(self, state: Mapping[str, Any], newest: int) -> None:
        """Raise for state in a checkpoint that a later release wrote."""
        if state["version"] > newest:
            raise ValueError(
                f"This checkpoint holds version {state['version']} of {type(self).__name__}'s "
                f"state, but this lightmeter reads up to version {newest}. Upgrade lightmeter."
            )
