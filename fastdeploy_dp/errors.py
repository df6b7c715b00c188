"""Failures that a user can act on. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_PROBLEMS = 20  # beyond these, the input is probably not what the user meant to give


class UserError(Exception):
    """Shown as one message, without a traceback."""

    exit_code = 1


class ConfigError(UserError, ValueError):
    """The settings cannot work."""

    exit_code = 2


class Problems:
    """Collects the ConfigErrors of a command line or a file, so that they are reported together."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def add(self, message: str) -> None:
        self._messages[message] = None
        if len(self._messages) >= MAX_PROBLEMS:
            self.raise_any()

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Keeps a ConfigError of the block, and goes on after it."""
        try:
            yield
        except ConfigError as error:
            if len(self._messages) >= MAX_PROBLEMS:
                raise
            self.add(str(error))

    def raise_any(self) -> None:
        if count := len(self._messages):
            heading = f"{'at least ' * (count >= MAX_PROBLEMS)}{count} problems:"
            raise ConfigError("\n  ".join([*[heading] * (count > 1), *self._messages]))


class StartupError(UserError, RuntimeError):
    """The settings are sound, but the deployment could not start or go on."""


class PortTaken(StartupError):
    """An engine could not start, because another program had taken one of its ports."""


class EngineKilled(StartupError):
    """An external engine died of SIGKILL, so not by its own fault."""


class OperationError(UserError, RuntimeError):
    """An operator's command was refused or failed."""


def error_from(exit_code: int | None, message: str, otherwise: type[UserError]) -> UserError:
    """What another process reported. Its exit code says whether the settings are to blame."""
    return (ConfigError if exit_code == ConfigError.exit_code else otherwise)(message)
