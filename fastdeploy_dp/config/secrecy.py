"""Hides what looks like a secret in settings and commands that are shown."""

import math
import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(r"passw|secret|credential|authorization|(token|key)s?$", re.IGNORECASE)
_JSON_KEY = re.compile(r'"([\w.-]+)"\s*:\s*"')
# In a header or a shell's command line.
_EMBEDDED = re.compile(
    r"(bearer\s+|(?:key|token|password|secret)=|-(?:key|token|password|secret)\s+)\S+", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


def masked(value: object) -> object:
    """A copy without secrets, in which what YAML has and JSON lacks (dates, infinity) is text."""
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
    shown = []
    for before, word in zip(["", *command], command, strict=False):
        name, equals, value = word.partition("=")
        if any(_is_secret(key, "") for key in _JSON_KEY.findall(word)):
            shown.append(MASK)
        elif before.startswith("-") and "=" not in before and not word.startswith("--"):
            shown.append(masked_value(before, word))
        else:
            shown.append(masked_value("", f"{name}={masked_value(name, value)}" if equals else word))
    return shown


def _is_secret(name: str, value: object) -> bool:
    counts_tokens = str(value).isdigit() and name.lower().endswith("tokens")
    return bool(_SECRET_NAME.search(name)) and not counts_tokens
