"""Whether a model's experts are spread over its ranks, and which of them have a copy at the moment."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, filterfalse, groupby

from msgspec import structs

from fastdeploy_dp.checkpoint.model_spec import ModelSpec
from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.ipc.control import Member
from fastdeploy_dp.ipc.experts import ExpertPeer, ExpertSet, ExpertShare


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


def holders(experts: ExpertSet, members: Iterable[Member]) -> Iterator[tuple[Member, ExpertShare]]:
    """The ranks that answer calls for this version now. That includes those that warm up or drain."""
    for member in members:
        share = member.experts
        if share and member.id and member.expert_endpoint and share.of.version == experts.version:
            yield member, share


def copies(experts: ExpertSet, members: Iterable[Member]) -> list[int]:
    """How many ranks answer for each expert."""
    counts = Counter(expert for _, share in holders(experts, members) for expert in share.ids)
    return [counts[expert] for expert in range(experts.total)]


def fullest_set(members: Sequence[Member]) -> tuple[ExpertSet, list[int]] | None:
    """One model's experts and their copies. During a change of weights, the set that is more complete."""
    sets = {experts: copies(experts, members) for experts in {m.experts.of for m in members if m.experts}}
    return max(sets.items(), key=lambda pair: (min(pair[1]), sum(pair[1]), pair[0].version), default=None)


def missing(experts: ExpertSet, members: Iterable[Member]) -> list[int]:
    return [expert for expert, count in enumerate(copies(experts, members)) if not count]


def lost_without(leaving: Collection[Member], members: Iterable[Member]) -> set[int]:
    """The experts of which these ranks have the last copies. A copy that is about to go does not count."""
    gone = {member.id for member in leaving}
    staying = [member for member in members if member.id not in gone and not member.experts_are_leaving]
    lost: set[int] = set()
    for experts in {member.experts.of for member in leaving if member.experts}:
        held = {expert for _, share in holders(experts, leaving) for expert in share.ids}
        lost |= held.intersection(missing(experts, staying))
    return lost


def with_expert_states(members: Iterable[Member], everyone: Sequence[Member]) -> list[Member]:
    """A rank needs every expert. It waits while one has no copy, and drains along with an expert's last."""

    @cache
    def shortages(experts: ExpertSet) -> tuple[list[int], list[int]]:
        return missing(experts, everyone), missing(
            experts, (m for m in everyone if not m.experts_are_leaving)
        )

    def adjusted(member: Member) -> Member:
        if not (member.experts and member.announcement):
            return member
        absent, leaving = shortages(member.experts.of)
        if absent:
            return as_waiting(member, f"waiting for {name_experts(absent)}")
        return structs.replace(member, state="draining") if leaving else member

    return [adjusted(member) for member in members]


def as_waiting(member: Member, phase: str) -> Member:
    """Without an announcement, API servers take its requests back and hold them, and do not blame them."""
    return structs.replace(member, state="waiting", announcement=None, phase=phase)


def peers_of(member: Member, everyone: Iterable[Member]) -> list[ExpertPeer]:
    """The ranks that it may call, best first: those on its node, then those with its role.

    Among equals it prefers the ranks that follow its own number, which spreads the calls evenly.
    """
    assert member.experts and member.id
    node = member.id.node

    def is_local(other: Member) -> bool:
        return other.id is not None and other.id.node == node

    def preference(other: Member) -> tuple[int, ...]:
        return not is_local(other), other.role != member.role, other.rank <= member.rank, other.rank

    return [
        ExpertPeer(other.rank, share, other.expert_endpoint, is_local(other))
        for other, share in holders(member.experts.of, sorted(everyone, key=preference))
        if other.expert_endpoint and other.id != member.id
    ]
