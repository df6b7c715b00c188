"""Settles what the user left open, before a rank starts: the paths of model and program, and the ports."""

from dataclasses import replace
from pathlib import Path

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.launch.ports import PortAllocator, Reservations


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


def with_free_ports(cfg: Config, group: list[RankPlan], reservations: Reservations) -> tuple[RankPlan, ...]:
    """The plans for one start of a group, with a free port wherever the user named none.

    The ports stay reserved until `reservations` is closed. Raises StartupError if there are too few.
    """
    if cfg.attach:
        return tuple(group)
    adapter, ports = adapter_for(cfg), PortAllocator(cfg.engine_ports, reservations)
    group_port = ports.reserve() if len(group) > 1 else None

    def with_ports(plan: RankPlan) -> RankPlan:
        plan = replace(plan, engine_port=ports.reserve(), group_port=group_port)
        if plan.role != "mixed":
            plan = replace(plan, pd_comm_port=plan.pd_comm_port or ports.reserve())
        return adapter.with_extra_ports(plan, ports)

    return tuple(map(with_ports, group))
