"""Detects a frozen engine. Its own health check cannot: that passes as long as its HTTP server runs."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.client import CONNECTION_ERRORS, EngineError
from fastdeploy_dp.external.control import ManagedEngine
from fastdeploy_dp.external.warmup import Probe
from fastdeploy_dp.ipc.control import idle_heartbeat_interval

RECHECK_DELAY = 0.2  # between a failed health check and the one that confirms it
MIN_BUSY_CORES = 0.05  # an engine that only answers our health checks uses far less CPU than this
# On an unknown server, these lines of /metrics may change when it only accepts a request. So they count as
# progress only while it gets no new one.
_AMBIGUOUS_METRICS = re.compile(r"^[\w:]*tokens.*$", re.MULTILINE)


class HealthMonitor:
    """Sends the rank's heartbeats, but only while there is evidence that the engine works.

    After --stall-timeout without a heartbeat, the launcher replaces the rank. The evidence is one of these:

    - The engine has sent a token or an answer.
    - It has used CPU time. This counts only if `cpu_seconds` is given.
    - No request is waiting for it or it has no weights, and its health check passes.
    - A progress counter in its /metrics has changed, or `is_compiling` says that it builds a kernel. We look
      after 1/8 of the timeout without other evidence.
    - It has answered the `probe` request, which we send after 1/3 of the timeout.

    The health check runs all the time, and its failure outweighs any such evidence. While an operator has
    paused the engine, neither is needed: it may be too busy with new weights to answer anything.
    """

    def __init__(
        self,
        engine: ManagedEngine,
        probe: Probe | None,
        stall_timeout: float,
        cpu_seconds: Callable[[], float] | None,
        is_compiling: Callable[[], bool],
    ) -> None:
        self._engine = engine
        self._probe = probe
        self._stall_timeout = stall_timeout
        self._cpu_seconds = cpu_seconds
        self._cpu_reading = time.monotonic(), 0.0  # when it was taken, and the CPU seconds used until then
        self._is_compiling = is_compiling
        self._expects_progress = False
        self._metrics: tuple[float, str] | None = None  # when the page was requested, and its text

    async def run(self, has_pending_work: Callable[[], bool], send_heartbeat: Callable[[], None]) -> NoReturn:
        """Runs until it is cancelled. Raises StartupError if the engine fails its health check."""
        engine, interval = self._engine, idle_heartbeat_interval(self._stall_timeout)
        progress_seen, last_heartbeat = engine.progress_count, time.monotonic()
        probing: asyncio.Task[None] | None = None
        checking = asyncio.create_task(self.check_health())  # a task, so that a slow check delays nothing
        try:
            while True:
                await asyncio.sleep(interval)
                if checking.done():
                    checking.result()
                    checking = asyncio.create_task(self.check_health())
                # When the clients of a frozen engine give up, it looks idle and passes its health check. So
                # keep expecting progress until there is some, provided that we have a probe to cause it.
                self._expects_progress = has_pending_work() or (self._expects_progress and bool(self._probe))
                if self._used_cpu() or engine.progress_count != progress_seen or engine.is_paused_by_operator:
                    working = True
                elif not self._expects_progress or engine.pause_reasons:
                    working = await checking or self._is_compiling()
                else:  # It may be frozen, or busy with a long prompt or with an answer that is not streamed.
                    silence = time.monotonic() - last_heartbeat
                    working = silence > self._stall_timeout / 8 and (
                        await self._counters_changed() or self._is_compiling()
                    )
                    if silence > self._stall_timeout / 3 and (probing is None or probing.done()):
                        probing = asyncio.create_task(self._send_probe())
                if working:
                    progress_seen, last_heartbeat = engine.progress_count, time.monotonic()
                    self._expects_progress = False
                    send_heartbeat()
        finally:
            await cancel_all([checking, probing] if probing else [checking])

    async def check_health(self) -> bool:
        """True if the check passes, False if it times out. Raises StartupError if it fails twice in a row."""
        try:
            if await self._engine.health_problem():
                await asyncio.sleep(RECHECK_DELAY)
                if (
                    problem := await self._engine.health_problem()
                ) and not self._engine.is_paused_by_operator:
                    raise StartupError(f"{self._engine.api.title} at {self._engine.url} {problem}")
        except asyncio.TimeoutError:
            return False
        return True

    def _used_cpu(self) -> bool:
        """Whether the engine has been computing since the previous call."""
        if self._cpu_seconds is None:
            return False
        then, used_then = self._cpu_reading
        now, used_now = self._cpu_reading = time.monotonic(), self._cpu_seconds()
        return used_now - used_then > MIN_BUSY_CORES * (now - then)

    async def _counters_changed(self) -> bool:
        engine, now = self._engine, time.monotonic()
        try:
            page = await engine.fetch_monitoring("/metrics", timeout=self._stall_timeout / 4)
        except (EngineError, *CONNECTION_ERRORS):
            return False
        (then, earlier), self._metrics = self._metrics or (now, page), (now, page)
        certain, ambiguous = (
            pattern.findall(page) != pattern.findall(earlier)
            for pattern in (engine.api.progress_metrics, _AMBIGUOUS_METRICS)
        )
        if certain or not ambiguous or engine.api.owned_by:
            return certain
        # The engine takes a moment to count a request, and an API server to report one that it sent itself.
        delay = idle_heartbeat_interval(self._stall_timeout)
        await asyncio.sleep(delay)
        return engine.last_post < then - delay

    async def _send_probe(self) -> None:
        """Gives an engine that has no progress counters a way to show that it works."""
        if not self._probe:
            return
        self._engine.last_post = time.monotonic()
        try:
            await self._engine.fetch(*self._probe, timeout=self._stall_timeout)
            self._engine.progress_count += 1
        except EngineError as error:
            # An engine that fails requests is not frozen, and API servers judge it. A full one may be frozen.
            self._expects_progress &= error.status in (429, 503)
        except CONNECTION_ERRORS:
            pass


async def cancel_all(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """It repeats, since `wait_for` before Python 3.12 loses a cancellation that comes as its wait ends."""
    given = list(tasks)
    while pending := [task for task in given if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=0.5)
    await asyncio.gather(*given, return_exceptions=True)
