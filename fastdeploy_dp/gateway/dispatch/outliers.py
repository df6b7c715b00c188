"""Keeps requests away from ranks that look healthy, but fail them or are far slower than their peers.

Real requests only raise a doubt, since they differ and may be at fault themselves. To settle it, we send the
same probe to the doubted rank and to a peer, and compare. A rank's health changes only when several
comparisons in a row agree, since any one probe may meet a busy moment. The same rule readmits a rank.

The detector is told what has happened and what time it is, and returns what the dispatcher should do.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median_low

from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.dispatch.probes import ProbeResult
from fastdeploy_dp.ipc.counters import Health

FAILURES = 3  # in a row, to raise a doubt; or of requests that another rank then served, to eject
SUCCESS_CREDIT = 0.25  # a success makes up for this much of such a failure
SLOWDOWN = 3.0  # a rank is slow if it needs this many times as long as its peers
# A rank's pace is the median seconds per token of its latest answers, so one long wait changes nothing.
PACE_SAMPLES, MIN_PACE_SAMPLES = 9, 5
PACE_NOISE = 0.005  # seconds per token; a smaller difference between two ranks raises no doubt
PROBE_NOISE = 0.01  # seconds; a smaller difference between two probes means nothing
COMPARISONS = 3  # that must agree before a rank's health changes
COMPARISON_GAP = 0.5  # seconds between them, unless the rank has failed its probe
MAX_AVOIDED_SHARE = 2 / 3
MAX_RECHECK_SECONDS = 30.0  # the wait doubles from one second, each time that a rank is found at fault


@dataclass(eq=False)
class ProbePair:
    """Send a probe to each rank in `results`, and pass each result to `on_probe`."""

    link: RankLink
    results: dict[RankLink, ProbeResult | None]  # the doubted rank's first


@dataclass(frozen=True)
class SetHealth:
    link: RankLink
    health: Health
    reason: str = ""  # follows "it", as in "it fails a probe"


@dataclass
class _Record:
    failures_in_a_row: int = 0
    proven_failures: float = 0
    last_failure: str = ""
    paces: deque[float] = field(default_factory=lambda: deque(maxlen=PACE_SAMPLES))
    findings: int = 0  # how often it was found at fault; it falls with time while the rank is well
    next_check: float = 0.0
    failing_probes_since: float | None = None
    comparison: ProbePair | None = None  # that is under way
    verdicts: list[Health] = field(default_factory=list)  # the latest that agree, if not with its health


class OutlierDetector:
    """Each API server has one, and judges by its own requests."""

    def __init__(self) -> None:
        self._records: dict[RankLink, _Record] = {}
        self._next_pace_check = 0.0

    def on_new_rank(self, link: RankLink) -> None:
        self._records[link] = _Record()

    def on_rank_gone(self, link: RankLink) -> None:
        del self._records[link]

    def on_disconnected(self, link: RankLink) -> None:
        """Its probes are lost, so the comparisons that wait for them must begin again."""
        for record in self._records.values():
            if record.comparison and link in record.comparison.results:
                record.comparison = None

    # What backends observe.

    def on_failure(self, link: RankLink, reason: str) -> None:
        """/status shows `reason`, so it must not quote a request."""
        record = self._records[link]
        record.failures_in_a_row += 1
        record.last_failure = reason

    def on_served_elsewhere(self, link: RankLink) -> None:
        """A request that this rank failed has worked on another, so it was not the request's fault."""
        if (record := self._records.get(link)) and link.health != "ejected":
            record.proven_failures += 1

    def on_success(self, link: RankLink, seconds_per_token: float) -> None:
        record = self._records[link]
        record.failures_in_a_row = 0
        record.proven_failures = max(record.proven_failures - SUCCESS_CREDIT, 0)
        record.paces.append(seconds_per_token)

    # Decisions.

    def decide(
        self, now: float, usable_peers: Callable[[RankLink], list[RankLink]]
    ) -> Iterator[ProbePair | SetHealth]:
        """Carry out each decision before taking the next."""
        lagging: set[RankLink] = set()
        if now >= self._next_pace_check:
            self._next_pace_check, lagging = now + 0.5, self._lagging_links()
        for link, record in self._records.items():
            if record.proven_failures >= FAILURES:
                record.proven_failures = 0
                reason = f"fails requests that other ranks serve: {record.last_failure}"
                yield from self._avoid(SetHealth(link, "ejected", reason), now)
            is_doubted = record.failures_in_a_row >= FAILURES or record.verdicts or link in lagging
            if is_doubted or link.health in ("ejected", "slow"):
                if not record.comparison and now >= record.next_check:
                    yield from self._compare(link, usable_peers(link))
            elif record.findings and now > record.next_check + MAX_RECHECK_SECONDS:
                record.findings, record.next_check = record.findings - 1, now

    def on_probe(
        self, comparison: ProbePair, probed: RankLink, result: ProbeResult, now: float
    ) -> Iterator[SetHealth]:
        comparison.results[probed] = result
        record = self._records.get(comparison.link)
        if record and record.comparison is comparison and all(comparison.results.values()):
            record.comparison = None
            own, *peers = filter(None, comparison.results.values())
            if len({bool(each.announcement.probe) for each in comparison.results}) > 1:
                own = own._replace(seconds=0)  # half a prefill/decode pair gets only a health check
            yield from self._judge(comparison.link, own, next((p for p in peers if not p.error), None), now)

    def failing_for(self, link: RankLink, now: float) -> float:
        """Seconds for which the rank has failed each probe that a peer answered."""
        record = self._records.get(link)
        return now - record.failing_probes_since if record and record.failing_probes_since else 0.0

    def _lagging_links(self) -> set[RankLink]:
        """Those whose requests take far longer than on the usual rank of their model and role."""
        kinds: dict[object, dict[RankLink, float]] = {}
        for link, record in self._records.items():
            # With expert parallelism, a rank's pace is that of the ranks that it calls, and proves nothing.
            if link.health == "ok" and len(record.paces) >= MIN_PACE_SAMPLES and not link.member.experts:
                kinds.setdefault((link.version, link.role), {})[link] = median_low(record.paces)
        lagging = set()
        for paces in kinds.values():
            limit = SLOWDOWN * median_low(paces.values()) + PACE_NOISE
            lagging |= {link for link, pace in paces.items() if pace > limit}
        return lagging

    def _compare(self, link: RankLink, usable: list[RankLink]) -> Iterator[ProbePair]:
        peers = [peer for peer in usable if peer is not link and peer.health == "ok"]
        peers.sort(key=lambda peer: (self._records[peer].failures_in_a_row, peer.role != link.role))
        if peers or link.health != "ok":
            self._records[link].comparison = comparison = ProbePair(link, dict.fromkeys([link, *peers[:1]]))
            yield comparison

    def _judge(
        self, link: RankLink, own: ProbeResult, peer: ProbeResult | None, now: float
    ) -> Iterator[SetHealth]:
        """`peer` is None if there is none, or if it failed too. A fault that all ranks have ejects none."""
        record, verdict = self._records[link], SetHealth(link, "ok")
        if peer and own.error:
            verdict = SetHealth(link, "ejected", f"fails a probe that another rank answers: {own.error}")
        elif peer and own.seconds > SLOWDOWN * peer.seconds + PROBE_NOISE:
            reason = f"needs {own.seconds:.2g} s for a probe, and another rank {peer.seconds:.2g} s"
            verdict = SetHealth(link, "slow", reason)
        record.failing_probes_since = (record.failing_probes_since or now) if peer and own.error else None
        record.verdicts = [each for each in record.verdicts if each == verdict.health] + [verdict.health]
        if verdict.health != link.health and len(record.verdicts) < COMPARISONS:
            record.next_check = now if own.error else now + COMPARISON_GAP
        elif verdict.health != "ok":
            yield from self._avoid(verdict, now)
        else:
            self._records[link] = _Record(findings=record.findings, next_check=now + 1)
            if link.health in ("ejected", "slow"):
                yield verdict

    def _avoid(self, verdict: SetHealth, now: float) -> Iterator[SetHealth]:
        link, record = verdict.link, self._records[verdict.link]
        others = [other for other in self._records if other.version == link.version and other is not link]
        has_room = sum(other.health != "ok" for other in others) + 1 <= MAX_AVOIDED_SHARE * (len(others) + 1)
        record.next_check = now + min(2.0**record.findings, MAX_RECHECK_SECONDS)
        record.findings, record.verdicts = min(record.findings + 1, 6), []
        if link.health in ("ejected", "slow") or (link.health == "ok" and has_room):
            yield verdict
