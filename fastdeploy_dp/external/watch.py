"""Tells a working engine from a frozen one, whose health check stays green."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.server import UNREACHABLE, Refused, Server
from fastdeploy_dp.external.trial import Probe

SECOND_LOOK = 0.2
BUSY_SHARE = 0.05  # of a core; answering our questions takes far less


class Watch:
    """Beats only on evidence. Without beats, the launcher replaces the rank after --stall-timeout."""

    def __init__(
        self,
        server: Server,
        probe: Probe | None,
        stall_timeout: float,
        cpu_seconds: Callable[[], float] | None,
    ) -> None:
        """With `cpu_seconds`, an engine that computes counts as working."""
        self._cpu_seconds = cpu_seconds
        self._cpu_reading = time.monotonic(), 0.0
        self._server = server
        self._probe = probe
        self._stall_timeout = stall_timeout
        self._counters: list[str] | None = None

    async def run(self, is_owed: Callable[[], bool], beat: Callable[[], None]) -> NoReturn:
        """Raises StartupError if the server says that it is broken, or is gone."""
        server, interval = self._server, min(1.0, self._stall_timeout / 8)
        seen, last_beat = server.signs_of_life, time.monotonic()
        probing: asyncio.Task[None] | None = None
        in_doubt = False
        try:
            while True:
                await asyncio.sleep(interval)
                # Clients that give up on a frozen engine must not clear it, if a probe can settle the doubt.
                in_doubt = is_owed() or (in_doubt and self._probe is not None)
                if self._has_computed() or server.signs_of_life != seen:
                    working = True
                elif not in_doubt:
                    working = await self.check_health()
                else:  # an answer that is not streamed, a long prompt, or a frozen engine
                    silent = time.monotonic() - last_beat
                    working = silent > self._stall_timeout / 8 and await self._counters_moved()
                    if silent > self._stall_timeout / 3 and (probing is None or probing.done()):
                        await self.check_health()
                        probing = asyncio.create_task(self._send_probe())
                if working:
                    seen, last_beat, in_doubt = server.signs_of_life, time.monotonic(), False
                    beat()
        finally:
            if probing:
                probing.cancel()

    async def check_health(self) -> bool:
        """False if it is too slow to tell. Raises StartupError after two bad answers in a row."""
        try:
            if await self._server.health():
                await asyncio.sleep(SECOND_LOOK)
                if ailment := await self._server.health():
                    raise StartupError(f"{self._server.dialect.title} at {self._server.url} {ailment}")
        except asyncio.TimeoutError:
            return False
        return True

    def _has_computed(self) -> bool:
        if self._cpu_seconds is None:
            return False
        (then, used), self._cpu_reading = self._cpu_reading, (time.monotonic(), self._cpu_seconds())
        return self._cpu_reading[1] - used > BUSY_SHARE * (self._cpu_reading[0] - then)

    async def _counters_moved(self) -> bool:
        try:
            page = await self._server.read("/metrics", timeout=self._stall_timeout / 4)
        except (Refused, *UNREACHABLE):
            return False
        earlier = self._counters
        self._counters = self._server.dialect.progress_metrics.findall(page.decode(errors="replace"))
        return earlier is not None and self._counters != earlier

    async def _send_probe(self) -> None:
        """For a server without counters."""
        if self._probe:
            with suppress(Refused, *UNREACHABLE):
                await self._server.read(*self._probe, timeout=self._stall_timeout)
                self._server.signs_of_life += 1
