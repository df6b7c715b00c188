"""Derives a deployment's settings from SageMaker's environment variables and model folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_dp.config import values
from fastdeploy_dp.config.keys import canonical
from fastdeploy_dp.config.settings import SETTINGS, Config, parse_setting
from fastdeploy_dp.config.sources import Presets
from fastdeploy_dp.config.values import read_variable
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.known_engines import BUILTIN_ENGINE

PORT = 8080
MODEL_FOLDER = "/opt/ml/model"
DRAIN_TIMEOUT = 24.0  # SIGKILL comes 30 s after SIGTERM, and the processes need a few to stop
SESSION_LIFETIME = 1200
SESSION_VARIABLES = ("SAGEMAKER_ENABLE_STATEFUL_SESSIONS", "SAGEMAKER_SESSIONS_EXPIRATION")
_FLAG_PREFIX = "SM_VLLM_"
# If a variable with one of these prefixes is set, the standards package runs the model folder's script.
_SCRIPT_PREFIXES = ("CUSTOM_FASTAPI_", "CUSTOM_PRE_PROCESS", "CUSTOM_POST_PROCESS")


def presets(environ: Mapping[str, str], image: Mapping[str, Any], *, run_script: bool) -> Presets:
    """The settings that SageMaker's variables imply. Raises ConfigError with the name of a bad variable."""
    defaults = {"model": _model(environ), "host": "0.0.0.0", "port": PORT, "drain_timeout": DRAIN_TIMEOUT}
    defaults["no_auth"] = True  # SageMaker authenticates callers, and only it can reach the container
    given = _flags(environ)
    given["api_extension"] = f"{__package__}.routes:{'add_routes_and_script' if run_script else 'add_routes'}"
    if port := read_variable(environ, "SAGEMAKER_BIND_TO_PORT", values.port):
        given["port"] = port
    if ports := read_variable(environ, "SAGEMAKER_SAFE_PORT_RANGE", values.port_range):
        given["engine_ports"] = ports
    return Presets({**image, **defaults}, given)


def hide_from_engines(cfg: Config, environ: Mapping[str, str]) -> Config:
    """Hides the script and session variables from an external engine.

    vLLM uses the standards package too. Each rank would otherwise run the script, either without
    --model-script or in addition to the API servers.
    """
    hidden = dict.fromkeys((name for name in environ if name.startswith(_SCRIPT_PREFIXES)), "")
    hidden |= zip(SESSION_VARIABLES, ("false", str(SESSION_LIFETIME)), strict=True)
    hidden["CUSTOM_SCRIPT_FILENAME"] = os.devnull
    return replace(cfg, engine_env=hidden | cfg.engine_env) if cfg.engine != BUILTIN_ENGINE else cfg


def check(cfg: Config, environ: Mapping[str, str], *, run_script: bool) -> list[str]:
    """Returns warnings. Raises ConfigError for a setting that would make an API server fail later."""
    if session_lifetime(environ) and (folder := sessions_folder(environ)):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ConfigError(
                f"SAGEMAKER_SESSIONS_PATH: cannot make folders in {nearest}; change or unset it"
            )
    script = script_folder(cfg, environ) / (environ.get("CUSTOM_SCRIPT_FILENAME") or "model.py")
    custom = [name for name in sorted(environ) if name.startswith(_SCRIPT_PREFIXES)]
    if run_script and not script.is_file() and not custom:
        raise ConfigError(f"--model-script: there is no {script}; add it, or set CUSTOM_SCRIPT_FILENAME")
    warnings = []
    if not run_script and (ignored := [str(script)] * script.is_file() + custom):
        warnings.append(f"ignoring {', '.join(ignored)}; to run such code, set FD_DP_MODEL_SCRIPT=true")
    if cfg.api_key or cfg.api_key_file:
        warnings.append("SageMaker does not forward API keys, so /ping, /invocations and /adapters need none")
    if cfg.drain_timeout > DRAIN_TIMEOUT:
        warnings.append(f"SageMaker kills a container after 30 s; lower --drain-timeout to {DRAIN_TIMEOUT:g}")
    return warnings


def session_lifetime(environ: Mapping[str, str]) -> int | None:
    """A session's lifetime in seconds, or None if sessions are off. Raises ConfigError."""
    switch, expiration = SESSION_VARIABLES
    lifetime = read_variable(environ, expiration, values.integer(1, 10**9)) or SESSION_LIFETIME
    return lifetime if read_variable(environ, switch, values.switch) else None


def sessions_folder(environ: Mapping[str, str]) -> Path | None:
    return read_variable(environ, "SAGEMAKER_SESSIONS_PATH", lambda value: Path(str(value)).absolute())


def script_folder(cfg: Config, environ: Mapping[str, str]) -> Path:
    named = Path(cfg.model).expanduser()
    return named if named.is_dir() and not _folder(environ).is_dir() else _folder(environ)


def _folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("SAGEMAKER_MODEL_PATH", "").strip() or MODEL_FOLDER).absolute()


def _model(environ: Mapping[str, str]) -> str:
    """Finds the model. Never falls back to our default model: an empty model archive must fail the start."""
    folder = _folder(environ)
    if (folder / "config.json").exists():
        return str(folder)
    # Users often archive the model's folder instead of its contents, so look one level down too.
    found = [*folder.glob("*.gguf")] or [config.parent for config in folder.glob("*/config.json")]
    if len(found) == 1:
        return str(found[0])
    return read_variable(environ, "HF_MODEL_ID", values.text) or str(folder)


def _flags(environ: Mapping[str, str]) -> dict[str, Any]:
    """Reads SM_VLLM_A_B=v as the flag `--a-b v`, and an empty value as a flag without a value.

    A flag that is one of our settings sets that. Every other flag goes to the engine.
    """
    settings: dict[str, Any] = {"engine_options": {}}
    for variable in sorted(environ):
        if variable.startswith(_FLAG_PREFIX):
            name, value = canonical(variable.removeprefix(_FLAG_PREFIX)), environ[variable].strip()
            if name not in SETTINGS:
                bare = {"": True, "true": True, "false": False}
                settings["engine_options"][name] = bare.get(value.lower(), value)
            elif value or isinstance(SETTINGS[name].default, bool):
                settings[name] = parse_setting(name, value or True, variable)
    return settings
