"""What an engine is told of its place in the deployment, and the process that comes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config, RoleConfig


@dataclass(frozen=True)
class Slot:
    cfg: Config
    plan: RankPlan
    group: tuple[RankPlan, ...]  # its group's ranks on this node, itself among them
    environ: Mapping[str, str]  # what it would inherit
    key: str
    scratch: Path  # a folder that goes when the engine does
    router_port: int | None = None  # at which the rank takes the engine's registration

    @property
    def name(self) -> str:
        return self.cfg.served_model_name or self.cfg.model

    @property
    def is_coupled(self) -> bool:
        """Whether the group's engines compute together, and not merely restart together."""
        return self.cfg.enable_expert_parallel and self.plan.group_size > 1

    @property
    def spans_nodes(self) -> bool:
        return self.is_coupled and len(self.group) < self.plan.group_size

    @property
    def user_args(self) -> tuple[str, ...]:
        return self.cfg.engine_args + self._role.engine_args

    @property
    def user_env(self) -> dict[str, str]:
        return self.cfg.engine_env | self._role.engine_env

    @property
    def _role(self) -> RoleConfig:
        return {"prefill": self.cfg.prefill, "decode": self.cfg.decode}.get(self.plan.role) or RoleConfig()


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]  # added to what is inherited
    unset: list[str]
    files: dict[Path, str] = field(default_factory=dict)  # to write first


def shown(*ports: int | None) -> str:
    """A comma list. Only a dry run has ports that are not chosen yet."""
    return ",".join(str(port or "auto") for port in ports)
