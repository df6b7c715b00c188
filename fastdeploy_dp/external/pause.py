"""Holds requests back while an engine has no weights, as when a trainer updates them."""

import asyncio
import logging
import time
from contextlib import suppress

NOTICE = 2.0  # seconds until API servers know of a pause; the next heartbeat tells them

log = logging.getLogger(__name__)


class Pause:
    """A paused rank shows as draining, so API servers send it requests only while no other is ready."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._ended = asyncio.Event()

    @property
    def is_on(self) -> bool:
        return self._since is not None

    def set(self, is_on: bool) -> None:
        if is_on and not self.is_on:
            log.warning("the engine has no weights; it gets no requests until they are back")
            self._since, self._ended = time.monotonic(), asyncio.Event()
        elif self.is_on and not is_on:
            log.info("the engine has its weights again")
            self._since = None
            self._ended.set()

    async def hold(self, timeout: float) -> bool:
        """Waits for the pause to end, for at most `timeout` seconds, and returns True.

        A request that came before its API server knew of the pause waits only until it does. The result is
        then False, and the API server must choose a rank again.
        """
        if self._since is None:
            return True
        until_known = self._since + NOTICE - time.monotonic()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), until_known if until_known > 0 else timeout)
        return until_known <= 0 or not self.is_on
