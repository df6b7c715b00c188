"""Gives a rank that has just become ready its share of the jobs that are queued on the others.

Without this, the requests of a dead rank would stay piled up on the survivors while its replacement idles.
"""

from collections.abc import Iterator

from fastdeploy_dp.gateway.dispatch.job import Job
from fastdeploy_dp.gateway.dispatch.quarantine import is_suspect
from fastdeploy_dp.gateway.dispatch.rank_link import RankLink

MIN_KEPT = 32  # a rank is probably already working on its first jobs


def jobs_to_take(newcomer: RankLink, now: float) -> Iterator[Job]:
    peers = [link for link in newcomer.backend.pool.usable_links() if link.role == newcomer.role]
    if newcomer not in peers:
        return
    fair_share = max(sum(len(link.jobs) for link in peers) // len(peers), MIN_KEPT)
    for link in peers:
        for job in list(link.jobs.values())[fair_share:]:
            if job.is_queued(now) and job.wanted_rank != link.rank and not is_suspect(job):
                yield job
