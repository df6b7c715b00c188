"""Keeps each API server running, and replaces those of another version without cutting their connections.

The launcher holds the listening socket, so a client that connects during a restart waits and is not refused.
"""

from fastdeploy_dp.ipc.control import Done, Failed
from fastdeploy_dp.launcher.context import Context
from fastdeploy_dp.launcher.events import ControllerStarted, StartApiServer
from fastdeploy_dp.launcher.groups import backoff, failures_after
from fastdeploy_dp.launcher.parent_link import STOP_GRACE, ProcessKey, Stop, SwitchVersion
from fastdeploy_dp.launcher.state import ApiServer, ApiSwap, Process

# Replacing a rank loses nothing, but replacing an API server cuts its connections. So a short --stall-timeout
# must not take one that is only short of CPU time for frozen.
MIN_STALL_TIMEOUT = 10.0


def keep_running(c: Context) -> None:
    for index, server in c.state.api_servers.items():
        if server.phase == "running":
            _watch(c, index, server)
        elif server.phase == "stopping":
            _finish_stopping(c, index, server)
        elif not c.state.is_stopping and c.now >= server.retry_at:
            _start(c, index, server.row)
            c.update(server, phase="running")


def _start(c: Context, index: int, row: int) -> None:
    c.state.api_processes[row] = Process(c.now, c.now, c.state.version)
    c.do(StartApiServer(index, row))


def _failure_of(c: Context, process: Process) -> str | None:
    cfg = c.state.cfg
    limit = max(cfg.stall_timeout, MIN_STALL_TIMEOUT) if process.gateway_heartbeat else cfg.startup_timeout
    return process.exit or (
        f"did not respond for {limit:g} s" if c.now - process.last_heard > limit else None
    )


def _watch(c: Context, index: int, server: ApiServer) -> None:
    process = c.state.api_processes[server.row]
    if c.state.is_stopping:
        c.do(Stop(ProcessKey("api", server.row)))
        c.update(server, phase="stopping")
    elif trouble := _failure_of(c, process):
        failures = failures_after(
            server.consecutive_failures,
            uptime=c.now - process.started_at if process.gateway_heartbeat else None,
            has_served=False,
            killed=process.killed,
        )
        c.log(f"API server {index} {trouble}")
        c.do(Stop(ProcessKey("api", server.row), grace=0))
        c.update(server, phase="stopping", consecutive_failures=failures)


def _finish_stopping(c: Context, index: int, server: ApiServer) -> None:
    """One that keeps failing ends the deployment only if it has never served, or if all others fail too."""
    state, failures = c.state, server.consecutive_failures
    process, is_over_budget = state.api_processes[server.row], failures >= state.cfg.crash_budget
    if process.gone or (process.unkillable and state.is_stopping):
        delay = state.cfg.retry_interval if is_over_budget else backoff(failures)
        c.update(server, phase="waiting", restarts=server.restarts + 1, retry_at=c.now + delay)
        is_hopeless = state.stage == "starting" or not any(c.fleet.own_usages)
        if is_over_budget and is_hopeless and not state.is_stopping:
            c.enter("stopping", Failed(f"API server {index} keeps failing. {process.log_tail}"))


# Upgrades.


def record_declined_upgrade(c: Context, failure: Failed | None) -> None:
    assert c.state.upgrade
    outcome = failure or Done(f"nothing has changed: {c.state.version} is installed, and already runs")
    c.update(c.state.upgrade, is_switching=False, outcome=outcome)


def record_new_controller(c: Context, event: ControllerStarted) -> None:
    upgrade = c.state.upgrade
    if not upgrade or upgrade.outcome:
        return
    if not upgrade.failure and event.version == upgrade.earlier_version:
        problem = event.problem or "the controller was replaced first; try again"
        failure = Failed(
            f"{event.version} has resumed, because the installed version could not take over: {problem}"
        )
        c.update(upgrade, failure=failure)
    c.update(upgrade, is_switching=False)


def replace_outdated(c: Context) -> None:
    """One at a time. If a new one does not come up, the earlier version of the launcher takes over again."""
    state, upgrade = c.state, c.state.upgrade
    if state.api_swap:
        _advance_swap(c, state.api_swap)
    elif not upgrade or upgrade.outcome or upgrade.is_switching or state.is_stopping:
        return
    elif outdated := _outdated(c):
        used = {server.row for server in state.api_servers.values()}
        spare = min(set(range(len(used) + 1)) - used)
        c.report(f"replacing API server {outdated[0]}; the old one finishes its requests")
        _start(c, outdated[0], spare)
        c.update(state, api_swap=ApiSwap(outdated[0], spare))
    else:
        done = Done(f"upgraded from {upgrade.earlier_version} to {state.version}")
        c.update(upgrade, outcome=upgrade.failure or done)


def _outdated(c: Context) -> list[int]:
    servers, processes = c.state.api_servers.items(), c.state.api_processes
    return [i for i, s in servers if s.phase == "running" and processes[s.row].version != c.state.version]


def _advance_swap(c: Context, swap: ApiSwap) -> None:
    """Once the new server accepts connections, the old one accepts no more. It exits when it has none."""
    state = c.state
    process, server = state.api_processes[swap.row], state.api_servers[swap.index]
    trouble = _failure_of(c, process)
    new, old = process.gateway_heartbeat, state.api_processes[server.row].gateway_heartbeat
    if swap.phase == "starting" and new and old and old.has_all_models and not new.has_all_models:
        trouble = "cannot read a model's files"
    is_overdue = swap.phase == "retiring" and c.now - swap.since > state.cfg.drain_timeout
    if swap.phase == "stopping":
        if process.gone or (process.unkillable and state.is_stopping):
            c.update(state, api_swap=None)
            if swap.failure and not state.is_stopping:
                _give_up(c, Failed(f"{swap.failure}\n{process.log_tail}"))
    elif trouble or is_overdue or state.is_stopping:
        failure = f"the new API server {swap.index} {trouble}" if swap.phase == "starting" else None
        c.do(Stop(ProcessKey("api", swap.row), 0 if trouble else STOP_GRACE))
        c.update(swap, phase="stopping", failure=failure)
    elif swap.phase == "starting" and process.gateway_heartbeat and server.phase == "running":
        new_row = swap.row
        c.update(swap, phase="retiring", row=server.row, since=c.now)
        c.update(server, row=new_row)


def _give_up(c: Context, failure: Failed) -> None:
    upgrade = c.state.upgrade
    assert upgrade
    if upgrade.failure:  # not even the earlier version starts
        c.update(upgrade, outcome=upgrade.failure)
    else:
        failure = failure.reworded(after="; the earlier version has taken over again")
        c.update(upgrade, failure=failure, is_switching=True)
        c.do(SwitchVersion(back=True))
