"""A fetched model with the settings that ranks run it under."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.for_engine import local_model
from fastdeploy_dp.checkpoint.identity import files_identity, model_identity
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError, error_from
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.launch.command_line import preview_commands
from fastdeploy_dp.external.launch.prepare import needs_model, with_free_ports, with_resolved_paths
from fastdeploy_dp.host.memory import with_cache_sizes
from fastdeploy_dp.host.paddle_build import check_paddle
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.launcher.node import Node


@dataclass(frozen=True)
class Release:
    asked: Config  # as the user gave it
    rank_cfg: Config  # with nothing left to resolve, so that a restart runs exactly the same
    folder: Path
    version: str

    @property
    def name(self) -> str:
        return self.asked.served_model_name or self.asked.model

    def for_one_life(self, group: list[RankPlan], claims: ExitStack) -> tuple[RankPlan, ...]:
        """The plans with which a group's ranks start. Its ports are kept for it until `claims` closes."""
        return with_free_ports(self.rank_cfg, group, claims) if self.rank_cfg.is_external else tuple(group)


def check_engine(cfg: Config, plan: Plan) -> None:
    """What can be found wrong before anything starts. Raises ConfigError or StartupError."""
    if not cfg.is_external:
        check_paddle()
        local_folder(cfg.model)
    elif not cfg.attach:
        preview_commands(cfg, plan)
        ENGINE_ADAPTERS[cfg.engine].find_program(cfg)
        local_model(cfg.engine, cfg.model)


def make_release(cfg: Config, folder: Path, plan: Plan, free_memory: int) -> Release:
    """Raises StartupError if the ranks would not fit in memory, or ConfigError."""
    if cfg.is_external:
        check_engine(cfg, plan)  # a rolling restart may have changed the program or its arguments
        rank_cfg = replace(with_resolved_paths(cfg, folder), api_key=None)
        return Release(cfg, rank_cfg, folder, _version(files_identity(folder, cfg.model), rank_cfg))
    rank_cfg = replace(cfg, model=str(folder), api_key=None, engine_options={})
    rank_cfg = with_cache_sizes(rank_cfg, folder, plan.ranks[0].device, len(plan.ranks), free_memory)
    if rank_cfg.kv_cache_tokens and not cfg.max_model_len:
        capacity = rank_cfg.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE
        rank_cfg = replace(rank_cfg, max_model_len=min(read_spec(folder).max_positions, capacity))
    return Release(cfg, rank_cfg, folder, _version(model_identity(folder), rank_cfg))


def _version(identity: str, cfg: Config) -> str:
    # The length is part of it, since a stream cannot move to a rank that it does not fit.
    parts = identity, cfg.engine != "paddle" and cfg.engine, cfg.quantization, cfg.max_model_len or "auto"
    return "-".join(str(part) for part in parts if part)


def resized(release: Release, plan: Plan, free_memory: int) -> Release:
    """The same release, with memory shared out among another number of ranks."""
    same_length = replace(release.asked, max_model_len=release.rank_cfg.max_model_len)
    return replace(release, rank_cfg=make_release(same_length, release.folder, plan, free_memory).rank_cfg)


async def fetch(node: Node, cfg: Config) -> Path:
    """Takes as long as the download does; the hub client has its own timeouts for a dead connection."""
    if not needs_model(cfg):
        return Path()
    node.log.write(f"fetching {cfg.model}")
    lines: list[bytes] = []
    orders = json.dumps([cfg.engine, cfg.model, cfg.revision]).encode()
    child = node.spawn("fastdeploy_dp.checkpoint", orders, lines.append, log=None)
    try:
        await node.until(lambda: child.gone)
    finally:
        await child.stop(grace=0)
    if not lines:
        raise StartupError(f"the process fetching {cfg.model} {child.ending}; start again to resume")
    code, text = json.loads(lines[0])
    if code:
        raise error_from(code, text, StartupError)
    return Path(text)
