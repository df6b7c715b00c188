"""Merges the sources of settings. Flags override environment variables, which override the YAML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config.container_variables import read_container_variables
from fastdeploy_dp.config.keys import canonical, nearest
from fastdeploy_dp.config.models import model_configs
from fastdeploy_dp.config.service_links import service_links, without_service_links
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, Config, flag, parse_setting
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


@dataclass(frozen=True)
class Sources:
    """Where a deployment's settings come from. A launcher keeps this, so that it can read the file again."""

    file: str | None
    defaults: dict[str, Any]  # the file overrides these
    overrides: list[dict[str, Any]]  # these override the file, and each overrides those before it
    origins: dict[str, str]  # for each setting in `overrides`, the flag or variable that gave it

    def read_file(self) -> dict[str, Any]:
        """Raises ConfigError."""
        return read_settings(Path(self.file).expanduser()) if self.file else {}

    def merged_with(self, from_file: Mapping[str, Any]) -> Config:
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
        if settings.get("serve_api"):
            settings.setdefault("head_timeout", "off")
        return Config(**settings)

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
    def read(sources: Sources) -> "LoadedConfig":
        """Raises ConfigError."""
        from_file = sources.read_file()
        masked = {name: value for name, value in from_file.items() if sources.masking(name)}
        return LoadedConfig(sources, sources.merged_with(from_file), {k: repr(v) for k, v in masked.items()})


def gather_sources(
    flags: Mapping[str, Any],
    environ: Mapping[str, str],
    file: str | None = None,
    *,
    from_env: bool = False,
    presets: Presets | None = None,
) -> Sources:
    """Raises ConfigError, which names the flag or variable with the bad value.

    From lowest priority to highest, the sources are: `presets.defaults`, the file, container variables such
    as MODEL_NAME (only with `from_env`), `presets.given`, FD_DP_ variables, and flags.
    """
    presets = presets or Presets()
    environ = without_service_links(environ)
    given = {name: parse_setting(name, value) for name, value in flags.items()}
    container = read_container_variables(environ) if from_env else {}
    variables = {
        name: variable
        for variable, name in {MULTI_API_SERVER: "multi_api_server", **_our_variables(environ)}.items()
        if name in SETTINGS and environ.get(variable, "").strip()
    }
    from_variables = {name: parse_setting(name, environ[each], each) for name, each in variables.items()}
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
    """Raises ConfigError, which names the flag, variable or line with the bad value."""
    return LoadedConfig.read(gather_sources(flags, environ, file, from_env=from_env, presets=presets)).cfg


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
