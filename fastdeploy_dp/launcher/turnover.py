"""Takes one of this launcher's groups out of service, and starts it again."""

from fastdeploy_dp.launcher.errands import Say
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.group import Group, StartFailure
from fastdeploy_dp.launcher.node import Node
from fastdeploy_dp.launcher.release import Release

# Requests get this long to finish where they are. Moving the rest loses nothing, but recomputes them.
FINISH_IN_PLACE = 3.0


async def replace_group(
    node: Node, fleet: Fleet, group: Group, release: Release, say: Say
) -> StartFailure | None:
    def missing_node() -> int | None:
        return group.span.missing_node if group.span else None

    await drain_group(node, fleet, group, release, say)
    await group.stop()
    say(f"starting {group}")
    group.start(release)
    node.changed()
    await node.until(lambda: (group.settled or missing_node() is not None) and fleet.acknowledged)
    if not group.settled:
        return StartFailure(f"{group} cannot start without node {missing_node()}, which is out of reach", "")
    return group.start_failure


async def drain_group(node: Node, fleet: Fleet, group: Group, successor: Release, say: Say) -> None:
    version, cfg = group.release.version, group.release.rank_cfg
    numbers = {rank.plan.rank for rank in group.ranks}

    def can_go() -> bool:
        if group.state == "ready":  # also if it crashed and came back while we waited
            group.advance("draining")
        ready = (member.announcement for member in fleet.members if member.state == "ready")
        has_heir = any(announcement and announcement.model_version == version for announcement in ready)
        if successor.version == version or has_heir or group.start_failure:
            return True
        return fleet.acknowledged and not any(version in pulse.models_in_use for pulse in fleet.pulses)

    if group.state == "ready":
        say(f"draining {group}")
    # A stream cannot move to another model, so that model's last rank stays until they have ended.
    # They will: no new one begins, each has a token limit, and a stuck rank is replaced.
    await node.until(can_go)
    if group.state == "draining":
        patience = cfg.drain_timeout if cfg.is_external else FINISH_IN_PLACE  # a relayed request cannot move
        await node.until(lambda: fleet.acknowledged and not numbers & fleet.busy_ranks, patience)
