"""Computes a benchmark's throughput and latency from its streams.

A failed stream counts only towards the number of requests, the failures and the total duration.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastdeploy_dp.client.stream_record import StreamRecord

_MAX_REPORTED_CAUSES = 5


@dataclass(frozen=True)
class LatencyStats:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class BenchReport:
    """The field names are the keys of `bench --json`."""

    requests: int
    failed: int
    failures: dict[str, int]  # the most common causes, with their counts
    seconds: float
    # These two are None if the server does not report them.
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float | None
    output_tokens_per_second: float
    time_to_first_token_ms: LatencyStats | None
    inter_token_latency_ms: LatencyStats | None  # the gaps between consecutive events of a stream
    time_per_output_token_ms: LatencyStats | None  # each stream's mean, not counting its first token
    request_latency_ms: LatencyStats | None


def summarize(records: Sequence[StreamRecord]) -> BenchReport:
    succeeded = [each for each in records if not each.failure]
    timed = [each for each in succeeded if each.arrivals]
    causes = Counter(each.failure for each in records if each.failure)
    seconds = max(each.ended for each in records) - min(each.began for each in records)
    usages = [each.usage for each in succeeded if each.usage]
    prompt_tokens = _sum_known([usage.prompt_tokens for usage in usages])
    output_tokens = sum(each.output_tokens for each in succeeded)
    return BenchReport(
        requests=len(records),
        failed=causes.total(),
        failures=dict(causes.most_common(_MAX_REPORTED_CAUSES)),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=_sum_known(
            [u.prompt_tokens_details.cached_tokens for u in usages if u.prompt_tokens_details]
        ),
        output_tokens=output_tokens,
        requests_per_second=len(succeeded) / seconds,
        prompt_tokens_per_second=prompt_tokens and prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=_latency_stats([each.arrivals[0] - each.began for each in timed]),
        inter_token_latency_ms=_latency_stats([b - a for each in timed for a, b in pairwise(each.arrivals)]),
        time_per_output_token_ms=_latency_stats(
            [(r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in timed if r.output_tokens > 1]
        ),
        request_latency_ms=_latency_stats([each.ended - each.began for each in succeeded]),
    )


def _sum_known(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _latency_stats(seconds: list[float]) -> LatencyStats | None:
    if not seconds:
        return None
    milliseconds = np.array(seconds) * 1000
    return LatencyStats(float(milliseconds.mean()), *np.percentile(milliseconds, [50, 90, 99, 100]).tolist())
