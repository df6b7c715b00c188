"""Builds the exact command and environment with which a rank starts its engine."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from fastdeploy_dp.config.devices import device_variable
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError, Problems
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.launch.arguments import as_arguments, split_flags
from fastdeploy_dp.external.launch.context import LaunchContext
from fastdeploy_dp.external.options.rules import Applied, EngineOptions, Refused


@dataclass(frozen=True)
class EngineCommand:
    command: list[str]
    env: dict[str, str]  # variables to add to the inherited environment
    unset: list[str]  # variables to remove from it
    files: dict[Path, str] = field(default_factory=dict)  # to write before the engine starts


def build_command(context: LaunchContext) -> EngineCommand:
    """Raises ConfigError if the engine cannot run this layout, or if the user's arguments contradict it."""
    adapter = adapter_for(context.cfg)
    program = adapter.program_name(context.cfg)
    planned_args = adapter.arguments(context)
    user_args = [*as_arguments(adapter.user_options(context)), *context.user_args]
    _refuse_contradictions(planned_args, context.user_args, adapter.options)
    if clash := context.user_env.keys() & {"CUDA_VISIBLE_DEVICES", device_variable(context.environ)}:
        raise ConfigError(f"engine_env: {min(clash)} contradicts the plan; drop it and use --device-ids")
    env = {
        **_device_variables(context),
        **adapter.variables(context),
        **_search_path(program, context),
        **context.user_env,
        **dict.fromkeys(adapter.key_variables, context.api_key),
    }
    unset = sorted(filter(adapter.unwanted_variables.fullmatch, context.environ.keys() - env.keys()))
    return EngineCommand([program, *planned_args, *user_args], env, unset, adapter.files(context))


def _refuse_contradictions(planned: list[str], given: tuple[str, ...], engine: EngineOptions) -> None:
    """For arguments that could not become our settings, as in a role's section or a rolling restart."""
    ours, problems = {engine.name_of(each): each.value for each in split_flags(planned)}, Problems()
    for each in split_flags(given):
        rule = engine.rules.get(name := engine.name_of(each))
        if isinstance(rule, Refused):
            problems.add(f"{each.spelling} cannot be used here; {rule.remedy}")
        elif isinstance(rule, Applied) and ours.get(name) != each.value:
            problems.add(
                f"the engine's argument {each.spelling} contradicts the plan; "
                f"drop it and use our {flag(rule.setting)}"
            )
    problems.raise_any()


def preview_commands(cfg: Config, plan: Plan) -> list[EngineCommand]:
    """Each rank's command, with placeholders for what is only chosen at a real start. Raises ConfigError."""
    groups = {rank.group: tuple(r for r in plan.ranks if r.group == rank.group) for rank in plan.ranks}
    return [
        build_command(LaunchContext(cfg, rank, groups[rank.group], os.environ, "KEY", Path("SCRATCH")))
        for rank in plan.ranks
    ]


def _device_variables(context: LaunchContext) -> dict[str, str]:
    devices = context.plan.devices
    if context.plan.device == "cpu":
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(len(devices)))
        return {"CUDA_VISIBLE_DEVICES": "", **threads}
    visible = dict.fromkeys(["CUDA_VISIBLE_DEVICES", device_variable(context.environ)], ",".join(devices))
    # Make CUDA number the GPUs as nvidia-smi does, by bus. By default it puts the fastest first.
    return visible | {"CUDA_DEVICE_ORDER": context.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}


def _search_path(program: str, context: LaunchContext) -> dict[str, str]:
    """Puts the program's folder on PATH, so that it finds the compilers of its own virtual environment."""
    folder, path = os.path.dirname(program), context.environ.get("PATH", os.defpath)
    return {"PATH": folder + os.pathsep + path} if folder and folder not in path.split(os.pathsep) else {}
