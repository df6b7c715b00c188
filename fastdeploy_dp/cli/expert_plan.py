"""The experts' shares for `--dry-run`. They are known only if the model's config is on disk."""

from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_dp.checkpoint.download import local_folder
from fastdeploy_dp.checkpoint.model_spec import ModelSpec, read_spec
from fastdeploy_dp.config.plan import Plan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.experts.placement import (
    check_layout,
    in_own_groups,
    may_spread_experts,
    share_of,
    spread_experts,
)


@dataclass(frozen=True)
class ExpertPlan:
    plan: Plan  # of one model, with the groups that it will have
    shares: dict[int, list[int]]  # by rank; empty unless the experts are known to be spread
    note: str | None = None


def plan_experts(cfg: Config, plan: Plan, key: int) -> ExpertPlan:
    """For the model with this key. Raises ConfigError for a layout that cannot work."""
    own = plan.of_model(key)
    if not (own.ranks and may_spread_experts(cfg, own.ranks[0])):
        return ExpertPlan(own, {})
    if not (spec := _spec_on_disk(cfg)):
        note = "If the model has experts, each rank holds a share and is a group of its own."
        return ExpertPlan(own, {}, f"{note} The shares are shown once its config.json is on disk.")
    if not (experts := spread_experts(cfg, own.ranks[0], spec, identity="")):
        return ExpertPlan(own, {}, "The model has no experts, so each rank holds all of it.")
    check_layout(experts, own.ranks)
    ranks = in_own_groups(own.ranks, {rank.group for rank in plan.ranks if rank.model != key})
    note = f"Each layer has {experts.total} experts, with --expert-replicas {experts.replicas}."
    shares = {rank.rank: share_of(experts, rank).ids for rank in ranks}
    return ExpertPlan(replace(own, ranks=tuple(ranks)), shares, note)


def _spec_on_disk(cfg: Config) -> ModelSpec | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        if not (folder := local_folder(cfg.model)):
            cached = try_to_load_from_cache(cfg.model, "config.json", revision=cfg.revision)
            folder = Path(cached).parent if isinstance(cached, str) else None
    except (ConfigError, ValueError):  # a dry run needs no model, so not even a valid name
        return None
    return read_spec(folder) if folder and (folder / "config.json").exists() else None
