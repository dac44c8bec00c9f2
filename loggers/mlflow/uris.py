"""Tracking URIs: which one is meant, and how it may be shown."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from lightmeter.loggers.secrets import is_secret

_SQLITE = "sqlite:///"
_USER = re.compile(r"(?<=://)([^/:@]*)(?::(?!\d+/)(.*))?@")
_in_full: dict[str, str] = {}  # the URIs that this process has met, by their harmless form


def resolve(uri: str | None, start_dir: Path, store_dir: str | Path = ".") -> str:
    """The store to use, with a relative path fixed so that every process means the same file."""
    if not (uri := uri or os.environ.get("MLFLOW_TRACKING_URI")):
        uri, start_dir = f"{_SQLITE}mlflow.db", start_dir / os.path.expanduser(store_dir)
    if uri.startswith(_SQLITE):
        path, mark, options = uri.removeprefix(_SQLITE).partition("?")
        if path in ("", ":memory:"):
            raise ValueError("An in-memory store ends with its process. Use sqlite:///mlflow.db.")
        path = os.path.expanduser(path)
        file = path if os.path.isabs(path) else os.path.join(_spelt(start_dir), path)
        return _SQLITE + os.path.abspath(file) + mark + options
    if uri.startswith("file:") and not uri.startswith("file://"):
        return (start_dir / uri.removeprefix("file:")).resolve().as_uri()
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        raise ValueError(f"The tracking URI {uri!r} has no scheme. Did you mean 'http://{uri}'?")
    if ":" in uri or uri.startswith("databricks"):
        uri = uri.rstrip("/") if uri.startswith("http") else uri
        _in_full[without_secrets(uri)] = uri
        return uri
    return (start_dir / uri).resolve().as_uri()


def sqlite_file(uri: str) -> Path | None:
    """The database file, if the store is SQLite."""
    if not uri.startswith(_SQLITE):
        return None
    if "%" not in uri:
        return Path(uri.removeprefix(_SQLITE).partition("?")[0])
    from sqlalchemy import make_url  # slow to import, seldom needed

    return Path(str(make_url(uri).database))


def missing_database(uri: str) -> Path | None:
    """The SQLite file, if it is yet to be made."""
    file = sqlite_file(uri)
    return None if file is None or (file.exists() and file.stat().st_size) else file


def _spelt(folder: Path) -> str:
    """A folder as SQLAlchemy reads it back: some releases unescape a path, and others do not."""
    for text in (re.sub("[%?]", lambda match: f"%{ord(match[0]):X}", str(folder)), str(folder)):
        if sqlite_file(_SQLITE + text) == folder:
            return text
    raise ValueError(f"SQLite cannot be opened in {folder}. Give a tracking_uri without a '?'.")


def without_secrets(uri: str) -> str:
    """A URI that names the same store and is safe to write down."""
    # A database needs its user's name. On the web, that name may itself be a token.
    keep_user = not uri.startswith("http")
    bare = _USER.sub(lambda match: f"{match[1]}@" if keep_user else "", uri, count=1)
    address, _, query = bare.partition("?")
    options = [pair for pair in query.split("&") if not is_secret(*pair.partition("=")[::2])]
    return f"{address}?{'&'.join(options)}".removesuffix("?")


def with_credentials(store: str) -> str:
    """Journals hold no credentials; this process or its environment may, for the same store."""
    configured = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    return configured if without_secrets(configured) == store else _in_full.get(store, store)


def absolute(location: str) -> str:
    """A path or URI in a form that any process can use and the journal may hold."""
    return without_secrets(location) if ":" in location else os.path.abspath(location)


def passwords_in(uri: str) -> list[str]:
    """The URI's password as it may be spelt in an error message."""
    match = _USER.search(uri)
    return [match[2], unquote(match[2])] if match and match[2] else []
