"""Keeps each API server running, and swaps one for a new one without cutting its connections.

The launcher holds the listening socket, so a client that connects during a restart waits and is not refused.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.actions import (
    Action,
    Log,
    SetApiServerStatus,
    SetApiSwap,
    SetStage,
    StartApiServer,
    StopApiServer,
)
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.local.restart_policy import backoff, failures_after
from fastdeploy_dp.launcher.state import ApiServerStatus, ApiSwap, Process


def reconcile_api_servers(fleet: Fleet, now: float) -> Iterator[Action]:
    if (swap := fleet.observed.api_swap) and (actions := list(_advance_swap(fleet, swap, now))):
        yield from actions
        return
    for index, status in fleet.observed.api_servers.items():
        if status.phase == "running":
            yield from _watch(fleet, index, status, now)
        elif status.phase == "stopping":
            yield from _finish_stopping(fleet, index, status, now)
        elif not fleet.is_stopping and now >= status.retry_at:
            yield StartApiServer(index, status.row)
            yield SetApiServerStatus(index, replace(status, phase="running"))


def _trouble(fleet: Fleet, process: Process, now: float) -> str | None:
    limit = fleet.cfg.stall_timeout if process.gateway_heartbeat else fleet.cfg.startup_timeout
    return process.exit or (f"did not respond for {limit:g} s" if now - process.last_heard > limit else None)


def _watch(fleet: Fleet, index: int, status: ApiServerStatus, now: float) -> Iterator[Action]:
    process = fleet.observed.api_processes[status.row]
    if fleet.is_stopping:
        yield StopApiServer(status.row, gracefully=True)
        yield SetApiServerStatus(index, replace(status, phase="stopping"))
    elif trouble := _trouble(fleet, process, now):
        failures = failures_after(
            status.consecutive_failures,
            uptime=now - process.started_at if process.gateway_heartbeat else None,
            has_served=False,
            killed=process.killed,
        )
        yield Log(f"API server {index} {trouble}")
        yield StopApiServer(status.row, gracefully=False)
        yield SetApiServerStatus(index, replace(status, phase="stopping", consecutive_failures=failures))


def _finish_stopping(fleet: Fleet, index: int, status: ApiServerStatus, now: float) -> Iterator[Action]:
    process, failures = fleet.observed.api_processes[status.row], status.consecutive_failures
    if process.gone or (process.unkillable and fleet.is_stopping):
        yield SetApiServerStatus(
            index,
            replace(status, phase="waiting", restarts=status.restarts + 1, retry_at=now + backoff(failures)),
        )
        if failures >= fleet.cfg.crash_budget and not fleet.is_stopping:
            yield SetStage("stopping", Failed(f"API server {index} keeps failing. {process.log_tail}"))


def begin_swap(fleet: Fleet, index: int) -> Iterator[Action]:
    used = {status.row for status in fleet.observed.api_servers.values()}
    spare = min(set(range(len(used) + 1)) - used)
    yield StartApiServer(index, spare)
    yield SetApiSwap(ApiSwap(index, spare))


def _advance_swap(fleet: Fleet, swap: ApiSwap, now: float) -> Iterator[Action]:
    """Once the new server accepts connections, the old one accepts no more. It exits when it has none."""
    process, status = fleet.observed.api_processes[swap.row], fleet.observed.api_servers[swap.index]
    trouble = _trouble(fleet, process, now)
    if swap.phase == "stopping":
        if process.gone or (process.unkillable and fleet.is_stopping):
            failure = swap.failure and f"{swap.failure}\n{process.log_tail}"
            yield SetApiSwap(replace(swap, phase="done", failure=failure))
    elif swap.phase != "done" and (trouble or fleet.is_stopping):
        failure = f"the new API server {swap.index} {trouble}" if swap.phase == "starting" else None
        yield StopApiServer(swap.row, gracefully=not trouble)
        yield SetApiSwap(replace(swap, phase="stopping", failure=failure))
    elif swap.phase == "starting" and process.gateway_heartbeat and status.phase == "running":
        yield SetApiServerStatus(swap.index, replace(status, row=swap.row))
        yield SetApiSwap(replace(swap, phase="retiring", row=status.row))
