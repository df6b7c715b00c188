"""Keeps the launcher's own actions from taking away an expert's last copy.

A change of weights goes in two halves. The first ranks load the new experts while the others serve the old
model. Once the new set is whole, the others drain together, and follow.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from fastdeploy_dp.errors import OperationError, StartupError
from fastdeploy_dp.experts.coverage import holders, lost_without, missing
from fastdeploy_dp.experts.placement import name_experts
from fastdeploy_dp.ipc.cluster import Backup
from fastdeploy_dp.ipc.control import Member
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertSet
from fastdeploy_dp.launcher.fleet import Fleet

_COMING_UP = ("starting", "restarting", "waiting")
_SOME_ENDPOINT = ExpertEndpoint("", "", None)  # stands for that of a rank that will have restarted


def last_copies(fleet: Fleet, groups: Collection[int]) -> set[int]:
    """The experts that no rank outside these groups would answer for."""
    return lost_without([m for m in fleet.members if m.group in groups], _reachable(fleet))


def _reachable(fleet: Fleet) -> list[Member]:
    head = fleet.observed.head
    return fleet.members if head and not head.reply.heartbeat else fleet.expert_members


def expert_backup(fleet: Fleet, group: int) -> Backup:
    """Whether requests can be served without this group's experts."""
    if not last_copies(fleet, [group]):
        return "ready"
    old, new = (
        fleet.observed.groups[group].release.experts,
        fleet.desired.groups[group].wanted_release.experts,
    )
    others = [m for m in _reachable(fleet) if m.id and m.model == fleet.desired.groups[group].model]
    if new and new != old and any(member.state == "ready" for member, _ in holders(new, others)):
        return "ready"
    return "starting" if any(member.state in _COMING_UP for member in others) else "none"


def last_copy_error(label: str, experts: Collection[int]) -> str:
    return (
        f"no other rank holds {name_experts(experts)} to cover for {label}, so all requests would have to "
        "wait; bring back the ranks that are down, start with more --expert-replicas, or pass --force"
    )


def check_copies_stay(fleet: Fleet, groups: Collection[int], label: str) -> None:
    if lost := last_copies(fleet, groups):
        raise OperationError(last_copy_error(label, lost))


def check_rollout(fleet: Fleet, order: Sequence[int], new: ExpertSet) -> None:
    """Plays through a restart of these groups in turn. Raises OperationError if it would stop the service."""
    members = _reachable(fleet)
    for group in order:
        leaving = fleet.members_of(group)
        gone = {member.id for member in leaving}
        members = [member for member in members if member.id not in gone]
        is_change = any(member.experts and member.experts.of != new for member in leaving)
        if (lost := lost_without(leaving, members)) and not is_change:
            raise OperationError(last_copy_error(fleet.label(group), lost))
        if lost and missing(new, members):
            raise OperationError(
                "the ranks cannot hold all experts of the old weights and of the new at the same time, so "
                "requests would have to wait; that takes two separate sets of ranks that each hold every "
                "expert, as with --dp 4 --expert-replicas 2. Start the launcher again, or pass --force"
            )
        members += [
            replace(member, experts=replace(member.experts, of=new), expert_endpoint=_SOME_ENDPOINT)
            for member in leaving
            if member.experts
        ]


def waits_for_other_ranks(fleet: Fleet, group: int) -> bool:
    """Whether it has loaded its experts, but cannot be ready before other ranks have loaded theirs."""
    loaded = (m.experts for m in fleet.members_of(group) if m.experts and m.expert_endpoint)
    return any(missing(share.of, fleet.expert_members) for share in loaded)


def has_settled(fleet: Fleet, group: int) -> bool:
    """Whether a group is ready, has failed to start, or waits for the experts of one that has failed."""
    statuses = fleet.observed.groups
    if statuses[group].phase == "ready" or statuses[group].start_failure:
        return True
    fellows = fleet.groups_of(fleet.desired.groups[group].model)
    return (
        waits_for_other_ranks(fleet, group)
        and all(statuses[each].start_failure or waits_for_other_ranks(fleet, each) for each in fellows)
        and any(statuses[each].start_failure for each in fellows)
    )


def is_warming_up(fleet: Fleet, model: int) -> bool:
    """Whether some rank has all the experts that it needs, and is about to be ready."""
    loaded = (m for m in fleet.members if m.id and m.model == model and m.expert_endpoint and m.phase)
    return any(
        m.state in ("starting", "restarting") and not waits_for_other_ranks(fleet, m.group) for m in loaded
    )


def check_experts_can_come(fleet: Fleet, now: float) -> None:
    """While the deployment starts. Raises StartupError if only ranks that are given up hold some expert."""
    release = fleet.desired.model.release
    if fleet.node.is_worker or not (release and release.experts):
        return
    vacancies, limit = fleet.observed.registry.vacancies.values(), fleet.cfg.startup_timeout
    given_up = [vacancy.member for vacancy in vacancies if now - vacancy.last_heard > limit]
    given_up += [member for member in fleet.members if member.state == "failed"]
    ranks = {member.rank for member in given_up}
    others_have_loaded = all(member.expert_endpoint or member.rank in ranks for member in fleet.members)
    if given_up and others_have_loaded and (absent := missing(release.experts, fleet.members)):
        raise StartupError(
            f"no rank holds {name_experts(absent)}: rank {given_up[0].rank} {given_up[0].last_error}"
        )
