"""Which experts are available, according to a list of members."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache

from msgspec.structs import replace

from fastdeploy_dp.experts.placement import name_experts
from fastdeploy_dp.ipc.control import Member
from fastdeploy_dp.ipc.experts import ExpertPeer, ExpertSet, ExpertShare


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
        return replace(member, state="draining") if leaving else member

    return [adjusted(member) for member in members]


def as_waiting(member: Member, phase: str) -> Member:
    """Without an announcement, API servers take its requests back and hold them, and do not blame them."""
    return replace(member, state="waiting", announcement=None, phase=phase)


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
