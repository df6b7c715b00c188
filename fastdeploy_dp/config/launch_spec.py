"""What the launcher hands to a child process, as JSON on its standard input."""

from dataclasses import dataclass, replace
from typing import Any

from fastdeploy_dp.config.builtin_options import APPLIED_OPTIONS
from fastdeploy_dp.config.credentials import Credentials
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config


@dataclass(frozen=True)
class RankLaunchSpec:
    protocol: int
    cfg: Config  # its model is a local folder
    plan: RankPlan
    suffix: str  # of the run folder
    model_version: str
    incarnation: int  # part of its sockets' names, so that no message for an earlier process reaches it
    joined: bool  # whether it runs on a worker node, and so takes requests over TCP
    group: tuple[RankPlan, ...]  # its group's ranks on this node, itself among them
    also_on_tcp: bool = False  # whether API servers on this node and on others both send it requests
    weights: str = ""  # the id of those that it starts with
    identity: str = ""  # that the model's files must still have; the launcher read them, maybe long ago
    kv_file: int | None = None  # the descriptor of its node's, if it has a launcher and the built-in engine


@dataclass(frozen=True)
class ApiServerLaunchSpec:
    protocol: int
    suffix: str  # of the run folder
    row: int  # its part of the shared counters
    rows: int
    listener_fd: int
    own_rank: int | None  # with one API server per rank, the rank that this one prefers
    rank_listener_fds: tuple[int, ...]  # the sockets at `rank_ports`, by rank
    admin_listener_fd: int | None = None


@dataclass(frozen=True)
class ApiSettings:
    """What `reload` can change in a running API server. The launcher sends it ahead of each membership."""

    cfg: Config
    models: dict[int, Config]  # by the model's key
    credentials: Credentials


def without_engine_settings(cfg: Config) -> Config:
    """For a process that runs no engine, and need not know the engine's secrets."""
    options = applied_options(cfg)
    return replace(cfg, engine_options=options, engine_args=(), engine_env={}, engine_api_key=None, models=())


def applied_options(cfg: Config) -> dict[str, Any]:
    """Those of `engine_options` that our own processes act on."""
    applied = () if cfg.is_external else APPLIED_OPTIONS
    return {name: value for name, value in cfg.engine_options.items() if name in applied}
