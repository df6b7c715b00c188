"""Decides whether to retry a failed request, and how long to wait first."""

import math
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

MAX_RETRY_AFTER = 3600.0
# Engines also answer 500 to a request that can never succeed, such as one with a damaged image.
_MAX_RETRIES_AFTER_500 = 2


@dataclass(frozen=True)
class RetryPolicy:
    count: int = 8
    backoff: float = 0.5
    max_backoff: float = 30.0

    def pause(self, retries_done: int, status: int | None, headers: Mapping[str, str]) -> float | None:
        """Seconds to wait before the next retry, or None to give up.

        `status` is the HTTP status of the failed attempt, or None if there was no response.
        """
        retry_after = _retry_after(headers)
        if retries_done >= self.count or retry_after > MAX_RETRY_AFTER or not _is_retryable(status, headers):
            return None
        if status == 500 and retries_done >= _MAX_RETRIES_AFTER_500:
            return None
        backoff = min(self.backoff * 2.0 ** min(retries_done, 64), self.max_backoff)
        # Jitter keeps requests that failed together from all retrying together.
        return max(retry_after, backoff * random.uniform(0.75, 1))


def _is_retryable(status: int | None, headers: Mapping[str, str]) -> bool:
    if (verdict := headers.get("x-should-retry")) in ("true", "false"):
        return verdict == "true"
    # A failure with status 200 is a response that the server aborted or garbled.
    return status is None or status in (200, 408, 409, 429) or (status >= 500 and status != 501)


def _retry_after(headers: Mapping[str, str]) -> float:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(number := float(headers[name])):
                return number * unit
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return mktime_tz(date) - time.time()
    return 0.0
