"""The plain variables that vLLM containers are commonly set up with."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import parse_setting

T = TypeVar("T")

# Where two name one setting, the later wins.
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
# Each of these is the engine's flag of the same name.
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


def read_container_variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """Parsed settings. Raises ConfigError naming the variable."""
    given = {name: value.strip() for name, value in environ.items() if value.strip()}
    if given.get("QUANTIZATION", "").lower() == "none":  # how a template's menu says that there is none
        del given["QUANTIZATION"]
    settings = {
        name: parse_setting(name, given[variable], variable)
        for variable, name in _SETTINGS.items()
        if variable in given
    }
    if "api_key" in settings:
        settings["engine_api_key"] = settings["api_key"]  # a running vLLM that we attach to has read it too
    options = {
        name.lower(): read_variable(given, name, parse)
        for name, parse in _ENGINE_FLAGS.items()
        if name in given
    }
    return {**settings, "engine_options": options}


def read_variable(environ: Mapping[str, str], name: str, parse: Callable[[object], T]) -> T | None:
    """None if it is not set, or blank. Raises ConfigError naming it."""
    if not (value := environ.get(name, "").strip()):
        return None
    return values.checked(name, parse, value, quote=True)
