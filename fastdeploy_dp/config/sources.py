"""Merges the sources of settings. Flags override environment variables, which override the YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS
from fastdeploy_dp.config.container_variables import (
    read_container_variables,
    service_links,
    without_service_links,
)
from fastdeploy_dp.config.keys import canonical, misspelt, nearest
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, Config, flag, parse_setting
from fastdeploy_dp.config.yaml_file import read_settings
from fastdeploy_dp.errors import Problems

PREFIX = "FD_DP_"
MULTI_API_SERVER = "FD_ENABLE_MULTI_API_SERVER"
# These FD_DP_ variables are options of a command, not fields of Config.
_COMMAND_VARIABLES = ("config", "dry_run", "json", "url", "from_env")


@dataclass(frozen=True)
class Presets:
    """Parsed settings that a platform, such as RunPod or SageMaker, supplies."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # every other source overrides these
    given: Mapping[str, Any] = field(default_factory=dict)  # only FD_DP_ variables and flags override these


@dataclass(frozen=True)
class Sources:
    """Where a deployment's settings come from. A launcher keeps this, so that it can read the file again."""

    file: str | None
    defaults: dict[str, Any]  # the file overrides these
    overrides: list[dict[str, Any]]  # these override the file, and each overrides those before it
    origins: dict[str, str]  # for each setting in `overrides`, the flag or variable that gave it
    is_engine_line: bool = False  # whether the model was a positional argument, as in `vllm serve MODEL`

    def read_file(self, problems: Problems) -> dict[str, Any]:
        with problems.collect():
            return read_settings(Path(self.file).expanduser(), problems) if self.file else {}
        return {}

    def merged_with(self, from_file: Mapping[str, Any]) -> dict[str, Any]:
        """The settings that any source gives."""
        settings = {**self.defaults, **from_file}
        for layer in self.overrides:
            for name, given in layer.items():
                value = parse_setting(name, given)  # an upgrade turns tuples and sections into plain JSON
                if name in ("prefill", "decode") and name in settings:
                    # A flag or variable sets only the number of ranks. Keep the rest of the file's section.
                    value = replace(settings[name], dp=value.dp)
                elif name == "engine_options":
                    value = settings.get(name, {}) | value
                elif name == "engine_args":
                    value = (*settings.get(name, ()), *value)
                settings[name] = value
        return settings

    def masking(self, name: str) -> str | None:
        """The flag or variable that keeps the file's value of this setting from having any effect."""
        return None if name in ("engine_options", "engine_args") else self.origins.get(name)


@dataclass(frozen=True)
class LoadedConfig:
    """The result of one reading of the sources."""

    sources: Sources
    cfg: Config
    masked: dict[str, str] = field(repr=False)  # the file's values that have no effect, as text

    @staticmethod
    def of(sources: Sources, from_file: Mapping[str, Any], cfg: Config) -> "LoadedConfig":
        masked = {name: repr(value) for name, value in from_file.items() if sources.masking(name)}
        return LoadedConfig(sources, cfg, masked)


def gather_sources(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    problems: Problems,
    file: str | None = None,
    *,
    from_env: bool = False,
    presets: Presets | None = None,
) -> Sources:
    """A flag or variable with a bad value is left out, and added to `problems`.

    From lowest priority to highest, the sources are: `presets.defaults`, the file, container variables such
    as MODEL_NAME (only with `from_env`), `presets.given`, FD_DP_ variables, and flags.
    """
    presets = presets or Presets()
    environ = without_service_links(environ)
    given, from_variables = {}, {}
    for name, value in flags.items():
        with problems.collect():
            given[name] = parse_setting(name, value)
    container = read_container_variables(environ, problems) if from_env else {}
    variables = {
        name: variable
        for variable, name in {MULTI_API_SERVER: "multi_api_server", **_our_variables(environ)}.items()
        if name in SETTINGS and environ.get(variable, "").strip()
    }
    for name, variable in variables.items():
        with problems.collect():
            from_variables[name] = parse_setting(name, environ[variable], variable)
    for variable, name in _our_variables(environ).items():
        # Other misspelt variables get only a warning. These would leave the API open or unencrypted.
        if name not in SETTINGS and (meant := misspelt(name) or "").startswith(("api_key", "ssl_")):
            problems.add(f"{variable} is not a setting; did you mean {PREFIX}{meant.upper()}?")
    origins = dict.fromkeys([*container, *presets.given], "a variable of the container or platform")
    origins |= variables | {name: flag(name) for name in given}
    return Sources(file, {**presets.defaults}, [container, {**presets.given}, from_variables, given], origins)


def load_config(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: str | None = None,
    *,
    from_env: bool = False,
    presets: Presets | None = None,
) -> Config:
    """Raises ConfigError, which names the flag, variable or line with each bad value.

    The engine's own options stay as they were given. See `external/options/` for the step that reads them.
    """
    problems = Problems()
    sources = gather_sources(flags, environ, problems, file, from_env=from_env, presets=presets)
    settings = sources.merged_with(sources.read_file(problems))
    problems.raise_any()
    return config_from(settings)


def config_from(settings: Mapping[str, Any]) -> Config:
    """Adds the defaults that depend on another setting."""
    defaults: dict[str, Any] = {"head_timeout": "off"} if settings.get("serve_api") else {}
    return Config(**{**defaults, **settings})


def _our_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Maps each FD_DP_ variable that is set to the name of the setting that it stands for."""
    return {key: canonical(key.removeprefix(PREFIX)) for key in sorted(environ) if key.startswith(PREFIX)}


def unused_settings(cfg: Config, environ: Mapping[str, str]) -> list[str]:
    """Warnings about settings and variables that the user gave but that have no effect."""
    known = (*SETTINGS, *ALIASES, *_COMMAND_VARIABLES)
    warnings = [
        f"{variable} is not a setting; did you mean {PREFIX}{meant.upper()}?"
        for variable, name in _our_variables(without_service_links(environ)).items()
        if name not in known and (meant := nearest(name, known))
    ]
    warnings += [
        f"{variable} is ignored, because it is a Kubernetes service link and not a port number; "
        "`enableServiceLinks: false` in the pod's spec turns these off"
        for variable in service_links(environ)
        if variable == "VLLM_PORT" or _our_variables(environ).get(variable) in known
    ]
    if cfg.models and (cfg.model != SETTINGS["model"].default or cfg.served_model_name):
        warnings.append("with a `models` list, a model or a name that is given outside it has no effect")
    for model in model_configs(cfg):
        warnings += [] if model.is_external else _unused_by_builtin_engine(model)
    return list(dict.fromkeys(warnings))


def _unused_by_builtin_engine(cfg: Config) -> list[str]:
    warnings = []
    if keys := ", ".join(sorted(cfg.engine_options.keys() - set(APPLIED_OPTIONS))):
        warnings.append(f"the built-in engine ignores these keys, which are for external engines: {keys}")
    if cfg.engine_args:
        warnings.append("the built-in engine ignores extra engine arguments; drop them, or pass --engine")
    if cfg.download_dir:
        warnings.append("the built-in engine ignores download_dir; set HF_HUB_CACHE instead")
    if "rdma" in cfg.cache_transfer_protocol:
        warnings.append("the built-in engine does not speak RDMA; it uses TCP on --rdma-comm-ports instead")
    return warnings
