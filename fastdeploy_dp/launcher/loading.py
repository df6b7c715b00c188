"""Has each running rank load the weights that it should have.

Until it has them, the membership shows it as paused. So it is told only once its requests have ended.
"""

from fastdeploy_dp.ipc.control import RankId
from fastdeploy_dp.ipc.weights import LoadWeights, Weights
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.events import SendWeights, WeightsLoaded
from fastdeploy_dp.launcher.state import Group, Process


def converge(c: Context) -> None:
    for group in c.state.groups.values():
        if group.phase not in ("ready", "draining"):  # a drain may wait for requests that need the weights
            continue
        wanted = c.state.wanted_weights(group)
        for slot in (plan.local_rank for plan in group.plans):
            process = c.state.slots[slot].process
            if not (process and wanted) or process.loading or process.weights.id == wanted.id:
                continue
            is_idle = c.fleet.acknowledged and group.number not in c.fleet.busy_groups
            if not is_idle or _must_keep(c, process.weights):
                continue
            if order := _order_for(c, group, slot, process, wanted):
                c.update(process, loading=order, loading_since=c.now, tried=wanted.id, load_failure=None)
                process.pushed = process.pushed if order.folder else wanted.id
                _send(c, slot)


def _must_keep(c: Context, weights: Weights) -> bool:
    """Whether an answer needs them, though no rank will keep them. It may yet move, or be handed over."""
    known = (each.id for served in c.fleet.membership.served for each in served.known_weights)
    return bool(weights.id) and weights.id in c.fleet.versions_in_use and weights.id not in known


def _order_for(c: Context, group: Group, slot: int, process: Process, wanted: Weights) -> LoadWeights | None:
    """None if the process cannot get them."""
    release, pushed = c.state.release_of(group), c.state.models[group.model].training.pushed
    if pushed and pushed.id == wanted.id:
        is_holder = RankId(c.state.node.name, slot, c.state.slots[slot].incarnation) in pushed.holders
        # If it has had them before, it has lost them since, to an update that was rolled back.
        has_them = pushed.is_whole and is_holder and process.pushed != pushed.id
        return LoadWeights(wanted, None, "", pushed.keeps_cache) if has_them else None
    if release.weights.id != wanted.id or (process.load_failure and process.tried == wanted.id):
        return None
    update = release.changes.update
    return LoadWeights(wanted, release.folder, release.identity, bool(update and update.keeps_cache))


def _send(c: Context, slot: int) -> None:
    process = c.state.slots[slot].process
    if process and process.loading and process.announcement and not process.exit:
        c.do(
            SendWeights(slot, c.state.slots[slot].incarnation, process.announcement.address, process.loading)
        )


def repeat_orders(c: Context) -> None:
    """For a new controller, since the answers would have gone to the earlier one."""
    for slot in c.state.slots:
        _send(c, slot)


def record_answer(c: Context, event: WeightsLoaded) -> None:
    slot, answer = c.state.slots[event.slot], event.answer
    if slot.incarnation == event.incarnation and (process := slot.process) and process.loading:
        known = (process.loading.weights, process.weights)
        weights = next((each for each in known if each.id == answer.id), Weights())
        c.update(process, weights=weights, loading=None, load_failure=answer.error)
