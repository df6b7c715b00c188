"""Writes and reads the flags on an engine's command line."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from fastdeploy_dp.config.settings import flag
from fastdeploy_dp.errors import ConfigError


def as_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Turns options into flags: {"a_b": 1, "c": False, "d": None} gives `--a-b 1 --no-c`."""
    for name, value in options.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, (list, tuple)):
            yield from (flag(name), *map(_word, value))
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


def refuse_contradictions(ours: Sequence[str], theirs: Sequence[str], reserved: Mapping[str, str]) -> None:
    """Raises ConfigError if the user's arguments, `theirs`, give a reserved flag another value than ours do.

    `reserved` is an adapter's `reserved_flags`.
    """
    our_flags, their_flags = flags_in(ours), flags_in(theirs)
    for spellings, remedy in reserved.items():
        names = spellings.split()
        for name in filter(their_flags.__contains__, names):
            if names[0] not in our_flags or our_flags[names[0]] != their_flags[name]:
                raise ConfigError(f"the engine's argument {name} contradicts the plan; drop it and {remedy}")
