"""Sends requests to one or more servers, with load balancing and retries."""

import asyncio
import io
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from fastdeploy_dp.client.batch.outcome import RequestOutcome, failed, outcome_of_response
from fastdeploy_dp.client.batch.request import BatchRequest
from fastdeploy_dp.client.batch.retries import RetryPolicy

# Long, because responses are not streamed, and a request may first queue behind interactive ones.
DEFAULT_TIMEOUT = 3600.0
CONNECT_TIMEOUT = 30.0
# Seconds to avoid a server after a failure. It has few open requests, so it would otherwise be preferred.
_COOLDOWN_AFTER_FAILURE = 5.0

T = TypeVar("T")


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


class BatchSender:
    """Sends each request to the least busy server. Use it with `async with`."""

    def __init__(self, settings: SenderSettings) -> None:
        self._settings = settings
        self._servers = [_ServerUsage(url) for url in settings.urls]
        self._was_reached = False
        self._successes = 0
        # The outcome of a request that ran out of retries while every server was unreachable.
        self.outage: RequestOutcome | None = None
        key = {"Authorization": f"Bearer {settings.api_key}"} if settings.api_key else {}
        self._session = aiohttp.ClientSession(
            # Shorter than the 5 s after which uvicorn, and so vLLM, closes an idle connection.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            headers={"Content-Type": "application/json", **key},
            trust_env=False,
        )

    async def __aenter__(self) -> "BatchSender":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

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

    async def get_from_all(self, route: str) -> list[RequestOutcome]:
        """Sends one GET request to each server, without retries."""
        attempts = (self._attempt(server, route, None, CONNECT_TIMEOUT) for server in self._servers)
        return [outcome for outcome, _ in await asyncio.gather(*attempts)]

    async def _send_with_retries(self, route: str, body: bytes, timeout: float) -> RequestOutcome:
        tried: Counter[_ServerUsage] = Counter()
        retries_done, successes_before = 0, self._successes
        while True:
            server = self._choose_server(tried)
            tried[server] += 1
            outcome, headers = await self._attempt(server, route, body, timeout)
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
        if all(server.is_unreachable for server in self._servers):
            self.outage = outcome
        return outcome

    def _choose_server(self, tried: Counter[_ServerUsage]) -> _ServerUsage:
        """Prefers a server that this request has tried least, then one not cooling down, then low load."""
        now = time.monotonic()
        return min(self._servers, key=lambda s: (tried[s], s.cooldown_until > now, s.open, s.sent))

    async def _attempt(
        self, server: _ServerUsage, route: str, body: bytes | None, timeout: float
    ) -> tuple[RequestOutcome, Mapping[str, str]]:
        headers: Mapping[str, str] = {}
        server.open += 1
        server.sent += 1
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                server.url + route,
                # Wrap a large body in a file object, or aiohttp blocks the event loop while sending it.
                data=io.BytesIO(body) if body and len(body) > 1 << 20 else body,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT),
                allow_redirects=False,
            ) as response:
                headers = response.headers
                outcome = outcome_of_response(response.status, headers, await response.read())
        except (aiohttp.ClientConnectorError, aiohttp.ServerTimeoutError) as error:
            outcome = failed("unreachable", f"cannot connect to {server.url}: {_cause(error)}")
        except asyncio.TimeoutError:
            outcome = failed("timeout", f"no answer from {server.url} within {timeout:g} s")
        except (aiohttp.ClientError, OSError) as error:
            outcome = failed("connection_lost", f"the connection to {server.url} broke: {_cause(error)}")
        finally:
            server.open -= 1
        server.is_unreachable = outcome.error is not None and outcome.error.code == "unreachable"
        self._was_reached |= not server.is_unreachable
        if outcome.status in (None, 429, 502, 503):
            server.cooldown_until = time.monotonic() + _COOLDOWN_AFTER_FAILURE
        return outcome, headers


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; check the scheme and the certificate"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return type(error).__name__


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Runs `work` on each item, `concurrency` at a time, reading `items` lazily.

    The first exception cancels all other work, and is raised.
    """
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
