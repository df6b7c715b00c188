"""Parsers for single settings.

Each takes text, as flags, variables and YAML give it, or the value that it would return, and raises
ValueError saying what it expected.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def text(value: object) -> str:
    if isinstance(value, (list, tuple, dict)) or not str(value).strip():
        raise ValueError("expected one value that is not empty")
    if not str(value).strip().isprintable():
        raise ValueError("expected text without control characters")
    return str(value).strip()


def token(value: object) -> str:
    """A secret that has to fit in an HTTP header."""
    word = text(value)
    if not word.isascii() or " " in word:
        raise ValueError("expected ASCII text without spaces")
    return word


def secret(value: object) -> str:
    if len(word := text(value)) < 16:
        raise ValueError("expected at least 16 characters; make them with `openssl rand -hex 32`")
    return word


def split_address(value: str) -> tuple[str, int]:
    host, _, number = value.rpartition(":")
    if not host or "/" in host or not number.isdecimal():
        raise ValueError("expected HOST:PORT")
    return host.strip("[]"), port(number)


def address(value: object) -> str:
    split_address(text(value))
    return text(value)


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def integer(low: int, high: int | None = None) -> Callable[[object], int]:
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"

    def parse(value: object) -> int:
        try:
            number = int(str(value).strip().removesuffix(".0"))
        except ValueError:
            raise ValueError(f"expected a whole number {bounds}") from None
        if number < low or (high is not None and number > high):
            raise ValueError(f"expected a whole number {bounds}")
        return number

    return parse


def seconds(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("expected a number of seconds above 0")
    return number


def one_of(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return parse


def or_auto(parse: Callable[[object], int]) -> Callable[[object], int | str]:
    def parse_or_auto(value: object) -> int | str:
        try:
            return "auto" if str(value).strip().lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse_or_auto


def list_of(parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    """A list, a comma string or a single value."""

    def parse_list(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, (list, tuple)) else str(value).strip(" ,[]").split(",")
        try:
            return tuple(parse(item) for item in items)
        except ValueError as error:
            raise ValueError(f"{error} in each place of a comma list") from None

    return parse_list


def mapping(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of names to values")
    return {str(key): item for key, item in value.items()}


port = integer(1, 65535)
