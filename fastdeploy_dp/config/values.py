"""Parsers for single settings.

A parser accepts text, which is what flags, variables and YAML give, and also a value that is already parsed.
For anything else it raises ValueError, with a message that says what it expected.
"""

import json
import math
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fastdeploy_dp.errors import ConfigError

T = TypeVar("T")
U = TypeVar("U")

SWITCH_WORDS = ("1", "true", "yes", "on", "0", "false", "no", "off")
MAX_FILE_CHARACTERS = 1 << 20
FIT_LENGTH = -1  # as a max_model_len: the longest that fits in memory

_IPV6_ADDRESS = re.compile(r"\[[\da-fA-F]*:[\da-fA-F]*:")  # its brackets are not those of a list
# Matches what a shell takes as quoted or escaped, or else a bracket that begins a word or follows "=".
_QUOTED_OR_BRACKET = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<![^\s=])(?P<bracket>[\[{])""", re.DOTALL)


def checked(name: str, parse: Callable[[object], T], value: object, *, quote: bool = False) -> T:
    """Applies a parser, and turns its ValueError into a ConfigError.

    The message begins with `name`, the flag, variable or line that gave the value. With `quote` it also shows
    the value, so leave that off for secrets.
    """
    try:
        return parse(value)
    except ValueError as error:
        got = f", got {value!r:.80}" if quote else ""
        raise ConfigError(f"{name}: {error}{got}") from None


def read_variable(environ: Mapping[str, str], name: str, parse: Callable[[object], T]) -> T | None:
    """The parsed value, or None if the variable is unset or blank. Raises ConfigError for a bad value."""
    value = environ.get(name, "").strip()
    return checked(name, parse, value, quote=True) if value else None


def read_text_file(origin: str, path: str) -> str:
    """The small file that a setting names. Raises ConfigError, which never quotes the file."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            content = file.read(MAX_FILE_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"{origin}: cannot read {path}: {cause}; check the file") from None
    if len(content) > MAX_FILE_CHARACTERS:
        raise ConfigError(f"{origin}: {path} is over 1 MiB; is it the right file?")
    return content


def text(value: object) -> str:
    if isinstance(value, (list, tuple, dict)) or not str(value).strip():
        raise ValueError("expected one value that is not empty")
    if not str(value).strip().isprintable():
        raise ValueError("expected text without control characters")
    return str(value).strip()


def text_or_off(value: object) -> str | None:
    return None if str(value).strip().lower() in ("", "off", "false") else text(value)


def text_auto_or_off(value: object) -> str:
    word = text_or_off(value) or "off"
    return "auto" if word.lower() == "auto" else word


def url_or_off(value: object) -> str | None:
    if (url := text_or_off(value)) and not urlsplit(url if "://" in url else f"//{url}").hostname:
        raise ValueError("expected a URL like http://127.0.0.1:4318")
    return url


def token(value: object) -> str:
    """A secret that has to fit in an HTTP header."""
    word = text(value)
    if not word.isascii() or " " in word:
        raise ValueError("expected ASCII text without spaces")
    return word


def secret(value: object) -> str:
    if len(word := text(value)) < 16:
        raise ValueError("expected at least 16 characters; generate a secret with `openssl rand -hex 32`")
    return word


def host(value: object) -> str:
    """A host's name or address. An IPv6 address may be in brackets, which are removed."""
    return text(text(value).removeprefix("[").removesuffix("]"))


def split_address(value: str) -> tuple[str, int]:
    name, _, number = value.rpartition(":")
    if name in ("", ":") or "/" in name or not number.isdecimal():
        raise ValueError("expected HOST:PORT, or [ADDRESS]:PORT for IPv6")
    return host(name), port(number)


def address(value: object) -> str:
    split_address(text(value))
    return text(value)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in SWITCH_WORDS:
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def auto_or_switch(value: object) -> str:
    """YAML reads `on` and `off` as booleans, so any spelling of a switch is accepted."""
    try:
        return "auto" if str(value).strip().lower() == "auto" else "on" if switch(value) else "off"
    except ValueError:
        raise ValueError("expected on, off or auto") from None


def integer(low: int, high: int | None = None) -> Callable[[object], int]:
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"

    def parse(value: object) -> int:
        with suppress(ValueError):
            number = int(str(value).strip().removesuffix(".0"))
            if low <= number and (high is None or number <= high):
                return number
        raise ValueError(f"expected a whole number {bounds}")

    return parse


def token_count(low: int) -> Callable[[object], int]:
    """Like `integer`, but with vLLM's suffixes: 32k is 32,000, and 32K is 32,768."""

    def parse(value: object) -> int:
        if short := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(value).strip()):
            value = int(Decimal(short[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[short[2]])
        return integer(low)(value)

    return parse


def device_kind(value: object) -> str:
    """vLLM's files call a GPU "cuda"."""
    return "gpu" if str(value).strip().lower() == "cuda" else one_of("auto", "cpu", "gpu")(value)


def path_prefix(value: object) -> str | None:
    if not re.fullmatch(r"[\w./~-]*", path := str(value).strip().strip("/"), re.ASCII):
        raise ValueError("expected a path like /llm")
    return f"/{path}" if path else None


def positive(unit: str) -> Callable[[object], float]:
    def parse(value: object) -> float:
        with suppress(ValueError):
            if 0 < (number := float(str(value))) < math.inf:
                return number
        raise ValueError(f"expected a number of {unit} above 0")

    return parse


def one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return parse


def or_words(parse: Callable[[object], T], words: Mapping[str, U], hint: str) -> Callable[[object], T | U]:
    """A parser that also accepts these words. `hint` ends its message."""

    def parse_or_word(value: object) -> T | U:
        word = str(value).strip().lower()
        try:
            return words[word] if word in words else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, {hint}") from None

    return parse_or_word


def list_of(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """A parser that accepts a list, a comma-separated string or a single value."""

    def parse_list(value: object) -> tuple[T, ...]:
        line = str(value).strip(" ," if _IPV6_ADDRESS.search(str(value)) else " ,[]")
        items = value if isinstance(value, (list, tuple)) else line.split(",")
        try:
            return tuple(parse(item) for item in items)
        except ValueError as error:
            raise ValueError(f"{error} for each item of the comma-separated list") from None

    return parse_list


def one_or_more(parse: Callable[[object], T]) -> Callable[[object], T | tuple[T, ...]]:
    """A parser that gives a tuple for a list of several values, and otherwise the one value."""

    def parse_each(value: object) -> T | tuple[T, ...]:
        items = tuple(map(parse, value if isinstance(value, (list, tuple)) and value else [value]))
        return items if items[1:] else items[0]

    return parse_each


def mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of names to values")
    return {str(key): item for key, item in value.items()}


def _quote_json(line: str) -> str:
    """Puts shell quotes around each JSON object or array that has none, so that splitting keeps it whole."""
    position = 0
    while found := _QUOTED_OR_BRACKET.search(line, position):
        start, position = found.span()
        if found["bracket"]:
            with suppress(ValueError, RecursionError):  # not JSON, as in {port}
                _, end = json.JSONDecoder().raw_decode(line, start)
                quoted = shlex.quote(line[start:end])
                line, position = line[:start] + quoted + line[end:], start + len(quoted)
    return line


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.whitespace += "\u00a0"  # a line that was copied from a web page may have no-break spaces
    return list(lexer)


def words(value: object) -> tuple[str, ...]:
    """A list of arguments, or one string that is split as a shell would split it. JSON needs no quotes."""
    try:
        items = value if isinstance(value, (list, tuple)) else _split(_quote_json(str(value)))
    except ValueError as error:
        raise ValueError(f"expected arguments quoted as in a shell ({str(error).lower()})") from None
    if any(isinstance(item, (list, tuple, dict)) or "\0" in str(item) for item in items):
        raise ValueError("expected plain arguments; put JSON in quotes")
    return tuple(map(str, items))


def variables(value: object) -> dict[str, str]:
    """Environment variables, as a mapping or as NAME=VALUE words."""
    pairs = value.items() if isinstance(value, Mapping) else (word.split("=", 1) for word in words(value))
    found = {}
    for name, *rest in pairs:
        if not rest or not str(name).isidentifier():
            raise ValueError("expected NAME=VALUE pairs")
        found[str(name)] = words(rest)[0]
    return found


def weights(value: object) -> dict[str, float]:
    """A mapping from names to numbers, or NAME=N,NAME=N."""
    pairs = (
        value.items() if isinstance(value, Mapping) else (each.split("=") for each in list_of(text)(value))
    )
    try:
        return {str(name).strip(): positive("a weight")(weight) for name, weight in pairs}
    except ValueError:
        raise ValueError("expected NAME=N pairs with numbers above 0, such as agents=3,evals=1") from None


def server_url(value: object) -> str:
    """A server's base URL. A trailing /v1 is removed, and http:// is added if there is no scheme."""
    url = text(value).rstrip("/").removesuffix("/v1")
    parts = urlsplit(url := url if "://" in url else f"http://{url}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
        raise ValueError("expected a URL like http://127.0.0.1:8001")
    if parts.username:
        raise ValueError("expected a URL without a login; put the key in FD_DP_ENGINE_API_KEY")
    return url


def port_range(value: object) -> tuple[int, int]:
    """The first and the last port of a range that is written LOW-HIGH."""
    ends = value if isinstance(value, (list, tuple)) else str(value).split("-")
    if len(ends) != 2 or port(ends[0]) > port(ends[1]):
        raise ValueError("expected ports as LOW-HIGH")
    return port(ends[0]), port(ends[1])


port = integer(1, 65535)
seconds = positive("seconds")
seconds_or_off = or_words(seconds, dict.fromkeys(["0", "0.0", "off", "never"], 0.0), "or off")
model_length = or_words(token_count(2), {"auto": FIT_LENGTH, "-1": FIT_LENGTH}, "a length like 32k, or auto")
