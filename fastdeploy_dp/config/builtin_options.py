"""The options of other engines that the built-in engine applies too, so that their config files carry over."""

from dataclasses import dataclass
from pathlib import Path

from fastdeploy_dp.config import values
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError

APPLIED_OPTIONS = ("chat_template", "seed", "enable_prefix_caching")


@dataclass(frozen=True)
class BuiltinOptions:
    chat_template: str | None  # Jinja source that replaces the model's own
    seed: int | None  # starts the sequence of seeds for the requests that have none
    enable_prefix_caching: bool


def builtin_options(cfg: Config) -> BuiltinOptions:
    """Reads the template's file, if one is named. Raises ConfigError."""
    template, seed, caching = map(cfg.engine_options.get, APPLIED_OPTIONS)
    return BuiltinOptions(
        None if template in (None, "") else _template_source(str(template)),
        None if seed is None else values.checked("seed", values.integer(0), seed, quote=True),
        caching is None or values.checked("enable_prefix_caching", values.switch, caching, quote=True),
    )


def _template_source(given: str) -> str:
    """As in vLLM, the option is the template itself or the path of its file."""
    if "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(f"chat_template: cannot read {given}: {cause}; check the file") from None
