"""The input from which an engine adapter builds one rank's command line."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config, RoleConfig


@dataclass(frozen=True)
class LaunchContext:
    cfg: Config
    plan: RankPlan
    group: tuple[RankPlan, ...]  # the ranks of its group that are on this node, including this one
    environ: Mapping[str, str]  # the environment that the engine inherits
    api_key: str  # the key that the engine must require of its rank
    scratch: Path  # a folder that is removed when the engine ends

    @property
    def model_name(self) -> str:
        """The name under which the engine must serve the model."""
        return self.cfg.served_model_name or self.cfg.model

    @property
    def shares_experts(self) -> bool:
        """Whether the group's engines are data-parallel ranks that compute together."""
        return self.cfg.spreads_experts and self.plan.group_size > self.plan.nodes

    @property
    def spans_nodes(self) -> bool:
        """Whether the engine computes together with engines on other nodes."""
        return self.plan.nodes > 1 or (self.shares_experts and len(self.group) < self.plan.group_size)

    @property
    def tp(self) -> int:
        """The devices of each pipeline stage, on all nodes."""
        return len(self.plan.devices) * self.plan.nodes // self.cfg.pp

    @property
    def user_args(self) -> tuple[str, ...]:
        return self.cfg.engine_args + self._role.engine_args

    @property
    def user_env(self) -> dict[str, str]:
        return self.cfg.engine_env | self._role.engine_env

    @property
    def _role(self) -> RoleConfig:
        return {"prefill": self.cfg.prefill, "decode": self.cfg.decode}.get(self.plan.role) or RoleConfig()
