"""Settles how a rank starts its engine: the paths of model and program, the ports and the command."""

import os
import random
import socket
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fastdeploy_dp.config.plan import Plan, RankPlan, device_variable
from fastdeploy_dp.config.settings import Config, flag
from fastdeploy_dp.errors import ConfigError, Problems, StartupError
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.engines.base import Launch, LaunchContext
from fastdeploy_dp.external.options import Applied, EngineOptions, Refused, as_arguments, split_flags

DEFAULT_PORTS = 20_000, 31_999
MAX_PORT_TRIES = 2000


def needs_model(cfg: Config) -> bool:
    """Whether we must fetch the model. Attached servers, and some commands, have their own."""
    return not cfg.attach and adapter_for(cfg).uses_model(cfg)


def with_resolved_paths(cfg: Config, model: Path) -> Config:
    """The settings with the absolute paths of the program and of the fetched model. Raises ConfigError.

    If `model` is a relative path, the engine must find the model by itself, so `cfg.model` is kept.
    """
    if cfg.attach:
        return cfg
    adapter = adapter_for(cfg)
    return replace(
        cfg,
        model=str(model) if model.is_absolute() else cfg.model,
        served_model_name=cfg.served_model_name or cfg.model,
        engine_bin=adapter.find_program(cfg),
        engine_options=adapter.model_options(cfg, model) | cfg.engine_options,
    )


class Reservations(list[socket.socket]):
    """Ports that stay reserved until these sockets are closed, here and in any child that inherits them.

    An engine may bind its ports minutes after they were chosen, and nothing else must take them meanwhile.
    The default range lies below the one from which the kernel picks ports. Against other launchers, we bind
    an abstract Unix socket that is named after the port. The kernel frees that name when the rank has gone.
    """

    def add(
        self, ports: range, unique_name: Callable[[int], str] | None = None, seed: int | None = None
    ) -> int:
        """Reserves a free one of `ports`. Raises StartupError if it finds none.

        If the engine derives some other machine-wide resource from the port, `unique_name(port)` must name
        that resource. It is then reserved too. The same `seed` gives the same port, unless that is taken.
        """
        for port in random.Random(seed).sample(ports, min(MAX_PORT_TRIES, len(ports))):
            names = [f"port-{port}", *([unique_name(port)] if unique_name else [])]
            with closing(Reservations()) as held, socket.socket() as trial:
                # The connections of the port's previous engine may still be in TIME_WAIT.
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, seed is not None)
                try:
                    trial.bind(("", port))
                    for name in names:
                        held.append(socket.socket(socket.AF_UNIX))
                        held[-1].bind(f"\0fastdeploy-dp-{name}")
                except OSError:
                    continue
                self.extend(held)
                held.clear()
                return port
        raise StartupError(
            f"no port from {ports[0]} to {ports[-1]} is free for an engine; change --engine-ports"
        )

    def close(self) -> None:
        while self:
            self.pop().close()


def with_free_ports(cfg: Config, group: list[RankPlan], reservations: Reservations) -> tuple[RankPlan, ...]:
    """The plans for one start of a group, with a free port wherever the user named none."""
    if cfg.attach:
        return tuple(group)
    first, last = cfg.engine_ports or DEFAULT_PORTS
    reserve = partial(reservations.add, range(first, last + 1))
    plans = [adapter_for(cfg).with_extra_ports(plan, reserve) for plan in group]
    group_port = reserve() if len(group) > 1 else None
    return tuple(replace(plan, engine_port=reserve(), group_port=group_port) for plan in plans)


@dataclass(frozen=True)
class EngineCommand:
    command: list[str]
    env: dict[str, str]  # variables to add to the inherited environment
    unset: list[str]  # variables to remove from it
    files: dict[Path, str] = field(default_factory=dict)  # to write before the engine starts


def build_command(context: LaunchContext, launch: Launch) -> EngineCommand:
    """Adds the user's arguments and variables. Raises ConfigError if they contradict the plan."""
    adapter = adapter_for(context.cfg)
    program = adapter.program_name(context.cfg)
    user_args = [*as_arguments(launch.user_options), *context.user_args]
    _refuse_contradictions(launch.arguments, context.user_args, adapter.options)
    if clash := context.user_env.keys() & {"CUDA_VISIBLE_DEVICES", device_variable(context.environ)}:
        raise ConfigError(f"engine_env: {min(clash)} contradicts the plan; drop it and use --device-ids")
    env = {
        **_device_variables(context),
        **launch.variables,
        **_search_path(program, context),
        **context.user_env,
        **dict.fromkeys(adapter.key_variables, context.api_key),
    }
    unset = sorted(filter(adapter.unwanted_variables.fullmatch, context.environ.keys() - env.keys()))
    return EngineCommand([program, *launch.arguments, *user_args], env, unset, launch.files)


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
    contexts = (
        LaunchContext(cfg, r, groups[r.group], os.environ, "KEY", Path("SCRATCH")) for r in plan.ranks
    )
    return [build_command(context, adapter_for(cfg).launch(context)) for context in contexts]


def _device_variables(context: LaunchContext) -> dict[str, str]:
    devices = context.plan.devices
    if context.plan.device == "cpu":
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(len(devices)))
        return {"CUDA_VISIBLE_DEVICES": "", **threads}
    # Make CUDA number the GPUs as nvidia-smi does, by bus. By default it puts the fastest first.
    return context.showing(devices) | context.inherited_or(CUDA_DEVICE_ORDER="PCI_BUS_ID")


def _search_path(program: str, context: LaunchContext) -> dict[str, str]:
    """Puts the program's folder on PATH, so that it finds the compilers of its own virtual environment."""
    folder, path = os.path.dirname(program), context.environ.get("PATH", os.defpath)
    return {"PATH": folder + os.pathsep + path} if folder and folder not in path.split(os.pathsep) else {}
