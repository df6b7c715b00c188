"""Decides whether a prefill rank takes part in a request for an external engine. The engines move the KV.

They pair up in one of two ways:

- "in turn" (vLLM): the prefill rank gets the request first. Its answer has fields that tell the decode rank
  where the KV is. A decode rank can also do without.
- "together" (FastDeploy): both ranks get the request at once, and neither can answer alone.
"""

from dataclasses import dataclass

from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool, RanksByRole
from fastdeploy_dp.gateway.proxy.job import ProxyJob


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
    if job.kv_fields:
        return Placement(link, has_kv=True)
    is_first_try = not (job.has_sent or job.failed_on or is_suspect(job))
    if (
        prefill
        and is_first_try
        and job.is_one_sequence
        and pool.uncached_tokens(job, link) >= min_prefill_tokens
    ):
        return Placement(pool.choose(job, prefill, "prefill"), is_prefill_only=True)
    return Placement(link)
