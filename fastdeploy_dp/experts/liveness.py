"""Tells a frozen peer from a busy one. It has no socket and no clock.

A call can take seconds while its peer is in a long prefill, so a timeout would either be slow or compute
much twice. Instead, a caller that waits pings the peer, where a side thread reports the CPU time of the
thread that answers calls. A peer is silent if no ping is answered, or if that time stands still.
"""

import math

from fastdeploy_dp.ipc.experts import Pong

PING_INTERVAL = 0.04
SILENT_AFTER = 0.2  # seconds from the first ping that has shown no progress
# Other copies are preferred for this long afterwards, or a peer that keeps stalling would delay every step.
AVOIDED_SECONDS = 5.0


class Liveness:
    def __init__(self) -> None:
        self.is_silent = False
        self._next_ping = 0.0
        self._doubted_since = math.inf
        self._avoided_until = 0.0
        self._cpu_ns = 0

    def on_call(self, now: float) -> None:
        self.on_answer()
        self._next_ping = now + PING_INTERVAL

    def on_answer(self) -> None:
        self.is_silent, self._doubted_since = False, math.inf

    def on_pong(self, pong: Pong) -> None:
        # A peer without calls is waiting for ours to cross the network, or has just answered it.
        if not pong.has_calls or pong.cpu_ns != self._cpu_ns:
            self.on_answer()
        self._cpu_ns = pong.cpu_ns

    def check(self, now: float) -> bool:
        """Call it while a call is open, after reading what has arrived. Returns whether to send a ping."""
        if now - self._doubted_since > SILENT_AFTER:
            self.is_silent, self._avoided_until = True, now + AVOIDED_SECONDS
        if now < self._next_ping:
            return False
        self._next_ping, self._doubted_since = now + PING_INTERVAL, min(self._doubted_since, now)
        return True

    def is_avoided(self, now: float) -> bool:
        return now < self._avoided_until
