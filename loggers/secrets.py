"""What counts as a secret, by its name, its value and its shape in text. In doubt, it is one."""

import re
from collections.abc import Callable
from typing import Any

REDACTED = "<redacted>"

_STRONG = re.compile(
    r"(passwords?|passwd|passphrase|passcode|^psw|^jwt|^bearer|^(db|mysql|redis|smtp)pass|secrets?|credentials?|creds|authorization|^pwd|^auth|^cookies?"
    r"|^webhooks?|(api|access|secret|private|account|auth|wandb)keys?|(api|access|auth|hf)tokens?)$"
)
_WEAK = {"token", "tokens", "key", "keys", "pass", "pw", "pat", "sig", "signature"}
# Before a weak word, these make it a credential.
_OWNERS = re.compile(
    r"api|access|secret|private|account|auth|licen[cs]e|encryption|signing|ssh|app|client|master"
    r"|storage|subscription|service|refresh|bearer|session|sas|bot|tracking|hub|aws|amz|goog|hf"
    r"|wandb|openai|comet|neptune|github|gitlab|slack|databricks|kaggle"
)
# After a word, these say that the value is about the secret, or that it still is the secret.
_ABOUT = re.compile(
    r"files?|paths?|dir|names?|env|var|len|length|size|dims?|type|mode|method|policy|enabled"
    r"|required|timeout|ttl|field|column|prompt|provider|backend|loss|weights?|head|sock"
)
_STILL = re.compile(
    r"value|str|string|hash|b64|base64|json|\d+|prod|production|dev|test|staging|read|write|admin"
    r"|ro|rw|old|new|backup"
)
_NO_PASSWORD = re.compile(  # before "pass"
    r"forward|backward|first|second|last|one|two|single|multi|low|high|band|by|n|num|per|max|min"
)
_SWITCH = re.compile(
    r"(?i)none|null|true|false|yes|no|on|off|auto|(dis|en)abled|basic|bearer|oauth2?"
)
_VOCABULARY = re.compile(r"\s*([<\[{].{0,40}[>\]}]|[@#_]{2,3}[A-Za-z]+[@#_]{2,3})\s*|\W{1,8}")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_FILE = re.compile(r"/[^/]*\.[a-z]\w{1,10}$")

# No part of these reads past the start of its next match, which keeps them linear.
_URI_USER = re.compile(
    r"(?<![\w+.-])(?P<scheme>[\w+.-]*)://(?P<user>[^\s/:@]*(?:@[^\s/:@]*(?=:))?)"
    r"(?::(?P<password>(?:(?!://)\S)*))?@(?!sha256:)"
)
_KNOWN_SHAPES = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|xox[abprs]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|dapi[0-9a-f]{32}|AIza[\w-]{35}"
    r"|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+|Bearer [\w.~+/=-]{12,})"
    r"|(?<=hooks\.slack\.com/services/)[\w/-]+|(?<=/api/webhooks/)[\w/-]+"
    r"|(?<=:)[^\s:@]{1,128}(?=@(?:tcp|unix)\()|(?<=jdbc:oracle:thin:)[^\s@]{1,128}(?=@)"
    r"|(?<=/bot)\d{6,12}:[\w-]{30,}|(?<=<password>)[^<]+"
    r"|(?:(?<=\s-u )|(?<=--user ))[^\s:]{1,64}:\S+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:(?!-----)[\s\S])*"
    r"(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)
_NAME = re.compile(
    r"""(?<![\w.-])(?:(--[\w.-]+)[ \t]+(?![-=\s])|([\w.-]+)\\?["']?(?:[ \t]{0,8}=|:(?!//))[ \t]*)"""
)
_WORD_BEFORE = re.compile(r"[a-z]+ $")
_VALUE = re.compile(
    r"""\\?"[^"]{0,8192}"|'[^']{0,8192}'|\{[^{}:]{0,8192}\}"""
    r"""|(?:(?i:Bearer|Basic|Token|ApiKey) )?[^\s&;,]+"""
)
_WHOLE_OVERRIDE = re.compile(r"[+~]*[\w.-]+=([^\s=]+=*)")
_ENOUGH_TO_JUDGE = 200  # characters


