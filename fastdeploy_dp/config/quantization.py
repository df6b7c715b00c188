"""What `--quantization` means to the built-in engine."""

from fastdeploy_dp.errors import ConfigError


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
