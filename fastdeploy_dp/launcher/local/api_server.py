"""Keeps each API server running.

The launcher holds the listening socket, so a client that connects during a restart waits and is not refused.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from fastdeploy_dp.ipc.control import Failed
from fastdeploy_dp.launcher.actions import (
    Action,
    Log,
    SetApiServerStatus,
    SetStage,
    StartApiServer,
    StopApiServer,
)
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.local.restart_policy import backoff, failures_after
from fastdeploy_dp.launcher.state import ApiServerStatus


def reconcile_api_servers(fleet: Fleet, now: float) -> Iterator[Action]:
    for index, status in fleet.observed.api_servers.items():
        if status.phase == "running":
            yield from _watch(fleet, index, status, now)
        elif status.phase == "stopping":
            yield from _finish_stopping(fleet, index, status, now)
        elif not fleet.is_stopping and now >= status.retry_at:
            yield StartApiServer(index)
            yield SetApiServerStatus(index, replace(status, phase="running"))


def _watch(fleet: Fleet, index: int, status: ApiServerStatus, now: float) -> Iterator[Action]:
    process = fleet.observed.api_processes[index]
    limit = fleet.cfg.stall_timeout if process.gateway_heartbeat else fleet.cfg.startup_timeout
    if fleet.is_stopping:
        yield StopApiServer(index, gracefully=True)
        yield SetApiServerStatus(index, replace(status, phase="stopping"))
    elif process.exit or now - process.last_heard > limit:
        failures = failures_after(
            status.consecutive_failures,
            uptime=now - process.started_at if process.gateway_heartbeat else None,
            has_served=False,
            killed=process.killed,
        )
        yield Log(f"API server {index} {process.exit or f'did not respond for {limit:g} s'}")
        yield StopApiServer(index, gracefully=False)
        yield SetApiServerStatus(index, replace(status, phase="stopping", consecutive_failures=failures))


def _finish_stopping(fleet: Fleet, index: int, status: ApiServerStatus, now: float) -> Iterator[Action]:
    process, failures = fleet.observed.api_processes[index], status.consecutive_failures
    if process.gone or (process.unkillable and fleet.is_stopping):
        yield SetApiServerStatus(
            index,
            replace(status, phase="waiting", restarts=status.restarts + 1, retry_at=now + backoff(failures)),
        )
        if failures >= fleet.cfg.crash_budget and not fleet.is_stopping:
            yield SetStage("stopping", Failed(f"API server {index} keeps failing. {process.log_tail}"))
