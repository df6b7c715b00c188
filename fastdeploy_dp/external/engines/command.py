"""The adapter for any other OpenAI-compatible server, which is started from `--engine-command`."""

import re

from fastdeploy_dp.config.settings import Config, flag, parse_setting
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.base import EngineAdapter, Launch, LaunchContext
from fastdeploy_dp.external.options import Draft, EngineOptions, format_ports

# Matches {port}, but neither JSON such as {"a": 1} nor a shell's ${NAME}.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
# We cannot know the server's flags for these settings, so they reach it only through a placeholder.
_TEMPLATE_SETTINGS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "quantization", "pp")


def _interpret(draft: Draft) -> None:
    template = " ".join(draft["engine_command"])
    for name in _TEMPLATE_SETTINGS:
        if name in draft.settings and f"{{{name}}}" not in template:
            draft.notes.append(f"{flag(name)} does not reach the server; use {{{name}}} in --engine-command")
    # {model} is a folder that we download, and a server would ignore its --revision for that.
    arguments = (*draft["engine_command"], *draft["engine_args"])
    if "{model}" in template and (revision := EngineOptions().given("revision", {}, arguments)):
        draft.settings.setdefault("revision", parse_setting("revision", revision))


class CommandAdapter(EngineAdapter):
    options = EngineOptions(interpret=_interpret)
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

    def launch(self, context: LaunchContext) -> Launch:
        if context.plan.role != "mixed":
            raise ConfigError(
                "--engine command runs only mixed ranks; for prefill and decode, use vllm or fastdeploy"
            )
        arguments = [_fill_placeholders(word, context) for word in context.cfg.engine_command[1:]]
        return Launch(arguments, context.cfg.engine_options)


def _fill_placeholders(word: str, context: LaunchContext) -> str:
    values = {
        "port": format_ports(context.plan.engine_port),
        "rank": str(context.plan.rank),
        "devices": ",".join(context.plan.devices),
        "tp": str(context.tp),
        "model": context.cfg.model,
        "name": context.model_name,
        **{name: str(getattr(context.cfg, name) or "") for name in _TEMPLATE_SETTINGS},
    }
    if unset := [name for name in _TEMPLATE_SETTINGS if f"{{{name}}}" in word and not values[name]]:
        raise ConfigError(f"--engine-command uses {{{unset[0]}}}; give {flag(unset[0])} a value")
    if unknown := set(_PLACEHOLDER.findall(word)) - values.keys():
        known = ", ".join(f"{{{name}}}" for name in values)
        raise ConfigError(f"--engine-command: {{{min(unknown)}}} stands for nothing; use {known}")
    return _PLACEHOLDER.sub(lambda match: values[match[1]], word)


ADAPTER = CommandAdapter()
