"""`hparams.yaml`, from which `load_from_checkpoint` must get the same values or none."""

import re
from typing import Any

import yaml

from lightmeter.loggers.plain import Described, Fields


class _Dumper(yaml.Dumper):
    """An object keeps its text under a tag that no loader knows, so it never comes back as text."""


def _tag(value: Described | Fields) -> str:
    return "!not-saved/" + re.sub(r"\W", "_", value.kind, flags=re.ASCII)


def _described(dumper: _Dumper, text: Described) -> yaml.Node:
    if text.original is None:
        return dumper.represent_scalar(_tag(text), str(text))
    return dumper.represent_data(text.original)


_Dumper.add_representer(Described, _described)
_Dumper.add_representer(Fields, lambda dumper, it: dumper.represent_mapping(_tag(it), dict(it)))


def encode(hparams: dict[str, Any]) -> bytes:
    """The file's content, from what `redact_keeping_types` gave."""
    return yaml.dump(hparams, Dumper=_Dumper, allow_unicode=True, sort_keys=False, encoding="utf-8")
