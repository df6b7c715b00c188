"""The memory that all API servers may use for arriving requests and for unread answers."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError

TINY_BODY_BYTES = 64 << 10  # never refused; like headers, these are bounded by the limit on connections
SMALL_BODY_BYTES = 1 << 20  # only these may use the last eighth of the budget
# While the budget is scarce, a client that holds a part of it must move this much in each interval.
PROGRESS_INTERVAL = 5.0
MIN_PROGRESS_BYTES = 64 << 10
STALL_CHECK_INTERVAL = 0.25


class BodyBudget:
    """Counts the bytes that have come, not those that a header promises, so an idle client takes nothing."""

    def __init__(
        self, cfg: Config, held: NDArray[np.int64], server: int, on_refusal: Callable[[], None]
    ) -> None:
        """`held` is in shared memory, with a count for each API server."""
        self.reconfigure(cfg)
        self._held, self._server = held, server
        self._on_refusal = on_refusal

    def reconfigure(self, cfg: Config) -> None:
        self._budget, self._max_body = cfg.body_budget_bytes, cfg.max_body_bytes
        self._for_large_bodies = max(self._budget - self._budget // 8, cfg.max_body_bytes)

    @property
    def is_scarce(self) -> bool:
        return bool(self._held.sum() > self._budget // 2)

    def check_room(self, count: int, body_size: int) -> None:
        """Raises ApiError unless a body of `body_size` bytes may take `count` more."""
        limit = self._budget if body_size <= SMALL_BODY_BYTES else self._for_large_bodies
        if body_size > TINY_BODY_BYTES and self._held.sum() + count > limit:
            self._on_refusal()
            message = (
                f"uploads and unread answers fill their budget of {self._budget} bytes; "
                "retry shortly, or raise --body-budget-bytes"
            )
            raise ApiError(429, message, code="overloaded")

    def check_room_for_answer(self, size: int) -> None:
        """Unlike a request, an answer may be over --max-body-bytes. It must still pass an empty budget."""
        self.check_room(min(size, self._max_body), size)

    def add(self, count: int) -> None:
        self._held[self._server] += count


class StallCheck:
    """Tells when a client holds memory that others need, and has stopped sending or reading."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._moved, self._since = 0, time.monotonic()

    def has_stalled(self, moved: int) -> bool:
        """`moved` is the number of bytes so far. Ask every STALL_CHECK_INTERVAL."""
        if moved >= self._moved + MIN_PROGRESS_BYTES:
            self._moved, self._since = moved, time.monotonic()
        return time.monotonic() - self._since > PROGRESS_INTERVAL and self._budget.is_scarce
