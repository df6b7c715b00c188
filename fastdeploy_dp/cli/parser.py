"""An argument parser that reports an error as one message, without quoting values that may be secrets."""

import argparse
import os
import re
from typing import Any, NoReturn

from fastdeploy_dp import __version__
from fastdeploy_dp.config import values
from fastdeploy_dp.config.keys import ENGINE_KEYS, canonical, nearest
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, flag
from fastdeploy_dp.config.sources import PREFIX
from fastdeploy_dp.errors import ConfigError, Problems

PROGRAM = "fastdeploy-dp"
_FLAG = re.compile(r"-[a-zA-Z]|--[a-zA-Z][a-zA-Z-]{0,40}")


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wraps each paragraph, except those with indented lines, such as examples."""
        fill = super()._fill_text
        return "\n\n".join(
            each if "\n  " in each else fill(each, width, indent) for each in text.split("\n\n")
        )


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, about: str, **options: Any) -> None:
        # No abbreviations, because a new flag could then change the meaning of an existing script.
        super().__init__(prog, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False, **options)
        self.formatter_class = _Formatter
        self.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see {self.prog} --help")

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Parses `argv`, accepting underscores for dashes in flag names. Raises ConfigError."""
        argv = [with_dashes(word) for word in argv]
        args, extra = self.parse_known_args(argv)
        # Report only unknown flags if there are any, because the value of a misspelled flag is left over too.
        problems = Problems()
        for word in extra:
            if _FLAG.fullmatch(name := word.partition("=")[0]):
                problems.add(str(self.unknown_flag(name)))
        problems.raise_any()
        if extra:
            self.error(f"argument {argv.index(extra[0]) + 1} is neither a flag nor a flag's value")
        return args

    def action_of(self, name: str) -> argparse.Action | None:
        return self._option_string_actions.get(name)

    def meant_by(self, name: str) -> str | None:
        """The flag of which `name` is a misspelling or the beginning."""
        name = with_dashes(name).lower()
        known = [option for option in self._option_string_actions if option.startswith("--")]
        longer = [option for option in known if len(name) > 4 and option.startswith(name)]
        return nearest(name, known) or min(longer, key=len, default=None)

    def unknown_flag(self, name: str) -> ConfigError:
        if name.startswith("--api-key") and not (_FLAG.fullmatch(name) and self.meant_by(name)):
            return ConfigError("--api-key takes its value after a space or =")
        if canonical(name) in ENGINE_KEYS and self.action_of("--config"):
            return ConfigError(f"{name} is for external engines; put it in the --config file or after --")
        if name in ("--host", "--port") and self.action_of("--url"):
            return ConfigError(f"{name} is a flag of `serve`; run `{self.prog} --url 127.0.0.1:PORT`")
        if meant := self.meant_by(name):
            return ConfigError(f"unknown flag {name}; did you mean {meant}?")
        return ConfigError(f"unknown flag {name:.60}; see {self.prog} --help")


def with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def add_setting(
    group: "argparse._ActionsContainer", name: str, *, show_default: bool = True, several: bool = False
) -> None:
    """Adds the flag for a Config field. Its value stays a string, and is set only if the flag is given."""
    setting = SETTINGS[name]
    about, default = setting.metadata["about"], setting.default
    if isinstance(default, bool):
        add_switch(group, name, about)
        return
    if not show_default:
        about = about.partition(" (default")[0]
    elif default not in (None, ()):
        about += f" (default: {default:g})" if isinstance(default, float) else f" (default: {default})"
    names = [name, *(alias for alias, target in ALIASES.items() if target == name)]
    is_list = default == () and setting.metadata["parse"] is not values.words
    metavar = "LIST" if is_list else "N" if setting.type in (int, float, int | None) else "VALUE"
    options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "nargs": "+" if several else None}
    short = [f"-{name}"] if name in ALIASES.values() else []  # as vLLM has them
    group.add_argument(*map(flag, names), *short, metavar=metavar, help=about, **options)


def add_switch(group: "argparse._ActionsContainer", name: str, about: str) -> None:
    """Adds a boolean flag with a --no- form, so that it can override a variable or a file either way."""
    hidden = argparse.SUPPRESS
    group.add_argument(flag(name), nargs="?", const=True, default=hidden, metavar="BOOL", help=about)
    group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", default=hidden, help=hidden)


def variable(name: str) -> str | None:
    """The value of FD_DP_<NAME>, or None if it is unset or blank."""
    return os.environ.get(PREFIX + name.upper(), "").strip() or None


def is_on(args: argparse.Namespace, name: str) -> bool:
    """Reads a switch that is not a Config field, from its flag or else its variable. Raises ConfigError."""
    origin = flag(name) if name in args else PREFIX + name.upper()
    return values.checked(origin, values.switch, getattr(args, name, variable(name) or False))


def number(name: str, value: str, low: int, high: int | None = None) -> int:
    """Parses the integer argument `name`, and checks its range. Raises ConfigError."""
    return values.checked(name, values.integer(low, high), value)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in SETTINGS}
