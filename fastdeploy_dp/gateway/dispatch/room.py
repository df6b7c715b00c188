"""How much work a rank may have. Any more would wait in the engine, where we cannot reorder it."""

import math

from fastdeploy_dp.ipc.messages import Load

ADAPT_INTERVAL = 0.5
# A rank has in hand the requests that it will begin in this many seconds, so that its batch stays full.
LEAD_SECONDS = 0.1
# How many it may have beyond those that it runs. This falls while they pile up, and rises while none waits.
MIN_HEADROOM, MAX_HEADROOM = 2, 256
KV_GROWTH = 1.06  # of the learned KV limit, in each interval in which nothing waits in the engine


class Room:
    """`max_sequences` is the limit that the rank has announced, or 0."""

    def __init__(self, max_sequences: int, now: float, endings: float) -> None:
        self._max_sequences = max_sequences or math.inf
        self._headroom = MAX_HEADROOM
        # The KV tokens that its jobs may reserve. That can be far more than it has, since they share prefixes
        # and end early. So we learn it, from how much was reserved when requests had to wait in the engine.
        self.kv_limit = math.inf
        self._ceiling = math.inf  # since the engine said that it is full
        self._endings_per_second = 0.0
        self._growth = 0  # of the batch, in the latest interval
        self._adapted_at, self._endings, self._running = now, endings, 0

    def limit(self, load: Load) -> float:
        learned = load.running + self._headroom + 2 * self._growth
        return min(min(self._max_sequences, learned) + self._in_hand, self._ceiling)

    @property
    def _in_hand(self) -> int:
        """0 if places come free so rarely that the gap until the next request costs nothing."""
        return math.ceil(self._endings_per_second * LEAD_SECONDS) if self._endings_per_second > 2 else 0

    def on_full(self, open_sequences: float) -> None:
        """The engine has refused a request, and has these left."""
        self._ceiling = min(self._ceiling, open_sequences)

    def on_taken_back(self) -> None:
        """That attempt's end says nothing of how quickly places come free."""
        self._endings += 1

    def adapt(
        self, now: float, load: Load, endings: float, reserved_kv: float, *, is_in_demand: bool
    ) -> None:
        """Call it on a timer. `endings` counts the attempts that have ever ended on the rank."""
        if (seconds := now - self._adapted_at) < ADAPT_INTERVAL:
            return
        rate = (endings - self._endings) / seconds
        self._endings_per_second = max(rate, (rate + 2 * self._endings_per_second) / 3)  # it falls slowly
        self._growth = max(load.running - self._running, 0)
        self._adapted_at, self._endings, self._running = now, endings, load.running
        self._ceiling = self._ceiling * 1.1 + 1
        if not load.waiting:
            self._headroom = min(self._headroom * 2, MAX_HEADROOM) if is_in_demand else MAX_HEADROOM
            self.kv_limit = self.kv_limit * KV_GROWTH if is_in_demand else math.inf
        elif load.waiting > MIN_HEADROOM + self._in_hand:
            self._headroom = max(self._headroom // 2 if self._growth else 0, MIN_HEADROOM)
            self.kv_limit = reserved_kv * (load.running + MIN_HEADROOM) / (load.running + load.waiting)
