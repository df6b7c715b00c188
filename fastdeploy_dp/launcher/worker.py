"""A worker node copies its spec from the head's replies, and reports how far it has got.

A refusal ends the worker only before its first admission. After that, it keeps its ranks loaded for
--head-timeout, and rejoins.
"""

import dataclasses
import math
from collections import Counter

from msgspec.structs import replace

from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.ipc.cluster import (
    SILENCE_LIMIT,
    ApiUsage,
    ClusterView,
    HeadReply,
    Numbers,
    ReleaseSpec,
    RolloutSpec,
    WorkerReport,
)
from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION
from fastdeploy_dp.launcher.changes import apply_changes
from fastdeploy_dp.launcher.context import Context, Fleet
from fastdeploy_dp.launcher.rollout import abandon, is_ours
from fastdeploy_dp.launcher.state import HeadContact, Model

# Seconds that the other workers get to find a head that has restarted, before we stop using their ranks.
REJOIN_TIME = 10.0


def make_report(fleet: Fleet) -> WorkerReport:
    state, node, model = fleet.state, fleet.state.node, fleet.state.model
    head, membership = state.head, state.published
    assert head and membership
    builds: dict[str, str | Failed] = {each: release.contents for each, release in model.releases.items()}
    builds |= {each: failure for each, failure in model.build_failures.items() if each not in builds}
    has_tried = model.rollout.release.id in builds and fleet.membership is membership
    return WorkerReport(
        PROTOCOL_VERSION,
        node.name,
        node.layout,
        replace(membership, members=[member.for_other_nodes() for member in membership.members]),
        [report for (report,) in fleet.reports.values()],
        follows=head.rollout.release.id if head.rollout and has_tried else None,
        builds=builds,
        leaving=(state.failure.summary if state.failure else "") if state.is_stopping else None,
        is_upgrading=bool(state.upgrade and state.upgrade.is_switching),
        view_id=head.view.id if head.view else "",
        usage=_joint_usage(fleet) if node.api_ports else None,
        store_address=node.store_address,
    )


def _joint_usage(fleet: Fleet) -> ApiUsage:
    version, usages = fleet.membership.version, list(filter(None, fleet.own_usages))
    return ApiUsage(
        version if all(usage and usage.version == version for usage in fleet.own_usages) else -1,
        open_requests=0,  # the head goes by `busy`
        busy=list(dict.fromkeys(rank for usage in usages for rank in usage.busy)),
        models_in_use=sorted({each for usage in usages for each in usage.models_in_use}),
        regressions=dict(sum((Counter(usage.regressions) for usage in usages), Counter())),
    )


def record_reply(c: Context, reply: HeadReply | Failed) -> None:
    state, head = c.state, c.state.head
    assert head
    head.last_heard = c.now
    if isinstance(reply, Failed):
        if not head.admitted and not state.is_stopping:
            c.enter("stopping", Failed(reply.message, 2))
        else:
            _lose_head(c, head, reply.message)
        return
    was_joined, head.last_accepted = bool(head.reply.usage), c.now
    c.update(head, reply=reply)
    if reply.rollout and reply.rollout != head.rollout:
        _follow_rollout(c, head, reply.rollout)
    c.edit(state.model, training=reply.training)
    if not reply.usage:
        return
    if not was_joined:
        head.joined_at = c.now
        c.log(f"joined the head at {state.cfg.head}")
    if reply.view and (
        c.now > head.joined_at + REJOIN_TIME or not _lacks_other_workers(reply.view, head.view)
    ):
        c.update(head, view=reply.view)
    c.update(head, admitted=True, trouble=None)
    if reply.numbers != head.numbers:
        _take_numbers(c, head, reply.numbers)
    if reply.adapters.changed_ns > state.adapters.changed_ns:
        c.update(state, adapters=reply.adapters)
    for number, spec in reply.groups.items():
        if (group := state.groups.get(number)) and spec.edit > group.spec.edit:
            c.update(group, spec=spec)


def _take_numbers(c: Context, head: HeadContact, numbers: Numbers) -> None:
    """All or none, lest one be that of a rank which the head has yet to hear of.

    A rank that runs gets another number only if the head has given its own away while we were out of reach.
    """
    state = c.state
    if not all(plan.local_rank in numbers for group in state.groups.values() for plan in group.plans):
        return
    for group in state.groups.values():
        plans = []
        for plan in group.plans:
            rank, number = numbers[plan.local_rank]
            plans.append(dataclasses.replace(plan, rank=rank, group=number))
            if rank != plan.rank and group.phase != "waiting":
                c.log(f"rank {plan.rank} is now rank {rank}; its log keeps the old name until it restarts")
        group.plans = tuple(plans)
    state.groups, head.numbers = {group.number: group for group in state.groups.values()}, numbers
    c.changed()


def _lacks_other_workers(new: ClusterView, old: ClusterView | None) -> bool:
    """Whether a new head has yet to hear from a worker that the old one knew."""
    if old is None or old.head == new.head:
        return False
    known_before, known_now = ({m.id.node for m in view.others if m.id} for view in (old, new))
    return bool(known_before - known_now - {old.head})


def _follow_rollout(c: Context, head: HeadContact, theirs: RolloutSpec) -> None:
    """We keep our stable release while the head keeps its own, or if a new head's has the same settings."""
    model, earlier = c.state.model, head.rollout
    stable = model.rollout.stable
    is_new_head = earlier is None or earlier.stable.asked_by != theirs.stable.asked_by
    if not (
        _is_in_force(model, theirs.stable)
        if is_new_head
        else earlier and earlier.stable.id == theirs.stable.id
    ):
        stable = theirs.stable
    if model.rollout.is_under_way and is_ours(c.state, model.rollout.wanted):
        abandon(c, model, Failed("the head has changed the release meanwhile"))
    c.update(head, rollout=theirs)
    c.edit(model, rollout=replace(theirs, **{"previous" if theirs.previous else "release": stable}))


def _is_in_force(model: Model, spec: ReleaseSpec) -> bool:
    if spec.changes.update != model.rollout.stable.changes.update:
        return False
    try:
        return (
            spec.changes == model.rollout.stable.changes
            or apply_changes(model.cfg, spec.changes) == model.cfg
        )
    except ConfigError:  # the build then reports it
        return False


def watch_head(c: Context) -> None:
    head, cfg = c.state.head, c.state.cfg
    if head is None or c.state.is_stopping:
        return
    without_head = c.now - head.last_accepted
    if not head.admitted and without_head > cfg.startup_timeout:
        reason = (
            f"the head at {cfg.head} has not answered in {cfg.startup_timeout:g} s; start it, check that "
            "this host can reach that port, or raise --startup-timeout"
        )
        c.enter("stopping", Failed(reason))
    elif head.admitted and head.trouble and without_head > (cfg.head_timeout or math.inf):
        reason = (
            f"gave up after {cfg.head_timeout:g} s without the head ({head.trouble}); "
            "raise --head-timeout, or set it to off"
        )
        c.enter("stopping", Failed(reason))
    elif c.now - head.last_heard > SILENCE_LIMIT:
        _lose_head(c, head, f"waiting for the head at {cfg.head}")


def _lose_head(c: Context, head: HeadContact, trouble: str) -> None:
    if trouble != head.trouble:
        c.log(trouble)
    c.update(head, reply=HeadReply(), trouble=trouble)