def is_secret(name: str, value: Any, parent: str = "") -> bool:
    """Whether a value under this name is a secret. For a section, whether all in it are."""
    if value is None or value in ("", REDACTED) or (isinstance(value, int) and abs(value) < 1000):
        return False
    if isinstance(value, float):  # YAML reads some passwords as one.
        return value >= 1000 and name.lower().endswith("password")
    if isinstance(value, str) and _SWITCH.fullmatch(value):
        return False
    if not (own := _words(name)):
        return False
    before = _words(parent)[-1:]
    for at, word in enumerate(own):
        owner = own[at - 1] if at else "".join(before)
        if _STRONG.search(word) or (word in _WEAK and _OWNERS.fullmatch(owner)):
            is_about = at + 1 < len(own) and _ABOUT.fullmatch(own[-1])
            is_about = is_about or (word in _WEAK and value == f"{owner}_id")  # a column's name
            is_number = word.startswith("token") and isinstance(value, int)  # a token's id
            if not (is_about or is_number) and (
                word in _WEAK or _counts(word, own[at + 1 :], value)
            ):
                return True
        elif word in _WEAK and _weakly_secret(word, own[:at], own[at + 1 :], value):
            return True
    return False


def hide_in_text(text: str, learn: Callable[[str], None]) -> str:
    """The text without the secrets that show in it. `learn` is told each."""

    def hidden(secret: str) -> str:
        learn(secret.strip("\"'\\{}"))
        return REDACTED

    def in_uri(match: re.Match[str]) -> str:
        scheme, user, password = match.groups()
        if password is None:  # A long name is a token, except where it names a container.
            is_token = len(user) >= 20 and not scheme.startswith(("abfs", "wasb"))
            return f"{scheme}://{hidden(user)}@" if is_token else match[0]
        is_host = "." in user or user == "localhost" or "?" in password
        is_port = scheme.startswith("http") and re.match(
            r"\d+/" if is_host else r"\d{4}/", password
        )
        return match[0] if is_port else f"{scheme}://{user}:{hidden(password)}@"

    text = _KNOWN_SHAPES.sub(lambda match: hidden(match[0]), _URI_USER.sub(in_uri, text))
    parts, done, whole = [], 0, _WHOLE_OVERRIDE.fullmatch(text)
    for match in _NAME.finditer(text):
        start, name = match.end(), match[1] or match[2]
        if match.start() < done or not (
            value := _VALUE.match(text, start, start + _ENOUGH_TO_JUDGE)
        ):
            continue
        if text[start - 2 : start] == ": ":  # In prose, such as "the next token: cat".
            word = _WORD_BEFORE.search(text[max(match.start() - 20, 0) : match.start()])
            name = f"{word[0]}{name}" if word else name
        parent, _, name = name.rpartition(".")
        if not value[0].startswith(REDACTED) and is_secret(name, value[0].strip("\"'\\"), parent):
            end = len(text) if whole else (_VALUE.match(text, start) or value).end()
            parts += [text[done:start], hidden(text[start:end])]
            done = end
    return "".join([*parts, text[done:]])


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", " ", name[-_ENOUGH_TO_JUDGE:])
    return spaced.lower().split()


def _counts(word: str, after: list[str], value: Any) -> bool:
    """Whether a strong word decides, although others follow it."""
    is_sure = word.startswith(("pass", "api", "webhook")) or all(map(_STILL.fullmatch, after))
    return is_sure or (isinstance(value, str) and not re.fullmatch(r"[A-Za-z_./ -]{0,15}", value))


def _weakly_secret(word: str, before: list[str], after: list[str], value: Any) -> bool:
    """For the words that are mostly about tokens of text, keys of a table, and so on."""
    owner, is_last = "".join(before[-1:]), all(map(_STILL.fullmatch, after))
    if isinstance(value, int):
        return (
            is_last and word in ("pass", "pw") and value > 999 and not _NO_PASSWORD.fullmatch(owner)
        )
    if not isinstance(value, str) or _VOCABULARY.fullmatch(value):
        return False
    if is_last and word in ("pass", "pw"):
        return not _NO_PASSWORD.fullmatch(owner)
    if word == "sig":  # of a signed address
        return not (before or after or value.startswith("sig"))
    if len(after) == 1 and not before and _OWNERS.fullmatch(after[0]):  # as in TOKEN_GITHUB
        return True
    if is_last and word == "token":
        return not before or not re.fullmatch(r"[A-Za-z_]{0,7}|[a-z]{0,12}|[a-z]+(_[a-z]+)+", value)
    return owner != "cache" and not _FILE.search(value[-_ENOUGH_TO_JUDGE:]) and _looks_random(value)


def _looks_random(text: str) -> bool:
    runs = re.findall(r"[A-Za-z0-9+/]{16,}", text)
    has_all = (
        re.search(r"\d", run) and re.search("[A-Za-z]", run) for run in runs if "/" not in run
    )
    is_mixed = (len(re.findall("[a-z][A-Z]", run)) > 3 for run in runs)
    is_jumbled = (
        re.fullmatch(r"[A-Za-z0-9]{10,}", text)
        and len(re.findall(r"\d(?=[A-Za-z])|[a-z](?=[A-Z])", text)) > 3
    )
    return any(has_all) or any(is_mixed) or bool(is_jumbled) or bool(_UUID.search(text))
