"""What the built-in engine makes of other engines' options, so that their config files carry over.

It applies a few, refuses those that would change its answers, and ignores the others, which only tune speed
or memory.
"""

from dataclasses import dataclass

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError

APPLIED_OPTIONS = ("chat_template", "seed", "enable_prefix_caching", "dtype")
REFUSED_OPTIONS = (
    # Another tokenizer, template, model or adapter.
    *("tokenizer", "tokenizer_revision", "skip_tokenizer_init", "hf_config_path", "hf_overrides"),
    *("rope_scaling", "rope_theta", "lora", "lora_modules", "chat_template_file"),
    *("chat_template_kwargs", "default_chat_template_kwargs"),
    # Other defaults for sampling and stopping.
    *("override_generation_config", "logits_processors", "early_stop_config", "enable_early_stop"),
    *("temp", "temperature", "top_k", "top_p", "min_p", "n_predict", "reasoning_budget"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty", "grammar", "grammar_file", "json_schema"),
)
# With vLLM's other names. We have no float16 arithmetic, and float32 holds all its values.
_DTYPES = {"auto": "auto", "bfloat16": "bfloat16"} | dict.fromkeys(
    ["float32", "float", "float16", "half"], "float32"
)


@dataclass(frozen=True)
class BuiltinOptions:
    chat_template: str | None  # Jinja source that replaces the model's own
    seed: int | None  # starts the sequence of seeds for the requests that have none
    enable_prefix_caching: bool
    dtype: str  # auto, bfloat16 or float32


def builtin_options(cfg: Config) -> BuiltinOptions:
    """Reads the template's file, if one is named. Raises ConfigError."""
    template, seed, caching, dtype = map(cfg.engine_options.get, APPLIED_OPTIONS)
    return BuiltinOptions(
        None if template in (None, "") else _template_source(str(template)),
        None if seed is None else values.checked("seed", values.integer(0), seed, quote=True),
        caching is None or values.checked("enable_prefix_caching", values.switch, caching, quote=True),
        _DTYPES[values.checked("dtype", values.one_of(*_DTYPES), dtype or "auto", quote=True)],
    )


def _template_source(given: str) -> str:
    """As in vLLM, the option is the template itself or the path of its file."""
    source = given if "{" in given else values.read_text_file("chat_template", given)
    if "{" not in source:
        raise ConfigError(f"chat_template: {given} is not a Jinja template; check the path")
    return source


def uses_int8(method: str | None, *, on_gpu: bool) -> bool:
    """Whether the weights are quantized to int8. Raises ConfigError for another method, or on a GPU."""
    if method is None:
        return False
    if method.lower() != "int8":
        raise ConfigError(
            f"the built-in engine has no quantization {method!r}; "
            "use --quantization int8, or another --engine"
        )
    if on_gpu:
        raise ConfigError("--quantization int8 is for the CPU; drop it, or start with --device cpu")
    return True
