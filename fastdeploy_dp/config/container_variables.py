"""Reads the unprefixed variables, such as MODEL_NAME, with which vLLM containers are commonly set up.

Kubernetes sets look-alikes, its service links: a Service named `vllm` gives VLLM_PORT=tcp://10.0.0.1:8000,
and one named `fd-dp` gives FD_DP_PORT. Those say where that Service is, and are not settings.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import parse_setting
from fastdeploy_dp.errors import Problems

T = TypeVar("T")

# Maps a variable to our setting. If two variables for the same setting are set, the later one wins.
_SETTINGS = {
    "MODEL_ID": "model",
    "MODEL_NAME": "model",
    "SERVED_MODEL_NAME": "served_model_name",
    "HOST": "host",
    "VLLM_PORT": "port",
    "PORT": "port",
    "TENSOR_PARALLEL_SIZE": "tp",
    "MAX_MODEL_LEN": "max_model_len",
    "MAX_NUM_SEQS": "max_num_seqs",
    "QUANTIZATION": "quantization",
    "VLLM_API_KEY": "api_key",
    "STARTUP_TIMEOUT_S": "startup_timeout",
    "EXTRA_VLLM_ARGS": "engine_args",
}
# Each of these is passed to the engine as the flag of the same name: DTYPE becomes --dtype.
_ENGINE_FLAGS: dict[str, Callable[[object], object]] = {
    "DTYPE": values.text,
    "GPU_MEMORY_UTILIZATION": values.text,
    "MM_PROCESSOR_CACHE_GB": values.text,
    "TOOL_CALL_PARSER": values.text,
    "LOGITS_PROCESSORS": lambda value: str(value).replace(",", " ").split(),
    "ENABLE_PREFIX_CACHING": values.switch,
    "TRUST_REMOTE_CODE": values.switch,
    "ENABLE_AUTO_TOOL_CHOICE": values.switch,
}
_LINK = re.compile(r"(?P<service>\w+)_PORT=(tcp|udp|sctp)://")
_COMPANION = re.compile(r"(?P<service>\w+?)_(SERVICE_(HOST|PORT(_\w+)?)|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


def read_container_variables(environ: Mapping[str, str], problems: Problems) -> dict[str, Any]:
    """Returns the parsed settings. A variable with a bad value is left out, and added to `problems`."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    if given.get("QUANTIZATION", "").lower() == "none":  # the "off" entry in a template's drop-down menu
        del given["QUANTIZATION"]
    settings, options = {}, {}
    for variable in filter(given.get, (*_SETTINGS, *_ENGINE_FLAGS)):
        with problems.collect():
            if name := _SETTINGS.get(variable):
                settings[name] = parse_setting(name, given[variable], variable)
            else:
                options[variable.lower()] = read_variable(given, variable, _ENGINE_FLAGS[variable])
    if "api_key" in settings:
        # If we attach to a vLLM in the same container, it has read VLLM_API_KEY too and expects that key.
        settings["engine_api_key"] = settings["api_key"]
    return {**settings, "engine_options": options}


def read_variable(environ: Mapping[str, str], name: str, parse: Callable[[object], T]) -> T | None:
    """The parsed value, or None if the variable is unset or blank. Raises ConfigError for a bad value."""
    if not (value := environ.get(name, "").strip()):
        return None
    return values.checked(name, parse, value, quote=True)


def service_links(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables of the form NAME_PORT=tcp://HOST:PORT."""
    return sorted(name for name, value in environ.items() if _LINK.match(f"{name}={value}"))


def without_service_links(environ: Mapping[str, str]) -> dict[str, str]:
    """Leaves out each link, and the variables that come with it, such as NAME_SERVICE_HOST."""
    links = service_links(environ)

    def is_from_kubernetes(name: str) -> bool:
        companion = _COMPANION.fullmatch(name)
        return (f"{companion['service']}_PORT" if companion else name) in links

    return {name: value for name, value in environ.items() if not is_from_kubernetes(name)}
