"""The outlier detector's decisions, without a dispatcher."""

import random
from types import SimpleNamespace

import pytest

from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.dispatch.outliers import COMPARISONS, FAILURES, OutlierDetector
from fastdeploy_dp.gateway.dispatch.probes import ProbeResult

QUICK, SLOW, FAILED = ProbeResult(0.01, None), ProbeResult(1, None), ProbeResult(0.01, "status 500")


class Ranks:
    def __init__(self, count):
        self.detector, self.now, self.comparisons = OutlierDetector(), 1.0, 0
        model = SimpleNamespace(model_version="one", probe=None)
        members = (SimpleNamespace(rank=rank, role="mixed", experts=None) for rank in range(count))
        self.links = [RankLink(member, model, None) for member in members]
        for link in self.links:
            self.detector.on_new_rank(link)

    def doubt(self, rank):
        for _ in range(FAILURES):
            self.detector.on_failure(self.links[rank], "status 500")

    def tick(self, answer):
        self.now += 0.2
        for decision in self.detector.decide(self.now, lambda _: self.links):
            self.comparisons += 1
            for link in decision.results:
                for verdict in self.detector.on_probe(decision, link, answer(link.rank), self.now):
                    verdict.link.health = verdict.health

    def compare(self, *results):
        """Rank 0 answers its next probes so, and its peer quickly. Returns its health."""
        for result in results:
            before = self.comparisons
            for _ in range(1000):
                self.tick(lambda rank, result=result: QUICK if rank else result)
                if self.comparisons > before:
                    break
        return self.links[0].health


@pytest.mark.parametrize(("bad", "health"), [(SLOW, "slow"), (FAILED, "ejected")])
def test_health_changes_only_when_several_comparisons_in_a_row_agree(bad, health):
    ranks, too_few = Ranks(2), COMPARISONS - 1
    ranks.doubt(0)
    assert ranks.compare(*[bad] * too_few, QUICK, bad) == "ok" and ranks.comparisons == COMPARISONS
    ranks.doubt(0)
    assert ranks.compare(*[bad] * too_few) == "ok"
    assert ranks.compare(bad) == health
    assert ranks.compare(*[QUICK] * too_few, bad, *[QUICK] * too_few) == health
    assert ranks.compare(QUICK) == "ok"


def test_a_fault_that_all_ranks_have_ejects_none():
    ranks = Ranks(3)
    for _ in range(100):
        ranks.doubt(0)
        ranks.tick(lambda rank: FAILED)
    assert ranks.comparisons and {link.health for link in ranks.links} == {"ok"}


@pytest.mark.parametrize("seed", range(5))
def test_a_third_of_the_ranks_stay_in_use_and_all_come_back(seed):
    rng, ranks, most = random.Random(seed), Ranks(6), 0
    for step in range(2000):
        if step % 100 == 0:
            answers = [rng.choice([QUICK, SLOW, FAILED, FAILED]) for _ in ranks.links]
        ranks.doubt(rng.randrange(6))
        ranks.tick(answers.__getitem__)
        most = max(most, sum(link.health != "ok" for link in ranks.links))
    assert 0 < most <= 4
    for _ in range(200):
        ranks.tick(lambda rank: QUICK)
    assert {link.health for link in ranks.links} == {"ok"}
