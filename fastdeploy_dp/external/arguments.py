"""Writes and reads the flags on an engine's command line."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fastdeploy_dp.config.settings import flag

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)  # so neither -1 nor "-a b" is one


@dataclass(frozen=True)
class Flag:
    """A flag and the words that follow it, as they were written."""

    words: tuple[str, ...]

    @property
    def spelling(self) -> str:
        """Empty for the words before a line's first flag."""
        return self.words[0].partition("=")[0] if _FLAG.fullmatch(self.words[0]) else ""

    @property
    def name(self) -> str:
        """`--a-b` gives "a_b". A short flag keeps its dash."""
        return self.spelling[2:].replace("-", "_") if self.spelling.startswith("--") else self.spelling

    @property
    def value(self) -> str | list[str] | bool:
        """True if it has none."""
        values = [*self.words[0].split("=", 1)[1:], *self.words[1:]]
        return values if values[1:] else values[0] if values else True


def split_flags(arguments: Sequence[str]) -> list[Flag]:
    starts = [index for index, word in enumerate(arguments) if index == 0 or _FLAG.fullmatch(word)]
    return [Flag(tuple(arguments[start:end])) for start, end in zip_longest(starts, starts[1:])]


def as_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Turns options into flags: {"a_b": 1, "c": False, "d": None, "e": []} gives `--a-b 1 --no-c`."""
    for name, value in options.items():
        if "." in name:  # a member of a JSON option, whose name keeps its underscores
            option, _, member = name.partition(".")
            yield from (
                f"{flag(option)}.{member}",
                value if isinstance(value, str) else json.dumps(value, default=str),
            )
        elif isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, (list, tuple)):
            yield from (flag(name), *map(_word, value)) if value else ()
        elif value is not None:
            yield from (flag(name), _word(value))


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, (Mapping, list)) else str(value)


def format_ports(*ports: int | None) -> str:
    """A comma-separated list. In a dry run, a port that is not chosen yet is written as "auto"."""
    return ",".join(str(port or "auto") for port in ports)


def flags_in(arguments: Sequence[str]) -> dict[str, str | None]:
    """Maps each flag, in its standard spelling, to the word after it: `--a_b=1` gives {"--a-b": "1"}."""
    found: dict[str, str | None] = {}
    for word, following in zip_longest(arguments, arguments[1:]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            found[name.replace("_", "-")] = value if equals else following
    return found
