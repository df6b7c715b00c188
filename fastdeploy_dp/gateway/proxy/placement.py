"""Decides which ranks get a request for an external engine, and whether a failed one is tried again.

Prefill and decode engines move the KV themselves. They pair up in one of two ways:

- "in turn" (vLLM): the prefill rank gets the request first. Its answer has fields that tell the decode rank
  where the KV is. A decode rank can also do without.
- "together" (FastDeploy): both ranks get the request at once, and neither can answer alone.
"""

from dataclasses import dataclass

from fastdeploy_dp.external.attempt import Failure
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.gateway.proxy.job import ProxyJob

MAX_ATTEMPTS = 4  # without new output; those on ranks that have since been ejected do not count
# Retries that help are free. Those of requests that fail anyway are paid from a budget, so that a fault that
# all ranks share, or a client that repeats a bad request, adds only a tenth to the load.
BUDGET, EARNED_PER_REQUEST = 100.0, 0.1


@dataclass(frozen=True)
class Placement:
    link: RankLink
    is_prefill_only: bool = False
    has_kv: bool = False  # a prefill rank has already computed the prompt
    prefill_link: RankLink | None = None  # gets the request at the same time


def place(job: ProxyJob, pool: RankPool, ranks: RanksByRole, min_prefill_tokens: int) -> Placement | None:
    """None if the job has to wait."""
    link = pool.choose(job, ranks.answering)
    pairing = link.announcement.pairing
    if link.role == "mixed" or not pairing or not job.can_split:
        return Placement(link)
    prefill = ranks.prefill if link.role == "decode" else None
    if pairing == "together":
        return Placement(link, prefill_link=pool.choose(job, prefill, "prefill")) if prefill else None
    if job.kv_fields is not None:
        return Placement(link, has_kv=True)
    is_first_try = not (job.sent.has_any or job.failed_on or is_suspect(job))
    if (
        prefill
        and is_first_try
        and job.is_one_sequence
        and pool.uncached_tokens(job, link) >= min_prefill_tokens
    ):
        return Placement(pool.choose(job, prefill, "prefill"), is_prefill_only=True)
    return Placement(link)


class RetryPolicy:
    """For a request that an engine has failed although it looks healthy."""

    def __init__(self, pool: RankPool) -> None:
        self._pool = pool
        self._balance = BUDGET

    def on_request(self) -> None:
        self._balance = min(self._balance + EARNED_PER_REQUEST, BUDGET)

    def allows(self, job: ProxyJob, failure: Failure) -> bool:
        """`job.failed_on` must already include this failure."""
        weights = job.binding.needed if job.binding.first else job.binding.required
        usable = self._pool.usable_links(job.required_name, weights)
        untried = {link for link in usable if link.role != "prefill"} - set(job.failed_on)
        if failure.is_clients:
            return bool(untried and job.refers_to_state and failure.answer and failure.answer.status == 404)
        # A rank that has answered with an error would do so again. A broken connection may be a single event.
        has_somewhere_to_go = bool(untried or not failure.answer or not set(usable) & set(job.failed_on))
        attempts = sum(link.health == "ok" for link in job.failed_on)
        is_bounded = attempts < MAX_ATTEMPTS and len(job.failed_on) < MAX_ATTEMPTS + len(usable)
        if has_somewhere_to_go and is_bounded and self._balance >= 1:
            return True
        self._balance = max(self._balance - (len(job.failed_on) - 1), 0)
        return False
