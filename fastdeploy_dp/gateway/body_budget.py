"""The memory that request bodies may take while they arrive, shared by all API servers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import ApiError

TINY_BODY_BYTES = 64 << 10  # never refused; like headers, these are bounded by the limit on connections
SMALL_BODY_BYTES = 1 << 20  # only these may use the last eighth of the budget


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
        self._budget = cfg.body_budget_bytes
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
                f"request bodies that are still arriving fill their budget of {self._budget} bytes; "
                "retry shortly, or raise --body-budget-bytes"
            )
            raise ApiError(429, message, code="overloaded")

    def add(self, count: int) -> None:
        self._held[self._server] += count
