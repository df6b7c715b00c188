"""A release: a fetched model, with the settings that ranks run it under."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.for_engine import local_model
from fastdeploy_dp.checkpoint.generation_config import recommended_sampling
from fastdeploy_dp.checkpoint.identity import files_identity, model_identity
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.config.builtin_options import builtin_options
from fastdeploy_dp.config.launch_spec import applied_options
from fastdeploy_dp.config.plan import Plan, RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.experts.placement import check_layout, held_by, spread_experts
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.launch.command_line import preview_commands
from fastdeploy_dp.external.launch.ports import Reservations
from fastdeploy_dp.external.launch.prepare import with_free_ports, with_resolved_paths
from fastdeploy_dp.host.memory import with_cache_sizes
from fastdeploy_dp.host.paddle_build import check_paddle
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE
from fastdeploy_dp.ipc.experts import ExpertSet
from fastdeploy_dp.known_engines import BUILTIN_ENGINE


class Release(Struct, frozen=True, tag=True):
    asked: Config  # as the user gave it
    rank_cfg: Config  # with nothing left to resolve, so that a restarted rank runs exactly the same
    folder: str
    version: str  # an answer can move between any two ranks of the same version
    experts: ExpertSet | None = None  # if the built-in engine spreads them over the ranks

    def with_free_ports(self, group: tuple[RankPlan, ...], claims: Reservations) -> tuple[RankPlan, ...]:
        """The plans for one start of a group. Its ports are reserved until `claims` is closed."""
        return with_free_ports(self.rank_cfg, list(group), claims) if self.rank_cfg.is_external else group


def check_engine(cfg: Config, plan: Plan) -> None:
    """Finds what is wrong before anything is downloaded or started. Raises ConfigError or StartupError."""
    if not cfg.is_external:
        check_paddle()
        builtin_options(cfg)
        local_folder(cfg.model)
    elif not cfg.attach:
        preview_commands(cfg, plan)
        ENGINE_ADAPTERS[cfg.engine].find_program(cfg)
        local_model(cfg.engine, cfg.model)


def make_release(cfg: Config, folder: Path, plan: Plan, free_memory: int) -> Release:
    """Raises StartupError if the ranks would not fit in memory, or ConfigError."""
    if not plan.ranks:  # a ServerPool's head needs the model only for its tokenizer
        return Release(cfg, cfg, str(folder), "")
    if cfg.is_external:
        check_engine(cfg, plan)  # a rolling restart may have changed the program or its arguments
        rank_cfg = replace(with_resolved_paths(cfg, folder), api_key=None)
        return Release(
            cfg, rank_cfg, str(folder), _version(files_identity(folder, cfg.model), rank_cfg, plan)
        )
    if cfg.generation_config == "auto":
        recommended_sampling(folder)  # a bad file must fail here, and not in each API server
    rank_cfg = replace(cfg, model=str(folder), api_key=None, engine_options=applied_options(cfg))
    spec, identity, held = read_spec(folder), model_identity(folder), None
    if experts := spread_experts(cfg, plan.ranks[0], spec, identity):
        check_layout(experts, plan.ranks)
        held = len(held_by(experts, plan.ranks))
    rank_cfg = with_cache_sizes(
        rank_cfg, folder, plan.ranks[0].device, len(plan.ranks), free_memory, (), held
    )
    if rank_cfg.kv_cache_tokens and not cfg.max_model_len:
        capacity = rank_cfg.kv_cache_tokens // BLOCK_SIZE * BLOCK_SIZE
        rank_cfg = replace(rank_cfg, max_model_len=min(spec.max_positions, capacity))
    return Release(cfg, rank_cfg, str(folder), _version(identity, rank_cfg, plan), experts)


def _version(identity: str, cfg: Config, plan: Plan) -> str:
    # The length is part of it, since a stream cannot move to a rank that it does not fit.
    parts = (
        identity,
        cfg.engine != BUILTIN_ENGINE and cfg.engine,
        # If the engine downloads the model itself, we know only its name and revision.
        cfg.revision != "main" and not Path(cfg.model).is_absolute() and cfg.revision,
        cfg.quantization,
        cfg.max_model_len or "auto",
        plan.ranks[0].model,  # two entries of `models` may have the same weights
    )
    return "-".join(str(part) for part in parts if part)


def resize_release(
    release: Release, device: str, added: int, running: Sequence[Config], free_memory: int
) -> Release:
    """The release for `added` more ranks, whose caches must fit beside those of the `running` ones."""
    if release.rank_cfg.is_external:
        return release
    sizes = {name: getattr(release.asked, name) for name in ("kv_cache_tokens", "host_cache_tokens")}
    unsized = replace(release.rank_cfg, **sizes)
    rank_cfg = with_cache_sizes(unsized, Path(release.folder), device, added, free_memory, running)
    return Release(release.asked, rank_cfg, release.folder, release.version, release.experts)
