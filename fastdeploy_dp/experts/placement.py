"""Decides whether a model's experts are spread over its ranks. `ExpertShare.ids` says which go where."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import count, filterfalse, groupby

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.ipc.experts import ExpertSet, ExpertShare


def may_spread_experts(cfg: Config, plan: RankPlan) -> bool:
    """Whether they are spread, provided that the model has any. All of a model's ranks get one answer."""
    return cfg.enable_expert_parallel and not cfg.is_external and bool(plan.group_size > 1 or cfg.prefill)


def spread_experts(cfg: Config, plan: RankPlan, spec: ModelSpec, identity: str) -> ExpertSet | None:
    """None if every rank holds the whole model. `identity` names the weights."""
    if not (spec.experts and may_spread_experts(cfg, plan)):
        return None
    version = f"{identity}-{(cfg.quantization or 'exact').lower()}-{plan.model}"
    return ExpertSet(version, spec.experts.count, cfg.expert_replicas)


def check_layout(experts: ExpertSet, plans: Sequence[RankPlan]) -> None:
    """Raises ConfigError."""
    ranks = max(plan.group_size for plan in plans)
    if plans[0].device != "cpu":
        raise ConfigError(
            "the built-in engine spreads experts over CPU ranks only; pass --device cpu, "
            "drop --enable-expert-parallel, or use --engine vllm"
        )
    # A lone prefill or decode rank holds everything, whatever the other role needs.
    if 1 < ranks < experts.replicas:
        raise ConfigError(
            f"--expert-replicas {experts.replicas} needs as many ranks, but the experts are spread over "
            f"{ranks}; lower it, or raise --dp or --group-size"
        )
    if ranks > experts.total * experts.replicas:
        raise ConfigError(
            f"{experts.total} experts with --expert-replicas {experts.replicas} leave some of {ranks} ranks "
            "without one; raise it, or set a smaller --group-size"
        )


def share_of(experts: ExpertSet, plan: RankPlan) -> ExpertShare:
    return ExpertShare(experts, plan.group_rank, plan.group_size)


def expert_port(cfg: Config, plan: RankPlan) -> int | None:
    """None for a free one. Raises ConfigError."""
    port = cfg.expert_port and cfg.expert_port + plan.local_rank
    if port and port > 65535:
        raise ConfigError(
            f"--expert-port: adding 1 per rank reaches {port}, above 65535; start at a lower port"
        )
    return port


def held_by(experts: ExpertSet, plans: Iterable[RankPlan]) -> set[int]:
    return {expert for plan in plans for expert in share_of(experts, plan).ids}


def in_own_groups(plans: Iterable[RankPlan], taken: Collection[int] = ()) -> list[RankPlan]:
    """Lets each rank restart by itself. Its group takes its number, unless that is `taken`.

    The plan cannot do this, since it is made before the model is fetched. `group_rank` and `group_size`
    stay, and go on giving the rank's share.
    """
    used, regrouped = set(taken), []
    for plan in plans:
        regrouped.append(replace(plan, group=next(filterfalse(used.__contains__, count(plan.rank)))))
        used.add(regrouped[-1].group)
    return regrouped


def as_ranges(ids: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def name_experts(ids: Collection[int]) -> str:
    return f"expert{'s' * (len(ids) > 1)} {as_ranges(ids)}"
