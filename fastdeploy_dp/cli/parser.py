"""Reads a command's flags. An error is one message, which quotes no value, since that may be a secret."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn

import fastdeploy_dp
from fastdeploy_dp.config import values
from fastdeploy_dp.config.keys import ENGINE_KEYS, canonical, nearest
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, flag, help_texts
from fastdeploy_dp.config.sources import PREFIX
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.procs.logs import printable

PROGRAM = "fastdeploy-dp"
_FLAG = re.compile(r"-[a-zA-Z]|--[a-zA-Z][a-zA-Z-]{0,40}")


class _Formatter(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Never breaks a line within a flag's name."""
        return textwrap.wrap(text, width, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wraps each paragraph, except those with indented lines, such as examples."""
        return "\n\n".join(
            each if "\n  " in each else "\n".join(self._split_lines(each, width))
            for each in text.split("\n\n")
        )


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, about: str, **options: Any) -> None:
        # No abbreviations, because a new flag could then change the meaning of an existing script.
        super().__init__(prog, description=f"{about[0].upper()}{about[1:]}.", allow_abbrev=False, **options)
        self.formatter_class = _Formatter
        if not prog.endswith(" update-weights"):  # whose --version names the weights
            self.add_argument("--version", action="version")
        self._variables: dict[str, tuple[Callable[[Any], object], object]] = {}  # parser and default, by name

    @property
    def version(self) -> str:
        """What --version prints. Looking it up takes too long to do for every command."""
        return f"{PROGRAM} {fastdeploy_dp.__version__}"

    def option(self, names: str, parse: Callable[[Any], object], about: str, **options: Any) -> None:
        """Adds a positional argument or a flag, such as "-n --lines", whose value `parse` checks."""

        def checked(text: str) -> object:
            try:
                return parse(text)
            except ValueError as error:  # for that type, argparse would quote the value and drop the message
                raise argparse.ArgumentTypeError(str(error)) from None

        options.setdefault("metavar", "N" if names.startswith("-") else names.upper())
        self.add_argument(*names.split(), type=checked, help=about, **options)

    def switch(self, names: str, about: str) -> None:
        self.add_argument(*names.split(), action="store_true", help=about)

    def option_or_variable(
        self, name: str, parse: Callable[[Any], object], about: str, default: object = None, **options: Any
    ) -> None:
        """Adds a flag that FD_DP_<NAME> can set too."""
        self._variables[name] = parse, default
        self.option(flag(name), parse, about, default=argparse.SUPPRESS, **options)

    def switch_or_variable(self, name: str, about: str, default: bool | None = False) -> None:
        self.option_or_variable(name, values.switch, about, default, nargs="?", const=True, metavar="BOOL")
        _add_negation(self, name)

    def add_variables(self, args: argparse.Namespace) -> argparse.Namespace:
        """For the flags that were not given. Raises ConfigError."""
        for name, (parse, default) in self._variables.items():
            if name not in args:
                text = variable(name)
                setattr(args, name, values.checked(PREFIX + name.upper(), parse, text) if text else default)
        return args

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
        return self.add_variables(args)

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
    group: "argparse._ActionsContainer",
    name: str,
    *,
    show_default: bool = True,
    is_hidden: bool = False,
    several: bool = False,
) -> None:
    """Adds the flag for a Config field. Its value stays a string, and is set only if the flag is given."""
    setting = SETTINGS[name]
    about, default = help_texts()[name], setting.default
    is_list = isinstance(default, tuple) and setting.metadata["parse"] is not values.words
    metavar = "LIST" if is_list else "N" if setting.type in (int, float, int | None) else "VALUE"
    options: dict[str, Any] = {"metavar": metavar, "nargs": "+" if several else None}
    if isinstance(default, bool):
        options = {"metavar": "BOOL", "nargs": "?", "const": True}
        _add_negation(group, name)
    elif not show_default:
        about = about.partition(" (default")[0]
    elif default not in (None, ()):
        default = ",".join(default) if isinstance(default, tuple) else default
        about += f" (default: {default:g})" if isinstance(default, float) else f" (default: {default})"
    aliases = [flag(alias) for alias, target in ALIASES.items() if target == name]
    short = [f"-{name}"] if aliases else []  # as vLLM has them
    about = argparse.SUPPRESS if is_hidden else about
    group.add_argument(flag(name), *aliases, *short, default=argparse.SUPPRESS, help=about, **options)


def _add_negation(group: "argparse._ActionsContainer", name: str) -> None:
    """With --no-NAME, a switch can override a variable or a file either way."""
    hidden = argparse.SUPPRESS
    group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", default=hidden, help=hidden)


def variable(name: str) -> str | None:
    """The value of FD_DP_<NAME>, or None if it is unset or blank."""
    return os.environ.get(PREFIX + name.upper(), "").strip() or None


def client_key() -> str | None:
    """For a command that sends requests. Raises ConfigError."""
    key = variable("api_key")
    return key and values.checked("FD_DP_API_KEY", values.token, key)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in SETTINGS}


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"warning: {warning}")
