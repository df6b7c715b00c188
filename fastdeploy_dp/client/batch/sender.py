"""Sends a batch's requests to one or more servers, with load balancing and retries."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from fastdeploy_dp.client.api import ApiClient, RequestOutcome, failed
from fastdeploy_dp.client.batch.request import BatchRequest
from fastdeploy_dp.errors import ConfigError, OperationError

# Long, because responses are not streamed, and a request may first queue behind interactive ones.
DEFAULT_TIMEOUT = 3600.0
# Seconds to avoid a server after a failure. It has few open requests, so it would otherwise be preferred.
_COOLDOWN_AFTER_FAILURE = 5.0
MAX_RETRY_AFTER = 3600.0
# Engines also answer 500 to a request that can never succeed, such as one with a damaged image.
_MAX_RETRIES_AFTER_500 = 2
# Long enough for a launcher that was started together with the job to open its port.
UNREACHABLE_TIMEOUT = 10.0
_POLL_INTERVAL = 0.5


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


@dataclass(frozen=True)
class SenderSettings:
    """Where and how requests are sent."""

    urls: Sequence[str]
    api_key: str | None = field(default=None, repr=False)
    timeout: float = DEFAULT_TIMEOUT
    retries: RetryPolicy = field(default_factory=RetryPolicy)


@dataclass(eq=False)
class _ServerUsage:
    """What the load balancer knows about one server."""

    url: str
    open: int = 0
    sent: int = 0
    cooldown_until: float = 0.0
    is_unreachable: bool = False


class BatchSender(ApiClient):
    """Sends each request to the least busy server. Use it with `async with`."""

    def __init__(self, settings: SenderSettings) -> None:
        super().__init__(settings.urls, settings.api_key, keep_alive=True)
        self._settings = settings
        self._servers = {url: _ServerUsage(url) for url in settings.urls}
        self._was_reached = False
        self._successes = 0
        # The outcome of a request that ran out of retries while every server was unreachable.
        self.outage: RequestOutcome | None = None

    async def wait_until_serving(self, startup_timeout: float, say: Callable[[str], None]) -> None:
        """Waits until at least one server is ready. Raises OperationError."""
        began, announced = time.monotonic(), False
        while True:
            outcomes = await self.get_from_all("/health")
            failures = [each.error for each in outcomes if each.error and each.status in (None, 503)]
            if len(failures) < len(outcomes):
                return
            cause, waited = failures[0].message, time.monotonic() - began
            if waited > UNREACHABLE_TIMEOUT and not any(outcome.response for outcome in outcomes):
                raise OperationError(f"{cause}; check the URL, and that the server runs")
            if waited > startup_timeout:
                raise OperationError(f"{cause}; raise --startup-timeout if the server is still loading")
            if not announced:
                say(f"Waiting for the server: {cause}")
                announced = True
            await asyncio.sleep(_POLL_INTERVAL)

    async def served_models(self, wanted: str | None) -> list[str]:
        """The names that the servers list, with `wanted` first. Raises ConfigError or OperationError.

        Asking first turns a wrong key or model name into one message, instead of a file full of error rows.
        """
        served = await self.list_models()
        if wanted and served and wanted not in served:
            names = ", ".join(served)
            raise ConfigError(f"the server has no model {wanted!r}; pass --model with one of: {names:.500}")
        if not (wanted or served):
            raise ConfigError("the server lists no model at /v1/models; check the URL, or pass --model")
        return list(dict.fromkeys([wanted, *served])) if wanted else served

    async def count_ranks(self) -> int:
        """The number of distinct ranks behind all URLs. A server without /status counts as one rank."""
        listings = [outcome.body_objects("ranks") for outcome in await self.get_from_all("/status")]
        ranks = {repr((r.get("node_id"), r.get("rank"), r.get("pid"))) for each in listings for r in each}
        return len(ranks) + listings.count([])

    async def send(self, request: BatchRequest, defaults: Mapping[str, Any]) -> RequestOutcome:
        """Sends one request, with retries. A failure is returned in the outcome, not raised."""
        if self.outage and not self._was_reached:
            # No server has ever been reached, so the URL is probably wrong. Fail without more retries.
            return self.outage
        try:
            if request.image is None:
                body = request.encode(defaults)
            else:
                body = await asyncio.to_thread(request.encode, defaults)
        except ValueError as error:
            return failed("bad_request", str(error))
        return await self._send_with_retries(request.route, body, request.timeout or self._settings.timeout)

    async def _send_with_retries(self, route: str, body: bytes, timeout: float) -> RequestOutcome:
        tried: Counter[_ServerUsage] = Counter()
        retries_done, successes_before = 0, self._successes
        while True:
            server = self._choose_server(tried)
            tried[server] += 1
            outcome, headers = await self.fetch(server.url, route, body, timeout)
            if not outcome.error:
                self._successes += 1
                return outcome
            if outcome.status == 429 and self._successes > successes_before:
                # The server is busy with our own requests, and they are making progress. Keep retrying until
                # this one gets its turn.
                retries_done = 0
            if (pause := self._settings.retries.pause(retries_done, outcome.status, headers)) is None:
                break
            retries_done, successes_before = retries_done + 1, self._successes
            await asyncio.sleep(pause)
        if all(server.is_unreachable for server in self._servers.values()):
            self.outage = outcome
        return outcome

    def _choose_server(self, tried: Counter[_ServerUsage]) -> _ServerUsage:
        """Prefers a server that this request has tried least, then one not cooling down, then low load."""
        now = time.monotonic()
        return min(self._servers.values(), key=lambda s: (tried[s], s.cooldown_until > now, s.open, s.sent))

    async def fetch(
        self, url: str, route: str, body: bytes | None, timeout: float
    ) -> tuple[RequestOutcome, Mapping[str, str]]:
        """Also tells the load balancer how the server is doing."""
        server = self._servers[url]
        server.open += 1
        server.sent += 1
        try:
            outcome, headers = await super().fetch(url, route, body, timeout)
        finally:
            server.open -= 1
        server.is_unreachable = outcome.error is not None and outcome.error.code == "unreachable"
        self._was_reached |= not server.is_unreachable
        if outcome.status in (None, 429, 502, 503):
            server.cooldown_until = time.monotonic() + _COOLDOWN_AFTER_FAILURE
        return outcome, headers
