"""Keeps track of probes: tiny requests of our own, which show whether a rank works and how fast."""

from collections.abc import Callable
from typing import NamedTuple

from fastdeploy_dp.gateway.dispatch.job import RankLink


class ProbeResult(NamedTuple):
    seconds: float
    error: str | None


class Probes:
    """A probe has no timeout. A rank that never answers is replaced, and its probes then get no result."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._open: dict[int, tuple[RankLink, float, Callable[[ProbeResult], None]]] = {}  # by key

    def expect(self, key: int, link: RankLink, on_result: Callable[[ProbeResult], None]) -> None:
        self._open[key] = link, self._clock(), on_result

    def on_answer(self, key: int, error: str | None = None) -> None:
        """For backends. Any other key is ignored. /status shows `error`, so it must not quote a request."""
        if probe := self._open.pop(key, None):
            _, sent_at, on_result = probe
            on_result(ProbeResult(self._clock() - sent_at, error))

    def waits_for(self, link: RankLink) -> bool:
        return any(probe[0] is link for probe in self._open.values())

    def forget(self, link: RankLink) -> None:
        self._open = {key: probe for key, probe in self._open.items() if probe[0] is not link}
