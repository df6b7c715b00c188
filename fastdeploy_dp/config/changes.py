"""Compares two readings of the settings, and says what each difference takes to apply."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.launch_spec import applied_options
from fastdeploy_dp.config.secrecy import masked
from fastdeploy_dp.config.settings import ENGINE_SETTINGS, MODEL_SETTINGS, REQUEST_SETTINGS, SETTINGS, Config

# Settings of the whole deployment that the launcher and its API servers can change while they run.
LIVE_SETTINGS = (
    *("api_key", "api_key_file", "ssl_certfile", "ssl_keyfile", "cors_origins"),
    *("more_api_keys", "cors_methods", "cors_headers", "cors_credentials", "root_path", "ssl_ca_certs"),
    *("max_concurrency", "max_body_bytes", "body_budget_bytes", "response_store_bytes"),
    *("log_format", "otlp_traces_endpoint", "min_ready_ranks", "start_concurrency", "crash_budget"),
    *(
        "retry_interval",
        "startup_timeout",
        "stall_timeout",
        "drain_timeout",
        "failover_timeout",
        "head_timeout",
    ),
)
DEPLOYMENT_SETTINGS = tuple(
    name for name in SETTINGS if name in LIVE_SETTINGS or name not in (*MODEL_SETTINGS, "models")
)
_ON_OR_OFF_FOR_GOOD = ("ssl_certfile", "response_store_bytes")
_ONLY_BUILTIN = ("kernels", "kv_cache_tokens", "host_cache_tokens", "cache_dir")
_ONLY_EXTERNAL = (
    *("relay_only", "tool_call_hold", "vllm_plugin", "download_dir", "fit_model_len"),
    *(name for name in SETTINGS if "engine_" in name),
)


def differences(old: Config, new: Config, names: Iterable[str]) -> dict[str, Any]:
    """The new value of each of these settings that has changed."""
    return {name: getattr(new, name) for name in names if getattr(old, name) != getattr(new, name)}


def needs_full_restart(name: str, old: Config, new: Config) -> bool:
    before, after = getattr(old, name), getattr(new, name)
    if name in _ON_OR_OFF_FOR_GOOD:
        return bool(before) != bool(after)
    if name in ("prefill", "decode") and before and after:
        return bool((before.dp, before.tp) != (after.dp, after.tp))
    return name not in (*LIVE_SETTINGS, *ENGINE_SETTINGS, *REQUEST_SETTINGS, "dp", "device_ids")


def restarts_ranks(name: str, old: Config, new: Config) -> bool:
    if name == "engine_options" and not new.is_external:
        return applied_options(old) != applied_options(new)
    if name == "engine_options":  # tracing is ours, and reaches an engine when it next starts
        return _without_tracing(old) != _without_tracing(new)
    unused = _ONLY_BUILTIN if new.is_external else (*_ONLY_EXTERNAL, "prefill", "decode")
    return name in (*ENGINE_SETTINGS, "prefill", "decode") and name not in unused


def _without_tracing(cfg: Config) -> dict[str, Any]:
    return {name: value for name, value in cfg.engine_options.items() if name != "otlp_traces_endpoint"}


def describe_change(name: str, old: Config, new: Config) -> str:
    if not SETTINGS[name].repr or name in ("prefill", "decode"):
        return f"{name}: changed"  # the value may hold a secret
    return f"{name}: {_shown(getattr(old, name))} -> {_shown(getattr(new, name))}"


def describe_credentials(old: Credentials, new: Credentials) -> Iterator[str]:
    for verb, before, after in (("added", old, new), ("removed", new, old)):
        if names := [name for digest, name in after.key_names.items() - before.key_names.items()]:
            yield f"API keys {verb}: {', '.join(sorted(names))}"
    if old.key_names and not new.key_names:
        yield "warning: no API key is left, so anyone who can connect will be served"
    if old.pem != new.pem:
        yield "TLS certificate: changed"
    if old.client_authorities != new.client_authorities:
        yield "authorities of clients' certificates: changed"


def _shown(value: object) -> str:
    if value is None or value == ():
        return "unset"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(masked(value))
