"""Decides whether a request that a healthy-looking engine has failed is tried again."""

from fastdeploy_dp.gateway.dispatch.rank_pool import RankPool
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc.proxy import ProxyFailure

MAX_ATTEMPTS = 4  # without new output; those on ranks that have since been ejected do not count
# Retries that help are free. Those of requests that fail anyway are paid from a budget, so that a fault that
# all ranks share, or a client that repeats a bad request, adds only a tenth to the load.
BUDGET, EARNED_PER_REQUEST = 100.0, 0.1


class RetryPolicy:
    def __init__(self, pool: RankPool) -> None:
        self._pool = pool
        self._balance = BUDGET

    def on_request(self) -> None:
        self._balance = min(self._balance + EARNED_PER_REQUEST, BUDGET)

    def allows(self, job: ProxyJob, failure: ProxyFailure) -> bool:
        """`job.failed_on` must already include this failure."""
        usable = self._pool.usable_links(job.required_name)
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
