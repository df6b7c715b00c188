"""Failures that a user can act on. Each message names the cause and the remedy."""


class UserError(Exception):
    """Shown as one message, without a traceback."""

    exit_code = 1


class ConfigError(UserError, ValueError):
    """The settings cannot work."""

    exit_code = 2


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
