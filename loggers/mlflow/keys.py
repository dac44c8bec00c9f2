"""Names that MLflow accepts, for any key."""

import functools
import hashlib
import posixpath
import re

JOURNALS_FOLDER = "journals"

_LONGEST = 250
_ALLOWED = re.compile(r"[\w/.: -]+")
_SUBSTITUTE = re.compile(r".*__[0-9a-f]{10}")
_SPELT_OUT = str.maketrans({"@": "_at_", "%": "_pct", "+": "_plus", "=": "_eq_"})


@functools.lru_cache(maxsize=65536)
def mlflow_key(key: str) -> str:
    """`key` itself where MLflow allows it, else its readable part and a hash of the whole.

    A key that looks like a substitute gets one too, so no key can take another's place.
    """
    is_plain_path = posixpath.normpath(key) == key != "." and not key.startswith(("..", "/"))
    allowed = len(key) <= _LONGEST and _ALLOWED.fullmatch(key) and is_plain_path
    return key if allowed and not _SUBSTITUTE.fullmatch(key) else _substitute(key, f"1:{key}")


def param_key(key: str, revision: int) -> str:
    """Where a param's first, second, ... value goes: MLflow lets none be overwritten."""
    if revision == 1:
        return mlflow_key(key)
    return _substitute(f"{key}_v{revision}", f"{revision}:{key}")


def folder_name(name: str) -> str:
    """A name as one harmless component of a path, apart from the journals, which get deleted."""
    is_plain = re.fullmatch(r"\w[\w. -]{0,49}", name) and not _SUBSTITUTE.fullmatch(name)
    if is_plain and name.lower() != JOURNALS_FOLDER:
        return name
    return _substitute(re.sub(r"[/:.]", "_", name[:50]), name)


def _substitute(text: str, identity: str) -> str:
    parts = re.sub(r"[^\w/.: -]+", "_", text.translate(_SPELT_OUT)).split("/")
    readable = "/".join(part for part in (part.strip(".") for part in parts) if part)
    digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:10]
    return f"{readable[: _LONGEST - 12]}__{digest}"
