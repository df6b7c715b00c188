"""The launcher's clock, which stands still while the launcher does."""

import time
from collections.abc import Callable

TICK = 0.25  # the launcher reconciles at least this often


class RunningClock:
    """Counts a gap between two readings as two ticks at most.

    After Ctrl-Z or a paused machine, the children's heartbeats are only unread. With the system's clock,
    the launcher would wake up and take every child for frozen.
    """

    def __init__(self, monotonic: Callable[[], float] = time.monotonic, seconds: float = 0.0) -> None:
        self._monotonic = monotonic
        self._last_reading = monotonic()
        self._seconds = seconds

    def now(self) -> float:
        reading = self._monotonic()
        self._seconds += min(reading - self._last_reading, 2 * TICK)
        self._last_reading = reading
        return self._seconds
