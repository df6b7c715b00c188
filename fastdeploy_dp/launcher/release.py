"""A fetched model with the settings that ranks run it under."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.identity import model_identity
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError, StartupError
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

    def for_one_life(self, group: list[RankPlan]) -> tuple[RankPlan, ...]:
        """The plans with which a group's ranks start."""
        return tuple(group)


def check_engine(cfg: Config, plan: Plan) -> None:
    """What can be found wrong before anything starts. Raises ConfigError or StartupError."""
    check_paddle()
    local_folder(cfg.model)


def make_release(cfg: Config, folder: Path, plan: Plan, free_memory: int) -> Release:
    """Raises StartupError if the ranks would not fit in memory, or ConfigError."""
    rank_cfg = replace(cfg, model=str(folder), api_key=None, engine_options={})
    rank_cfg = with_cache_sizes(rank_cfg, folder, plan.ranks[0].device, len(plan.ranks), free_memory)
    if rank_cfg.kv_cache_tokens and not cfg.max_model_len:
        capacity = rank_cfg.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE
        rank_cfg = replace(rank_cfg, max_model_len=min(read_spec(folder).max_positions, capacity))
    # The length is part of the version, since a stream cannot move to a rank that it does not fit.
    parts = model_identity(folder), cfg.quantization, rank_cfg.max_model_len or "auto"
    return Release(cfg, rank_cfg, folder, "-".join(str(part) for part in parts if part))


def resized(release: Release, plan: Plan, free_memory: int) -> Release:
    """The same release, with memory shared out among another number of ranks."""
    same_length = replace(release.asked, max_model_len=release.rank_cfg.max_model_len)
    return replace(release, rank_cfg=make_release(same_length, release.folder, plan, free_memory).rank_cfg)


async def fetch(node: Node, cfg: Config) -> Path:
    """Takes as long as the download does; the hub client has its own timeouts for a dead connection."""
    node.log.write(f"fetching {cfg.model}")
    lines: list[bytes] = []
    child = node.spawn(
        "fastdeploy_dp.checkpoint", json.dumps([cfg.model, cfg.revision]).encode(), lines.append, log=None
    )
    try:
        await node.until(lambda: child.gone)
    finally:
        await child.stop(grace=0)
    if not lines:
        raise StartupError(f"the process fetching {cfg.model} {child.ending}; start again to resume")
    code, text = json.loads(lines[0])
    if code:
        raise (ConfigError if code == ConfigError.exit_code else StartupError)(text)
    return Path(text)
