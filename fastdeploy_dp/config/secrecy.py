"""Masks whatever looks like a secret, before settings or a command line are printed or logged."""

import math
import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(r"passw|secret|credential|authorization|(token|key)s?$", re.IGNORECASE)
_JSON_KEY = re.compile(r'"([\w.-]+)"\s*:\s*"')
# A secret inside a longer text, such as "Authorization: Bearer X" or "run --api-key X".
_EMBEDDED = re.compile(
    r"(bearer\s+|(?:key|token|password|secret)=|-(?:key|token|password|secret)\s+)\S+", re.IGNORECASE
)
_COUNT = re.compile(r"\d+|[\d.]+[kKmM]")
_FLAG = re.compile(r"--|-[A-Za-z]{1,4}$")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def masked(value: object) -> object:
    """A copy with secrets masked. It is valid JSON: YAML's dates and infinities become strings."""
    if isinstance(value, Mapping):
        return {str(key): MASK if _is_secret(str(key), item) else masked(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [masked(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _URL_LOGIN.sub(MASK, str(value))


def masked_value(name: str, value: str) -> str:
    return MASK if _is_secret(name, value) else _EMBEDDED.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, value))


def masked_command(command: Sequence[str]) -> list[str]:
    """Masks secrets in `--flag VALUE`, in `--flag=VALUE` and in JSON arguments."""
    shown, owner = [], ""  # the flag that the word is a value of
    for word in command:
        name, equals, value = word.partition("=")
        if any(_is_secret(key, "") for key in _JSON_KEY.findall(word)):
            shown.append(MASK)
        elif owner and not _FLAG.match(word):
            shown.append(masked_value(owner, word))
        else:
            shown.append(masked_value("", f"{name}={masked_value(name, value)}" if equals else word))
        if _FLAG.match(word):
            owner = "" if equals else word
    return shown


def _is_secret(name: str, value: object) -> bool:
    counts_tokens = _COUNT.fullmatch(str(value)) and name.lower().endswith("tokens")  # such as max_tokens: 8k
    return bool(_SECRET_NAME.search(name)) and not counts_tokens
