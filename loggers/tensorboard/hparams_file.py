"""`hparams.yaml`, from which `load_from_checkpoint` must get the same values or none."""

import re
from typing import Any

import yaml

from lightmeter.loggers.redaction import Described, Fields


class _Dumper(yaml.Dumper):
    """An object keeps its text under a tag that no loader knows, so it never comes back as text."""


def _tag(value: Described | Fields) -> str:
    return "!not-saved/" + re.sub(r"\W", "_", value.kind, flags=re.ASCII)


_Dumper.add_representer(Described, lambda dumper, it: dumper.represent_scalar(_tag(it), str(it)))
_Dumper.add_representer(Fields, lambda dumper, it: dumper.represent_mapping(_tag(it), dict(it)))


def encode(hparams: dict[str, Any]) -> bytes:
    """The file's content, from what `redact_keeping_types` gave."""
    return yaml.dump(hparams, Dumper=_Dumper, allow_unicode=True, encoding="utf-8")
