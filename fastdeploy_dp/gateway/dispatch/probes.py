"""Sends a rank a tiny request of our own, to learn whether it works and how fast."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher
    from fastdeploy_dp.gateway.dispatch.rank_link import RankLink


class ProbeResult(NamedTuple):
    seconds: float
    error: str | None


class Probes:
    """A probe has no timeout. A rank that never answers is replaced, and its probes then get no result."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._open: dict[int, tuple[RankLink, float, Callable[[ProbeResult], None]]] = {}  # by key

    def send(self, link: "RankLink", on_result: Callable[[ProbeResult], None]) -> None:
        key = self._dispatcher.new_key()
        self._open[key] = link, self._dispatcher.clock(), on_result
        link.backend.send_probe(link, key)

    def on_answer(self, key: int, error: str | None = None) -> None:
        """For backends. Any other key is ignored."""
        if probe := self._open.pop(key, None):
            _, sent_at, on_result = probe
            on_result(ProbeResult(self._dispatcher.clock() - sent_at, error))

    def waits_for(self, link: "RankLink") -> bool:
        return any(probe[0] is link for probe in self._open.values())

    def forget(self, link: "RankLink") -> None:
        self._open = {key: probe for key, probe in self._open.items() if probe[0] is not link}
