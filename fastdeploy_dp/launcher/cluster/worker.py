"""A worker node's decisions about its head, whose replies stand in for the API servers of other nodes.

A refusal ends the worker only before its first admission. After that, it keeps its ranks loaded for
--head-timeout, and rejoins.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.ipc.cluster import ClusterView, HeadReply, WorkerReport
from fastdeploy_dp.ipc.control import Failed, GatewayHeartbeat
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.launcher.actions import (
    Action,
    Log,
    LoseHead,
    SetAdapters,
    SetModel,
    SetOperation,
    SetStage,
)
from fastdeploy_dp.launcher.admin.commands import accept_command
from fastdeploy_dp.launcher.admin.operation import CatchUp, Commit, Operation, Replace, Step
from fastdeploy_dp.launcher.admin.steps import commit, with_outcome
from fastdeploy_dp.launcher.cluster.discovery import SILENCE_LIMIT
from fastdeploy_dp.launcher.fleet import Fleet

# Seconds that the other workers get to find a head that has restarted, before we stop using their ranks.
REJOIN_TIME = 10.0


def make_report(fleet: Fleet) -> WorkerReport:
    head, failure, node = fleet.observed.head, fleet.observed.failure, fleet.node
    assert head and fleet.observed.published
    leaving = (failure.message.partition("\n")[0] if failure else "") if fleet.is_stopping else None
    results = {command_id: list(replies) for command_id, replies in head.results.items()}
    membership, prepared = fleet.observed.published, fleet.desired.model.prepared
    return WorkerReport(
        PROTOCOL_VERSION,
        node.name,
        node.layout,
        replace(membership, members=[member.for_other_nodes() for member in membership.members]),
        fleet.own_parts,
        results,
        leaving,
        prepared.version if prepared else None,
        _joint_heartbeat(fleet) if node.api_ports else None,
        node.store_address,
        head.view.rank_numbers if head.view else {},
    )


def _joint_heartbeat(fleet: Fleet) -> GatewayHeartbeat:
    version, heartbeats = fleet.next_membership().version, list(filter(None, fleet.own_heartbeats))
    is_current = all(heartbeat and heartbeat.version == version for heartbeat in fleet.own_heartbeats)
    return GatewayHeartbeat(
        version if is_current else -1,
        open_requests=0,  # the head goes by `busy_ranks`
        busy_ranks=sorted({rank for heartbeat in heartbeats for rank in heartbeat.busy_ranks}),
        models_in_use=sorted({each for heartbeat in heartbeats for each in heartbeat.models_in_use}),
    )


def _lacks_other_workers(new: ClusterView, old: ClusterView | None) -> bool:
    """Whether a new head has yet to hear from a worker that the old one knew."""
    if old is None or old.head == new.head:
        return False
    known_before, known_now = ({m.id.node for m in view.others if m.id} for view in (old, new))
    return bool(known_before - known_now - {old.head})


def record_reply(fleet: Fleet, reply: HeadReply | Failed, now: float) -> Iterator[Action]:
    head = fleet.observed.head
    assert head
    head.last_heard = now
    if isinstance(reply, Failed):
        if not head.admitted and not fleet.is_stopping:
            yield SetStage("stopping", Failed(reply.message, 2))
        else:
            yield from _lose_head(fleet, reply.message)
        return
    was_joined, head.reply, head.last_accepted = bool(head.reply.heartbeat), reply, now
    if not reply.heartbeat:
        return
    if not was_joined:
        head.joined_at = now
        yield Log(f"joined the head at {fleet.cfg.head}")
    if reply.view and (now > head.joined_at + REJOIN_TIME or not _lacks_other_workers(reply.view, head.view)):
        head.view = reply.view
    head.admitted, head.trouble, head.expert_members = True, None, reply.expert_members
    if reply.adapters.changed_ns > fleet.desired.adapters.changed_ns:
        yield SetAdapters(reply.adapters)
    yield from _follow_rollout(fleet, reply)
    # The head repeats a command until it has the result. Once it stops, the result can be forgotten.
    head.results = {key: replies for key, replies in head.results.items() if key in reply.commands}
    for command_id, command in reply.commands.items():
        if command_id not in head.results:
            head.results[command_id] = []
            yield from accept_command(Fleet(fleet.desired, fleet.observed), command_id, command)


def _follow_rollout(fleet: Fleet, reply: HeadReply) -> Iterator[Action]:
    """Ends the head's rolling restart here too. This worker may have been out of reach for a part of it."""
    model = fleet.desired.model
    outcome = reply.rollouts.get(model.rollout or "")
    if outcome is None or fleet.operation:
        return
    wanted = model.prepared if outcome == "committed" else None
    stale = [n for n, spec in fleet.desired.groups.items() if spec.candidate != wanted and not spec.disabled]
    steps: list[Step] = [Replace(group, use_prepared=wanted is not None) for group in stale]
    if outcome == "rolled back":
        yield SetModel(with_outcome(model, outcome))
    elif stale:
        steps.append(Commit())
    else:
        yield from commit(fleet, model)
    if steps:
        done = f"caught up with a rolling restart that the head has {outcome}"
        yield SetOperation(Operation(f"{model.rollout}/catch-up", CatchUp(), tuple(steps), done, model.key))


def reconcile_head_contact(fleet: Fleet, now: float) -> Iterator[Action]:
    head, cfg = fleet.observed.head, fleet.cfg
    if head is None or fleet.is_stopping:
        return
    without_head = now - head.last_accepted
    if not head.admitted and without_head > cfg.startup_timeout:
        reason = (
            f"the head at {cfg.head} has not answered in {cfg.startup_timeout:g} s; start it, check that "
            "this host can reach that port, or raise --startup-timeout"
        )
        yield SetStage("stopping", Failed(reason))
    elif head.admitted and head.trouble and without_head > (cfg.head_timeout or math.inf):
        reason = (
            f"gave up after {cfg.head_timeout:g} s without the head ({head.trouble}); "
            "raise --head-timeout, or set it to off"
        )
        yield SetStage("stopping", Failed(reason))
    elif now - head.last_heard > SILENCE_LIMIT:
        yield from _lose_head(fleet, f"waiting for the head at {cfg.head}")


def _lose_head(fleet: Fleet, trouble: str) -> Iterator[Action]:
    assert fleet.observed.head
    if trouble != fleet.observed.head.trouble:
        yield Log(trouble)
        yield LoseHead(trouble)
