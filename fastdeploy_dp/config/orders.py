"""What the launcher hands to a child as it starts it."""

from dataclasses import dataclass, replace

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config


@dataclass(frozen=True)
class RankOrders:
    cfg: Config  # its model is a local folder
    plan: RankPlan
    suffix: str
    model_version: str
    epoch: int  # differs for each start, so that nothing meant for a dead process reaches its successor
    joined: bool  # whether its API servers are another launcher's
    group: tuple[RankPlan, ...]  # its group's ranks on this node, itself among them


@dataclass(frozen=True)
class ApiServerOrders:
    cfg: Config
    suffix: str
    index: int
    servers: int
    listener_fd: int
    own_rank: int | None
    rank_listener_fds: tuple[int, ...]  # by rank


def without_engine_settings(cfg: Config) -> Config:
    """For a process that runs no engine, and need not know its secrets."""
    return replace(cfg, engine_options={}, engine_args=(), engine_env={}, engine_api_key=None)
