"""Compares two readings of the settings, and says what each difference takes to apply."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.launch_spec import applied_options
from fastdeploy_dp.config.secrecy import masked
from fastdeploy_dp.config.settings import (
    BUILTIN_ONLY,
    ENGINE,
    EXTERNAL_ONLY,
    LIVE,
    MODEL_SETTINGS,
    ON_FOR_GOOD,
    REQUEST,
    ROLE,
    SCALE,
    SECRET,
    SETTINGS,
    Config,
    has_trait,
)

DEPLOYMENT_SETTINGS = tuple(
    name for name in SETTINGS if has_trait(name, LIVE) or name not in (*MODEL_SETTINGS, "models")
)


def differences(old: Config, new: Config, names: Iterable[str]) -> dict[str, Any]:
    """The new value of each of these settings that has changed."""
    return {name: getattr(new, name) for name in names if getattr(old, name) != getattr(new, name)}


def needs_full_restart(name: str, old: Config, new: Config) -> bool:
    before, after = getattr(old, name), getattr(new, name)
    if has_trait(name, ON_FOR_GOOD):
        return bool(before) != bool(after)
    if has_trait(name, ROLE) and before and after:
        return bool((before.dp, before.tp) != (after.dp, after.tp))
    return not has_trait(name, LIVE | ENGINE | REQUEST | SCALE)


def restarts_ranks(name: str, old: Config, new: Config) -> bool:
    if name == "served_model_name":  # an external engine knows its name, and we can translate an alias to it
        return new.is_external and old.names[0] not in new.names
    if name == "engine_options" and not new.is_external:
        return applied_options(old) != applied_options(new)
    if name == "engine_options":  # tracing is ours, and reaches an engine when it next starts
        return _without_tracing(old) != _without_tracing(new)
    unused = BUILTIN_ONLY if new.is_external else EXTERNAL_ONLY | ROLE
    return has_trait(name, ENGINE | ROLE) and not has_trait(name, unused)


def _without_tracing(cfg: Config) -> dict[str, Any]:
    return {name: value for name, value in cfg.engine_options.items() if name != "otlp_traces_endpoint"}


def describe_change(name: str, old: Config, new: Config) -> str:
    if has_trait(name, SECRET | ROLE):
        return f"{name}: changed"  # the value may hold a secret
    return f"{name}: {_shown(getattr(old, name))} -> {_shown(getattr(new, name))}"


def describe_credentials(old: Credentials, new: Credentials) -> Iterator[str]:
    for verb, before, after in (("added", old, new), ("removed", new, old)):
        if names := [name for digest, name in after.key_names.items() - before.key_names.items()]:
            yield f"API keys {verb}: {', '.join(sorted(names))}"
    if old.pem != new.pem:
        yield "TLS certificate: changed"
    if old.client_authorities != new.client_authorities:
        yield "authorities of clients' certificates: changed"


def _shown(value: object) -> str:
    if value is None or value == ():
        return "unset"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(masked(value))
