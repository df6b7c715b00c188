"""`step`, the one function that changes the launcher's state. It does no I/O, and reads no clock."""

import signal

from msgspec.structs import replace

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.experts import ExpertEndpoint
from fastdeploy_dp.ipc.messages import Adapters
from fastdeploy_dp.launcher import (
    api_servers,
    autoscaler,
    commands,
    events,
    groups,
    head,
    lifecycle,
    loading,
    models,
    rollout,
    worker,
)
from fastdeploy_dp.launcher import parent_link as link
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.membership import for_api_servers, record_events
from fastdeploy_dp.launcher.state import Process

# Each compares a part of the state with its spec. Facts come before plans: no group may be stopped on the
# strength of another whose death has yet to be noticed.
RULES = (
    head.watch_workers,
    worker.watch_head,
    api_servers.keep_running,
    groups.watch,
    autoscaler.converge,
    groups.converge,
    loading.converge,
    groups.time_missing_cover,
    models.converge,
    rollout.converge,
    api_servers.replace_outdated,
    lifecycle.advance,
    commands.answer_finished,
)


def step(c: Context, event: events.Event, now: float) -> list[events.Effect]:
    """If `c.is_dirty` afterwards, a Tick should follow soon."""
    c.now, c.effects = now, []
    match event:
        case events.Tick():
            c.unix_time = event.unix_time
            _converge(c)
        case events.CommandReceived():
            commands.begin(c, event)
        case events.BuildProgressed() | events.BuildEnded():
            models.record_build(c, event)
        case events.WeightsLoaded():
            loading.record_answer(c, event)
        case events.RanksAnswered():
            c.answers[event.command_id] = event.answers
            c.changed()
        case link.Signalled():
            # SIGTERM asks for a drain. Ctrl-C, a closed terminal or a second SIGTERM asks to stop now.
            is_urgent = event.number != signal.SIGTERM or bool(c.state.stop)
            lifecycle.stop(c, now=is_urgent, forget_spec=event.number == signal.SIGINT)
        case events.ControllerStarted():
            _take_over(c, event)
        case events.UpgradeDeclined():
            api_servers.record_declined_upgrade(c, event.failure)
        case events.WorkerReported():
            head.record_report(c, event.report)
        case events.AddressProbed():
            head.record_probe(c, event)
        case events.HeadReplied():
            worker.record_reply(c, event.reply)
        case _:
            _record_process_event(c, c.state.process(event.key), event)
    return c.effects


def _take_over(c: Context, event: events.ControllerStarted) -> None:
    """Builds and commands have ended with the earlier controller. The rules begin the builds again."""
    state = c.state
    for model in state.models.values():
        model.builds.clear()
        if not state.head:
            c.edit(model, training=replace(model.training, is_pushing=False))
    loading.repeat_orders(c)
    api_servers.record_new_controller(c, event)
    c.update(state, version=event.version, controller_pid=event.pid)


def _converge(c: Context) -> None:
    """Runs the rules until none changes anything. After a change, it begins again with the first."""
    c.is_dirty = True  # time has passed
    while c.is_dirty:
        c.is_dirty = False
        for rule in RULES:
            rule(c)
            if c.is_dirty:
                break
        # Only now, so that API servers see a change in several steps whole.
        if not c.is_dirty and c.fleet.membership is not c.state.published:
            _publish(c)


def _publish(c: Context) -> None:
    state, membership = c.state, c.fleet.membership
    message = for_api_servers(state, membership)
    if state.sent:
        record_events(state.history, state.sent, message, c.unix_time)
    message = replace(message, events=list(state.history))
    c.update(state, published=membership, sent=message)
    c.do(events.Publish(message))


def _record_process_event(c: Context, process: Process, event: events.ProcessEvent) -> None:
    match event:
        case events.ProcessSent():
            process.last_heard = c.now
            _record_message(c, process, event.message)
        case link.Spawned():
            c.update(process, pid=event.pid)
        case events.RankSignalled():
            c.update(process, signalled=True)
        case link.Exited():
            c.update(process, exit=event.how, killed=process.killed or event.killed)
        case link.Gone():
            c.update(process, gone=True, log_tail=event.log_tail)
        case link.Unkillable():
            c.update(process, unkillable=True)


def _record_message(c: Context, process: Process, message: control.FromChild) -> None:
    match message:
        case control.RankHeartbeat():
            old, process.rank_heartbeat = process.rank_heartbeat, message
            if (message.is_paused, message.lacking) != (old.is_paused, old.lacking):  # its load is no news
                c.changed()
        case control.GatewayHeartbeat():
            c.update(process, gateway_heartbeat=message)
        case control.StartupPhase():
            c.update(process, phase=message.text)
        case ExpertEndpoint():
            c.update(process, expert_endpoint=message)
        case control.Announcement():
            c.update(process, announcement=message)
        case control.Failed():
            c.update(process, fatal_error=message, killed=process.killed or message.engine_killed)
        case control.SetAdapter():
            calls = {**c.state.adapters.calls, message.name: message.call}
            # An earlier head's clock may have been ahead.
            changed_ns = max(int(c.unix_time * 1e9), c.state.adapters.changed_ns + 1)
            c.update(
                c.state, adapters=Adapters(changed_ns, {name: call for name, call in calls.items() if call})
            )
