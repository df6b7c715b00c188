"""What a start tells a user who may expect something else, such as their engine's own defaults."""

import shlex
from collections.abc import Collection, Iterator

from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine


def differences_from_engine(cfg: Config, plan: Plan, given: Collection[str]) -> Iterator[str]:
    """For a line that was written for the engine itself. `given` names the settings that the user gave."""
    adapter = ENGINE_ADAPTERS.get(cfg.engine)
    if not adapter or not adapter.is_container_default or cfg.attach:
        return
    title = adapter.title
    if "host" not in given and cfg.host == Config.host and not (cfg.node_rank and not cfg.serve_api):
        yield f"we listen only on {cfg.host}; to listen on all interfaces as {title} does, add --host 0.0.0.0"
    if "model" not in given and cfg.model == Config.model and not cfg.models:
        yield f"no model was named, so this serves {cfg.model}; name yours first, as in `serve MODEL`"
    yield from adapter.differences(cfg, plan)


def multiplied(cfg: Config, plan: Plan, given: Collection[str]) -> Iterator[str]:
    """An engine's own file or line describes one server."""
    count = len(plan.ranks)
    is_auto = cfg.dp == "auto" and not (cfg.ports or {"dp", "attach", "prefill", "models"} & set(given))
    if cfg.is_external and count > 1 and is_auto:
        yield f"these settings name no dp, so --dp auto runs {count} copies of them; for one, add --dp 1"


def command_for_gpus(cfg: Config, host: Host, command: str, argv: list[str]) -> str | None:
    """The same line with an engine that can use the GPUs, if the built-in engine would leave them idle."""
    if cfg.is_external or cfg.models or cfg.device == "cpu" or not host.accelerators or host.paddle_has_gpu:
        return None
    engine = installed_engine()
    end = argv.index("--") if "--" in argv else len(argv)
    words = [*command.split(), *argv[:end], "--engine", engine or "vllm", *argv[end:]]
    return (
        f"to use the GPUs, run: {'' if engine else 'pip install vllm && '}{shlex.join(masked_command(words))}"
    )
