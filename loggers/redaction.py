"""Keeps passwords, tokens and keys out of everything that is logged."""

import dataclasses
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

REDACTED = "<redacted>"

# Names are matched in snake case, by their ending: `hf_token` is a secret, `token_dim` is not.
_SECRET_NAME = re.compile(
    r"""( passwords? | passwd | passphrase | secrets? | credentials? | token | authorization
        | (^|_)(pwd | auth | cookie | (db|user|smtp|admin|proxy)_pass)
        | (^|_)(api|access|secret|private|account|auth|licen[cs]e|encryption|signing|ssh|app
               |client|master|storage|subscription|service|aws|wandb|openai|comet)_?keys?(_id)?
        | (api|access|auth)_tokens | ^sig | (amz|goog)_signature
        )(_(value|str|string|hash|b64|base64|json|\d+))?$""",
    re.VERBOSE,
)
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|[be]o[sdt]|sos|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop"
    r"|special|image|video|audio|placeholder|prefix|suffix|first|last|next|per|max|min|num|n)_token$"
)
_RANDOM_LOOKING = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{16}")
_URI_USER = re.compile(r"(?<=://)(?:([^\s/:@]*):(?!\d+/)\S*|[^\s/:@]{20,})@")
_NAME_THEN_VALUE = re.compile(r"""(?<![\w.-])([\w.-]+)["']?(?:\s*=|:(?!//))[ \t]*""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|(?:(?:Bearer|Basic) )?[^\s&;,]+""")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|dapi[0-9a-f]{32}|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+"
    r"|Bearer [\w.~+/=-]{12,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*PRIVATE KEY-----)?"
)
# Shorter secrets are hidden where they are named, but occur by chance in harmless text.
_SHORTEST_TRACEABLE = 8


def is_secret_name(name: str) -> bool:
    """Whether a config key, variable or query parameter of this name holds a secret."""
    own_name = _snake_case(name.rpartition(".")[2])
    return bool(_SECRET_NAME.search(_snake_case(name))) and not _VOCABULARY_TOKEN.search(own_name)


def redact(config: Any) -> Any:
    """A copy of a nested config as plain dicts, lists and scalars, with its secrets replaced.

    A secret is a value under a name such as `password` or `api_key`, wherever else that value
    occurs, and whatever `redact_text` finds. Objects of other kinds become their `str`.
    """
    plain = _to_plain(config)
    return _hide(plain, "", [*_named_secrets(plain, ""), *_environment_secrets()])


def redact_text(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without `secrets`, URI passwords, `password=...` pairs, well-known kinds of token,
    or the value of any environment variable that is named like a secret."""
    return _hide_in_text(text, [*secrets, *_environment_secrets()])


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")


def _to_plain(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")  # If it is not loaded, the value is not from it.
    if omegaconf and isinstance(value, omegaconf.Container):
        try:
            value = omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:  # an entry that perhaps nobody reads
            value = omegaconf.OmegaConf.to_container(value, resolve=False)
    elif isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif getattr(value, "shape", None) == ():  # a NumPy or torch scalar
        value = value.item()

    if isinstance(value, Mapping):
        return {str(key): _to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value if value is None or type(value) in (bool, int, float) else f"{value!s}"


def _holds_secret(path: str, value: Any) -> bool:
    if value is None or value == "" or isinstance(value, bool):
        return False
    name = path.lower()
    if isinstance(value, int | float) and not re.search("pass|pwd|secret|key", name):
        return False  # such as a token's id
    if isinstance(value, dict) and name.endswith("token"):
        return False  # a section, such as a head of that name
    # Most keys that no rule knows name a column or a metric. Those do not look random.
    unknown_key = name.endswith("key") and isinstance(value, str) and _RANDOM_LOOKING.search(value)
    return bool(unknown_key) or is_secret_name(path)


def _named_secrets(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_secrets(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _named_secrets(item, path)
    elif _holds_secret(path, value):
        yield str(value)


def _environment_secrets() -> list[str]:
    # Paths are left alone: `PWD` is no password, and a credentials file's name is no secret.
    return [
        value
        for name, value in os.environ.items()
        if is_secret_name(name) and not os.path.exists(value)
    ]


def _hide(value: Any, path: str, secrets: list[str]) -> Any:
    if _holds_secret(path, value):
        return REDACTED
    if isinstance(value, dict):
        return {key: _hide(item, f"{path}.{key}", secrets) for key, item in value.items()}
    if isinstance(value, list):
        flags = ["", *(item if str(item).startswith("--") else "" for item in value)]
        return [  # as on a command line: ["--password", "..."]
            _hide(item, flag if flag and "=" not in flag else path, secrets)
            for flag, item in zip(flags, value, strict=False)
        ]
    return _hide_in_text(value, secrets) if isinstance(value, str) else value


def _hide_in_text(text: str, secrets: list[str]) -> str:
    text = _URI_USER.sub(lambda m: f"{m[1]}:{REDACTED}@" if m[1] else f"{REDACTED}@", text)
    text = _KNOWN_SHAPES.sub(REDACTED, text)
    for name in reversed(list(_NAME_THEN_VALUE.finditer(text))):
        value = _VALUE.match(text, name.end())
        if value and _holds_secret(name[1], value[0]):
            text = text[: value.start()] + REDACTED + text[value.end() :]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_TRACEABLE:
            text = text.replace(secret, REDACTED)
    return text
