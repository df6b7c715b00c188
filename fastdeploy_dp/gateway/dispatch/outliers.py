"""Keeps requests away from ranks that look healthy, but fail them or are far slower than their peers.

Real requests only raise a doubt, since they differ and may be at fault themselves. To settle it, we send the
same probe to the doubted rank and to a peer, and compare. The same comparison readmits a rank.
"""

import logging
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low
from typing import TYPE_CHECKING

from fastdeploy_dp.gateway.dispatch.probes import ProbeResult
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink
from fastdeploy_dp.ipc.counters import Column, Health
from fastdeploy_dp.ipc.messages import Retire

if TYPE_CHECKING:
    from fastdeploy_dp.gateway.dispatch.dispatcher import Dispatcher

FAILURES = 3  # in a row, to raise a doubt; or of requests that another rank then served, to eject
SUCCESS_CREDIT = 0.25  # a success makes up for this much of such a failure
SLOWDOWN = 3.0  # a rank is slow if it needs this many times as long as its peers
# A rank's pace is the median seconds per token of its latest answers, so one long wait changes nothing.
PACE_SAMPLES, MIN_PACE_SAMPLES = 9, 5
PACE_NOISE = 0.005  # seconds per token; a smaller difference between two ranks raises no doubt
PROBE_NOISE = 0.01  # seconds; a smaller difference between two probes means nothing
MAX_AVOIDED_SHARE = 2 / 3
MAX_RECHECK_SECONDS = 30.0  # the wait doubles from one second, each time that a rank is found at fault

log = logging.getLogger(__name__)


@dataclass
class _Record:
    failures_in_a_row: int = 0
    proven_failures: float = 0
    last_failure: str = ""
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=PACE_SAMPLES))
    findings: int = 0  # how often it was found at fault; it falls with time while the rank is well
    next_check: float = 0.0
    failing_probes_since: float | None = None
    probed: dict[RankLink, ProbeResult | None] = field(default_factory=dict)  # the comparison under way


class OutlierDetector:
    """Each API server has one, and judges by its own requests."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._records: dict[RankLink, _Record] = {}
        self._next_pace_check = 0.0

    def on_new_rank(self, link: RankLink) -> None:
        self._records[link] = _Record()

    def on_rank_gone(self, link: RankLink) -> None:
        del self._records[link]

    def on_disconnected(self, link: RankLink) -> None:
        """Its probes are lost, so the comparisons that wait for them must begin again."""
        for record in self._records.values():
            if link in record.probed:
                record.probed = {}

    # What backends observe.

    def on_failure(self, link: RankLink, reason: str) -> None:
        record = self._records[link]
        record.failures_in_a_row += 1
        record.last_failure = reason
        if record.failures_in_a_row >= FAILURES:
            self._compare(link)

    def on_served_elsewhere(self, link: RankLink) -> None:
        """A request that this rank failed has worked on another, so it was not the request's fault."""
        if (record := self._records.get(link)) and link.health != "ejected":
            record.proven_failures += 1
            if record.proven_failures >= FAILURES:
                self._avoid(link, "ejected", f"fails requests that other ranks serve: {record.last_failure}")

    def on_success(self, link: RankLink, seconds_per_token: float) -> None:
        record = self._records[link]
        record.failures_in_a_row = 0
        record.proven_failures = max(record.proven_failures - SUCCESS_CREDIT, 0)
        record.paces.append(seconds_per_token)

    # Checks.

    def tick(self, now: float) -> None:
        if now < self._next_pace_check:
            return
        self._next_pace_check = now + 0.5
        lagging = self._lagging_links()
        for link, record in self._records.items():
            if link in lagging or link.health in ("ejected", "slow"):
                self._compare(link)
            elif record.findings and now > record.next_check + MAX_RECHECK_SECONDS:
                record.findings, record.next_check = record.findings - 1, now

    def _lagging_links(self) -> set[RankLink]:
        """Those whose requests take far longer than on the usual rank of their model and role."""
        kinds: dict[object, dict[RankLink, float]] = {}
        for link, record in self._records.items():
            # With expert parallelism, a rank's pace is that of the ranks that it calls, and proves nothing.
            if link.health == "ok" and len(record.paces) >= MIN_PACE_SAMPLES and not link.member.experts:
                kinds.setdefault((link.backend, link.role), {})[link] = median_low(record.paces)
        lagging = set()
        for paces in kinds.values():
            limit = SLOWDOWN * median_low(paces.values()) + PACE_NOISE
            lagging |= {link for link, pace in paces.items() if pace > limit}
        return lagging

    def _compare(self, link: RankLink) -> None:
        record = self._records[link]
        if record.probed or self._dispatcher.clock() < record.next_check:
            return
        peers = [
            peer for peer in link.backend.pool.usable_links() if peer is not link and peer.health == "ok"
        ]
        if not peers and link.health == "ok":
            return
        best = sorted(peers, key=lambda peer: (self._records[peer].failures_in_a_row, peer.role != link.role))
        record.probed = dict.fromkeys([link, *best[:1]])
        for probed in list(record.probed):
            self._dispatcher.probes.send(probed, partial(self._on_probe, link, record.probed, probed))

    def _on_probe(
        self,
        link: RankLink,
        results: dict[RankLink, ProbeResult | None],
        probed: RankLink,
        result: ProbeResult,
    ) -> None:
        results[probed] = result
        record = self._records.get(link)
        if record and record.probed is results and all(results.values()):
            record.probed = {}
            own, *peers = filter(None, results.values())
            self._judge(link, own, next((peer for peer in peers if not peer.error), None))

    def _judge(self, link: RankLink, own: ProbeResult, peer: ProbeResult | None) -> None:
        """`peer` is None if there is none, or if it failed too. A fault that all ranks have ejects none."""
        record, now = self._records[link], self._dispatcher.clock()
        record.failing_probes_since = (record.failing_probes_since or now) if own.error and peer else None
        if own.error and peer:
            self._avoid(link, "ejected", f"fails a probe that another rank answers: {own.error}")
            self._replace_if_hopeless(link, now - (record.failing_probes_since or now))
        elif peer and own.seconds > SLOWDOWN * peer.seconds + PROBE_NOISE:
            self._avoid(
                link, "slow", f"needs {own.seconds:.2g} s for a probe, and another rank {peer.seconds:.2g} s"
            )
        else:
            self._records[link] = _Record(findings=record.findings, next_check=now + 1)
            if link.health in ("ejected", "slow"):
                log.info("rank %d gets its share of requests again", link.rank)
                link.set_health("ok")

    def _avoid(self, link: RankLink, health: Health, reason: str) -> None:
        record, links = self._records[link], link.backend.pool.links.values()
        avoided = sum(other.health != "ok" for other in links if other is not link)
        record.next_check = self._dispatcher.clock() + min(2.0**record.findings, MAX_RECHECK_SECONDS)
        record.findings = min(record.findings + 1, 6)
        if link.health == "unreachable" or (
            link.health == "ok" and avoided + 1 > MAX_AVOIDED_SHARE * len(links)
        ):
            return
        if health != link.health:
            log.warning("rank %d is %s, because it %s", link.rank, health, reason)
        link.set_health(health, reason)

    def _replace_if_hopeless(self, link: RankLink, failing_for: float) -> None:
        """Only once it has no request that it might still finish."""
        dispatcher = self._dispatcher
        is_idle = not dispatcher.counters.total(link.rank, Column.OPEN)
        if link.health == "ejected" and failing_for > dispatcher.cfg.stall_timeout and is_idle:
            link.channel.send(Retire(f"it {link.health_reason}"))
