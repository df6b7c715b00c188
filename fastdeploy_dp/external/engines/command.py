"""The adapter for any other OpenAI-compatible server, which is started from `--engine-command`."""

import re

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import EngineAdapter
from fastdeploy_dp.external.launch.arguments import format_ports
from fastdeploy_dp.external.launch.context import LaunchContext

# Matches {port}, but neither JSON such as {"a": 1} nor a shell's ${NAME}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")


class CommandAdapter(EngineAdapter):
    # The program may be one of the engines that we know. Set their variables too, or it could inherit another
    # key from the environment and refuse ours.
    key_variables = ("ENGINE_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY", "FD_API_KEY")

    def program_name(self, cfg: Config) -> str:
        if not any("{port}" in word for word in cfg.engine_command[1:]):
            raise ConfigError(
                "--engine command needs an --engine-command that makes the server listen on {port}, "
                "like 'my-server --model {model} --host 127.0.0.1 --port {port}'"
            )
        return cfg.engine_bin or cfg.engine_command[0]

    def uses_model(self, cfg: Config) -> bool:
        return "{model}" in " ".join(cfg.engine_command)

    def arguments(self, context: LaunchContext) -> list[str]:
        if context.plan.role != "mixed":
            raise ConfigError(
                "--engine command runs only mixed ranks; for prefill and decode, use vllm or fastdeploy"
            )
        return [_fill_placeholders(word, context) for word in context.cfg.engine_command[1:]]


def _fill_placeholders(word: str, context: LaunchContext) -> str:
    values = {
        "port": format_ports(context.plan.engine_port),
        "rank": str(context.plan.rank),
        "devices": ",".join(context.plan.devices),
        "tp": str(len(context.plan.devices)),
        "model": context.cfg.model,
        "name": context.model_name,
    }
    if unknown := set(_PLACEHOLDER.findall(word)) - values.keys():
        known = ", ".join(f"{{{name}}}" for name in values)
        raise ConfigError(f"--engine-command: {{{min(unknown)}}} stands for nothing; use {known}")
    return _PLACEHOLDER.sub(lambda match: values[match[1]], word)


ADAPTER = CommandAdapter()
