"""What a start tells a user who may expect something else, such as their engine's own defaults."""

import shlex
from collections.abc import Collection, Iterator
from itertools import chain

from fastdeploy_dp.cli.launch_line import LaunchLine
from fastdeploy_dp.config.devices import Host
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.secrecy import masked_command
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS, installed_engine
from fastdeploy_dp.external.launch.arguments import split_flags


def differences_from_engine(cfg: Config, plan: Plan, line: LaunchLine) -> Iterator[str]:
    """For users who know the engine alone."""
    adapter = ENGINE_ADAPTERS.get(cfg.engine)
    if not adapter or not adapter.is_container_default or cfg.attach:
        return
    if (
        "host" not in line.given_settings
        and cfg.host == Config.host
        and not (cfg.node_rank and not cfg.serve_api)
    ):
        yield (
            f"we listen only on {cfg.host}; to listen on all interfaces as {adapter.title} does, "
            f"{'' if cfg.api_key or cfg.api_key_file else 'set FD_DP_API_KEY and '}add --host 0.0.0.0"
        )
    if line.is_for_engine:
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
    kept = (
        each.words[2 - ("=" in each.words[0]) :] if each.spelling == "--engine" else each.words
        for each in split_flags(argv[:end])
    )
    words = [*command.split(), *chain(*kept), "--engine", engine or "vllm", *argv[end:]]
    return (
        f"to use the GPUs, run: {'' if engine else 'pip install vllm && '}{shlex.join(masked_command(words))}"
    )
