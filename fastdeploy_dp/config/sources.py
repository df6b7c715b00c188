"""Merges the sources of settings. Flags override environment variables, which override the YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.container_variables import read_container_variables
from fastdeploy_dp.config.keys import canonical, nearest
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, Config, parse_setting
from fastdeploy_dp.config.yaml_file import read_settings

PREFIX = "FD_DP_"
MULTI_API_SERVER = "FD_ENABLE_MULTI_API_SERVER"
# These FD_DP_ variables are options of a command, not fields of Config.
_COMMAND_VARIABLES = ("config", "dry_run", "json", "url", "from_env")


@dataclass(frozen=True)
class Presets:
    """Parsed settings that a platform, such as RunPod or SageMaker, supplies."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # every other source overrides these
    given: Mapping[str, Any] = field(default_factory=dict)  # only FD_DP_ variables and flags override these


def load_config(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: str | None = None,
    *,
    from_env: bool = False,
    presets: Presets | None = None,
) -> Config:
    """Raises ConfigError, which names the flag, variable or line with the bad value.

    From lowest priority to highest, the sources are: `presets.defaults`, the file, container variables such
    as MODEL_NAME (only with `from_env`), `presets.given`, FD_DP_ variables, and flags.
    """
    presets = presets or Presets()
    settings = {**presets.defaults, **(read_settings(Path(file).expanduser()) if file else {})}
    given = {name: parse_setting(name, value) for name, value in flags.items()}
    container = read_container_variables(environ) if from_env else {}
    for layer in (container, presets.given, _from_environment(environ), given):
        for name, value in layer.items():
            if name in ("prefill", "decode") and name in settings:
                # A flag or variable sets only the number of ranks. Keep the rest of the file's section.
                value = replace(settings[name], dp=value.dp)
            elif name == "engine_options":
                value = settings.get(name, {}) | value
            elif name == "engine_args":
                value = settings.get(name, ()) + value
            settings[name] = value
    return Config(**settings)


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    names = {MULTI_API_SERVER: "multi_api_server", **_our_variables(environ)}
    return {
        name: parse_setting(name, environ[variable], variable)
        for variable, name in names.items()
        if name in SETTINGS and environ.get(variable, "").strip()
    }


def _our_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each FD_DP_ variable that is set to the name of the setting that it stands for."""
    return {key: canonical(key.removeprefix(PREFIX)) for key in sorted(environ) if key.startswith(PREFIX)}


def unused_settings(cfg: Config, environ: Mapping[str, str]) -> list[str]:
    """Warnings about settings and variables that the user gave but that have no effect."""
    known = (*SETTINGS, *ALIASES, *_COMMAND_VARIABLES)
    warnings = [
        f"{variable} is not a setting; did you mean {PREFIX}{meant.upper()}?"
        for variable, name in _our_variables(environ).items()
        if name not in known and (meant := nearest(name, known))
    ]
    if cfg.is_external:
        return warnings
    if cfg.engine_options:
        keys = ", ".join(sorted(cfg.engine_options))
        warnings.append(f"the built-in engine ignores these keys, which are for external engines: {keys}")
    if cfg.engine_args:
        warnings.append("the built-in engine ignores extra engine arguments; drop them, or pass --engine")
    if cfg.generation_config not in (None, "auto", "vllm"):  # vllm is vLLM's word for off
        warnings.append("the built-in engine ignores a --generation-config other than auto or off")
    if "rdma" in cfg.cache_transfer_protocol:
        warnings.append("the built-in engine does not speak RDMA; it uses TCP on --rdma-comm-ports instead")
    return warnings
