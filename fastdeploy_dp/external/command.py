"""Any OpenAI-compatible server, started from the user's template."""

import re

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.dialect import Dialect
from fastdeploy_dp.external.slot import Slot, shown

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")  # JSON's braces hold quotes, and a shell's follow a dollar


class Command(Dialect):
    # The program may be one of the engines that we know, and must not lock us out with an inherited key.
    key_variables = ("ENGINE_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY", "FD_API_KEY")

    def program_name(self, cfg: Config) -> str:
        if not any("{port}" in word for word in cfg.engine_command[1:]):
            raise ConfigError(
                "--engine command needs an --engine-command that has the server listen on {port}, "
                "like 'my-server --model {model} --host 127.0.0.1 --port {port}'"
            )
        return cfg.engine_bin or cfg.engine_command[0]

    def arguments(self, slot: Slot) -> list[str]:
        if slot.plan.role != "mixed":
            raise ConfigError("--engine command runs only mixed ranks; use vllm or fastdeploy for roles")
        return [_fill(word, slot) for word in slot.cfg.engine_command[1:]]


def _fill(word: str, slot: Slot) -> str:
    values = {
        "port": shown(slot.plan.engine_port),
        "rank": str(slot.plan.rank),
        "devices": ",".join(slot.plan.devices),
        "tp": str(len(slot.plan.devices)),
        "model": slot.cfg.model,
        "name": slot.name,
    }
    if unknown := set(_PLACEHOLDER.findall(word)) - values.keys():
        known = ", ".join(f"{{{name}}}" for name in values)
        raise ConfigError(f"--engine-command: {{{min(unknown)}}} stands for nothing; use {known}")
    return _PLACEHOLDER.sub(lambda match: values[match[1]], word)
