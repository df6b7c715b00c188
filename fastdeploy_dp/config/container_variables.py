"""The plain variables that vLLM containers are commonly set up with."""

from collections.abc import Mapping
from typing import Any

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import parse_setting
from fastdeploy_dp.errors import ConfigError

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
_VALUES = ("DTYPE", "GPU_MEMORY_UTILIZATION", "MM_PROCESSOR_CACHE_GB", "TOOL_CALL_PARSER")
_SWITCHES = ("ENABLE_PREFIX_CACHING", "TRUST_REMOTE_CODE", "ENABLE_AUTO_TOOL_CHOICE")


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
    options: dict[str, Any] = {name.lower(): given[name] for name in _VALUES if name in given}
    for name in _SWITCHES:
        try:
            if name in given:
                options[name.lower()] = values.switch(given[name])
        except ValueError as error:
            raise ConfigError(f"{name}: {error}") from None
    if "LOGITS_PROCESSORS" in given:
        options["logits_processors"] = given["LOGITS_PROCESSORS"].replace(",", " ").split()
    return {**settings, "engine_options": options}
