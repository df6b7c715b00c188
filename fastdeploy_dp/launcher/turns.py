"""The one rule for planned stops: a group that differs from its spec goes down when others can cover for it.

Rollouts, rollbacks, `restart`, `role`, `disable` and scaling down all end here. A head decides for all nodes.

With expert parallelism, a change of weights goes in two halves. The first ranks load the new experts while
the others serve the old model. Once the new set is whole, the others drain together, and follow.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.experts.placement import holders, lost_without, missing, name_experts
from fastdeploy_dp.ipc.cluster import GroupReport
from fastdeploy_dp.ipc.control import Member, can_answer
from fastdeploy_dp.ipc.experts import ExpertEndpoint, ExpertSet
from fastdeploy_dp.launcher.state import Model, State

_COMING_UP = ("starting", "restarting", "waiting")
_SOME_ENDPOINT = ExpertEndpoint("", "", None)  # stands for that of a rank that will have restarted


@dataclass(frozen=True)
class MissingCover:
    reason: str
    may_come: bool  # whether some other rank is on its way up


@dataclass
class Turns:
    """By group number. A group that differs from its spec and is in neither waits for another to finish."""

    may_stop: set[int] = field(default_factory=set)
    uncovered: dict[int, MissingCover] = field(default_factory=dict)


def decide_turns(
    model: Model, groups: Mapping[int, list[GroupReport]], members: list[Member], turns: Turns
) -> None:
    """Adds one model's to `turns`. `groups` has a report from each of a group's nodes within reach."""
    uncovered = {}
    pending = {number: kinds for number, parts in groups.items() if (kinds := _pending(parts))}
    is_updating = any(_is_on_its_way(number, parts, members) for number, parts in groups.items())
    staying = [n for n, parts in groups.items() if not (parts[0].spec.is_off or "remove" in _pending(parts))]
    # A surplus group stays for as long as a rollout needs it as cover.
    needs_surplus = len(staying) == 1 and (model.rollout.requested or "update" in pending.get(staying[0], ()))

    def order(number: int) -> tuple[int, ...]:
        """A drain that has begun goes on. A rollback retraces the rollout, whose order kept every expert."""
        is_draining = any(part.phase == "draining" for part in groups[number])
        kinds = pending[number] == {"update"}, "remove" in pending[number]  # a surplus group can still cover
        return not is_draining, *kinds, number if model.rollout.previous else -number

    for number in sorted(pending, key=order):
        own = [member for member in members if member.group == number]
        is_forced, is_serving = any(part.force for part in groups[number]), any(m.announcement for m in own)
        is_update = is_serving and pending[number] == {"update"}
        if (is_update and is_updating) or ("remove" in pending[number] and needs_surplus and not is_forced):
            continue
        if not is_forced and (
            lack := _missing_cover(model, own, members, turns.may_stop & groups.keys(), pending)
        ):
            uncovered[number] = lack
        else:
            turns.may_stop.add(number)
            is_updating |= is_update
    # While one group is updated, the others only await their turn.
    turns.uncovered |= {
        n: lack for n, lack in uncovered.items() if not is_updating or pending[n] != {"update"}
    }


def _pending(parts: list[GroupReport]) -> set[str]:
    return {part.pending for part in parts if part.pending}


def _is_on_its_way(number: int, parts: list[GroupReport], members: list[Member]) -> bool:
    """Whether a rollout has taken it down, and must see it ready before it takes down another."""
    is_down = any(part.was_updated and part.phase not in ("ready", "draining") for part in parts)
    is_wanted = not (parts[0].spec.is_off or "remove" in _pending(parts))
    can_come = all(member.id for member in members if member.group == number)
    return is_down and is_wanted and can_come and not waits_for_other_ranks(number, members)


def _missing_cover(
    model: Model, own: list[Member], members: list[Member], leaving: set[int], pending: Mapping[int, set[str]]
) -> MissingCover | None:
    """None if requests can be served without the ranks `own`, and without the groups that are `leaving`."""
    others = [member for member in members if member.id and member.group != own[0].group]
    staying = [member for member in others if member.group not in leaving]
    returning = {number for number in leaving if pending[number] & {"restart", "update"}}
    may_come = any(member.shown_state in _COMING_UP or member.group in returning for member in others)
    label = name_ranks(member.rank for member in own)
    if (lost := lost_without(own, staying)) and not _has_obsolete_experts(model, own[0], members):
        return MissingCover(_last_copy_error(label, lost), may_come)
    pushed = None if model.training.is_pushing else model.pushed
    awaits_trainer = pushed and own[0].lacks_weights and own[0].id not in pushed.holders
    if any(member.announcement for member in own) and not awaits_trainer and not _covers(staying, own):
        return MissingCover(_no_backup_error(label), may_come)
    return None


def _covers(staying: Iterable[Member], leaving: list[Member]) -> bool:
    """Half a prefill/decode pair does not, unless the leaving ranks make no whole one either."""
    ready = [member for member in staying if member.state == "ready"]
    return bool(ready) and (can_answer(ready) or not can_answer([*ready, *leaving]))


def _has_obsolete_experts(model: Model, member: Member, members: list[Member]) -> bool:
    """Whether they are of other weights, and either the new ones serve or the old ones cannot."""
    new = model.release.experts if model.release else None
    if not (member.experts and new) or member.experts.of == new:
        return False
    return bool(missing(member.experts.of, members)) or any(
        m.state == "ready" for m, _ in holders(new, members)
    )


def waits_for_other_ranks(group: int, members: list[Member]) -> bool:
    """Whether it has loaded its experts, but cannot be ready before other ranks have loaded theirs."""
    loaded = (m.experts for m in members if m.group == group and m.experts and m.expert_endpoint)
    return any(missing(share.of, members) for share in loaded)


def check_backup(state: State, members: list[Member], groups: Collection[int], *, force: bool) -> None:
    """Raises OperationError for taking down a model's last ready group, or an expert's last copy."""
    leaving = [member for member in members if member.group in groups]
    if force or not leaving:
        return
    if lost := lost_without(leaving, [*members, *state.other_members]):
        raise OperationError(_last_copy_error(name_ranks(member.rank for member in leaving), lost))
    if not (serving := {member.group for member in leaving if member.state == "ready"}):
        return
    model = state.models[leaving[0].model]
    others = (m for m in (*members, *state.cover_elsewhere) if m.group not in groups and m.model == model.key)
    label = name_ranks(member.rank for member in leaving if member.group == max(serving))
    ready = [member for member in others if member.state == "ready"]
    has_spare = any(m.state == "idle" and m.model == model.key and m.group not in groups for m in members)
    if not (has_spare or _covers(ready, leaving)):  # the autoscaler starts a spare as cover
        raise OperationError(_no_backup_error(label))
    hosts = {member.host for member in leaving if member.role == "decode" and model.maps_decode_memory}
    prefill = [member for member in ready if member.role != "decode"]
    if prefill and all(member.role == "prefill" and member.host in hosts for member in prefill):
        raise OperationError(
            f"all prefill ranks map the GPU memory of {label} and must restart with it, so requests would "
            "have to wait; start with --cache-transfer-protocol rdma, or pass --force"
        )


def check_rollout(members: list[Member], order: Sequence[int], new: ExpertSet) -> None:
    """Plays through a restart of these groups in turn. Raises OperationError if it would stop the service."""
    for group in order:
        leaving = [member for member in members if member.group == group]
        members = [member for member in members if member.group != group]
        is_change = any(member.experts and member.experts.of != new for member in leaving)
        if (lost := lost_without(leaving, members)) and not is_change:
            raise OperationError(_last_copy_error(name_ranks(member.rank for member in leaving), lost))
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


def _no_backup_error(label: str) -> str:
    return (
        f"no other rank is ready to cover for {label}, so requests would have to wait; "
        "scale up first, or pass --force"
    )


def _last_copy_error(label: str, experts: Collection[int]) -> str:
    return (
        f"no other rank holds {name_experts(experts)} to cover for {label}, so all requests would have to "
        "wait; bring back the ranks that are down, start with more --expert-replicas, or pass --force"
    )


def name_ranks(numbers: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 4-7"."""
    first, *others = sorted(numbers)
    if not others:
        return f"rank {first}"
    if others[-1] - first == len(others):
        return f"ranks {first}-{others[-1]}"
    return f"ranks {', '.join(map(str, [first, *others]))}"
