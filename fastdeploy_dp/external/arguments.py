"""Builds an engine's arguments from ours and the user's."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from fastdeploy_dp.config.settings import flag
from fastdeploy_dp.errors import ConfigError


def as_arguments(options: Mapping[str, object]) -> Iterator[str]:
    """Settings, as a YAML file holds them, in the form of flags. One that is None is left out."""
    for name, value in options.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, (list, tuple)):
            yield from (flag(name), *map(_word, value))
        elif value is not None:
            yield from (flag(name), _word(value))


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, (Mapping, list)) else str(value)


def flags_in(arguments: Sequence[str]) -> dict[str, str | None]:
    """Each flag with the word after it, however it is written: `--a_b=1` gives {"--a-b": "1"}."""
    found: dict[str, str | None] = {}
    for word, following in zip_longest(arguments, arguments[1:]):
        if word.startswith("-"):
            name, equals, value = word.partition("=")
            found[name.replace("_", "-")] = value if equals else following
    return found


def refuse_contradictions(ours: Sequence[str], theirs: Sequence[str], planned: Mapping[str, str]) -> None:
    """`planned` maps the spellings of each flag that the plan decides to what the user may do instead."""
    our_flags, their_flags = flags_in(ours), flags_in(theirs)
    for spellings, remedy in planned.items():
        names = spellings.split()
        for name in filter(their_flags.__contains__, names):
            if names[0] not in our_flags or our_flags[names[0]] != their_flags[name]:
                raise ConfigError(f"the engine's argument {name} contradicts the plan; drop it and {remedy}")
