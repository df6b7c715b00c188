"""Decides where a request for an external engine runs, and which prefill rank takes part."""

from dataclasses import replace

from fastdeploy_dp.gateway.job import BaseJob
from fastdeploy_dp.gateway.placement import Place, Placer, Pools
from fastdeploy_dp.gateway.relay.job import RelayJob
from fastdeploy_dp.routing.policies import Candidates


class RelayPlacer(Placer):
    def _feeding_ranks(self, prefill_ranks: list[int], fed: dict[int, list[int]]) -> list[int]:
        return prefill_ranks  # the engines move the KV themselves, so there is no trial to pass

    def for_suspect(self, job: BaseJob) -> Place | None:
        direct = super().for_suspect(job)
        assert isinstance(job, RelayJob)
        return direct and self._with_prefill(direct, job, self._pools[job.model_version])

    def place(self, job: BaseJob) -> Place | None:
        assert isinstance(job, RelayJob)
        if (pools := self._pools.get(job.model_version)) is None:
            return None
        serving = pools.serving
        if job.shunned_rank is not None and (others := set(serving.ranks.tolist()) - {job.shunned_rank}):
            serving = Candidates.of(others)
        return self._with_prefill(self._at(self._choose(self._serving, job, serving), job), job, pools)

    def _with_prefill(self, direct: Place, job: RelayJob, pools: Pools) -> Place | None:
        role, pairing = direct.link.member.role, direct.link.announcement.pairing
        if role == "mixed" or not pairing or not job.generates:
            return direct
        feeding = pools.feeding if role == "decode" else None
        if pairing == "together":  # neither side can answer alone
            if feeding is None:
                return None
            return replace(direct, beside=self._at(self._choose(self._feeding, job, feeding), job))
        if job.added_fields:
            return replace(direct, uncached_tokens=0, use_ticket=True)
        is_worth_it = direct.uncached_tokens >= self._min_prefill_tokens
        if feeding and is_worth_it and job.is_one_sequence and not job.has_sent and not job.failures:
            return self._at(self._choose(self._feeding, job, feeding), job, hand_off=True)
        return direct
