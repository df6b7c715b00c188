"""Whether an engine is paused or asleep, or has no weights."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

NOTICE = 2.0  # seconds until API servers know of a pause; a heartbeat tells them
NO_WEIGHTS = "its health check says that it has no weights"

log = logging.getLogger(__name__)


class Pause:
    """API servers send a paused rank no request. It stays paused for as long as there is any reason."""

    def __init__(self) -> None:
        self.reasons: set[str] = set()
        self.on_change: Callable[[], None] = lambda: None
        self._since: float | None = None
        self._ended = asyncio.Event()

    @property
    def is_on(self) -> bool:
        return self._since is not None

    @property
    def is_by_operator(self) -> bool:
        return bool(self.reasons - {NO_WEIGHTS})

    def set(self, reason: str, applies: bool) -> None:
        self.reasons = self.reasons | {reason} if applies else self.reasons - {reason}
        if self.reasons and not self.is_on:
            log.warning("the engine gets no requests, because %s", reason)
            self._since, self._ended = time.monotonic(), asyncio.Event()
            self.on_change()
        elif self.is_on and not self.reasons:
            log.info("the engine gets requests again")
            self._since = None
            self._ended.set()
            self.on_change()

    async def wait_until_known(self) -> None:
        """Returns when API servers know of the pause, or when it has ended."""
        if self._since is not None:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), self._since + NOTICE - time.monotonic())
