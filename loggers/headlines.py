"""Which logged keys are a metric's own, and which are its parts."""

import re

_FAMILY = re.compile(
    "_(by_(class|task|group|quantile)/.*|ci_(low|high)|worst_group|scored_[a-z]+|error_bound)$",
    re.DOTALL,
)
_NO_SCORE = re.compile("(^|/)(support|tuned/threshold)$|_step$")
_HASH = re.compile("__[0-9a-f]{10}$")  # of a key that MLflow would refuse
_STAGES = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ["val", "valid", "validation", "dev", "eval"], "val"
)


def headline_of(key: str) -> str:
    """The key that a part, an interval or a bound belongs to; any other key as it is."""
    return _FAMILY.sub("", key)


def is_headline(key: str) -> bool:
    """Whether the key is that of a whole epoch's score."""
    key = _HASH.sub("", key)
    return headline_of(key) == key and not _NO_SCORE.search(key)


def is_threshold(key: str) -> bool:
    """Whether the key is a tuned threshold's, or one task's."""
    return headline_of(key).endswith("/tuned/threshold")


def stage_of(key: str) -> str | None:
    """The stage, by the first word in a key that names one."""
    return next(filter(None, map(_STAGES.get, re.findall("[a-z]+", key.lower()))), None)


def is_of_the_test(key: str) -> bool:
    """Such as `test/f1`, `ema/test/f1`, or a module's own `test_f1`."""
    return stage_of(key) == "test"
