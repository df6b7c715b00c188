"""An HTTP client for streamed completions, which the benchmark and the drill share."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import cycle

import aiohttp
import msgspec

from fastdeploy_dp.client.stream_record import BrokenStream, StreamRecord, error_message
from fastdeploy_dp.errors import OperationError

_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=30)


class _ListedModel(msgspec.Struct):
    id: str


class _ModelListing(msgspec.Struct):
    data: list[_ListedModel]


class StreamClient:
    """Sends requests to the URLs in turn, and never retries. Use it with `async with`.

    A stream fails after `token_timeout` seconds without a token. With a `fingerprint`, the server must have
    exactly that certificate, whoever has signed it and whatever its names are.
    """

    def __init__(
        self,
        urls: Sequence[str],
        model: str,
        *,
        api_key: str | None,
        token_timeout: float,
        fingerprint: str | None = None,
    ) -> None:
        self._urls = cycle(urls)
        self._model = model
        self._token_timeout = token_timeout
        self._session = aiohttp.ClientSession(
            # Reusing a connection that the server is closing as idle would count as a failed request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=_trust(fingerprint)),
            timeout=aiohttp.ClientTimeout(sock_connect=token_timeout, sock_read=token_timeout),
            headers=_headers(api_key),
            trust_env=False,
        )

    async def __aenter__(self) -> "StreamClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def stream(
        self, path: str, body: Mapping[str, object], into: StreamRecord | None = None
    ) -> StreamRecord:
        """Streams one response. A failure is stored in the record, not raised.

        To watch the stream while it runs, pass a record as `into`.
        """
        body = {"model": self._model, **body, "stream": True, "stream_options": {"include_usage": True}}
        url, record, failure = next(self._urls) + path, into or StreamRecord(), None
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                await self._receive(response, record)
            record.check_complete()
        except BrokenStream as error:
            failure = str(error)
        except asyncio.TimeoutError:
            failure = f"no token for {self._token_timeout:g} s"
        except (aiohttp.ClientError, OSError) as error:
            failure = f"the connection failed or was cut ({type(error).__name__})"
        record.end(failure)
        return record

    async def _receive(self, response: aiohttp.ClientResponse, record: StreamRecord) -> None:
        record.status = response.status
        if response.status != 200:
            raise BrokenStream(f"HTTP {response.status}: {error_message(await response.read())}")
        rank = response.headers.get("x-dp-rank", "")
        record.rank = int(rank) if rank.isdecimal() else None
        record.failover = response.headers.get("x-dp-failover")
        async for chunk in response.content.iter_any():
            record.feed(chunk)
            # Keep-alive comments reset the socket's read timeout, so check for tokens here.
            if record.seconds_since_last_token > self._token_timeout:
                raise asyncio.TimeoutError


def _headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _trust(fingerprint: str | None) -> aiohttp.Fingerprint | bool:
    return aiohttp.Fingerprint(bytes.fromhex(fingerprint)) if fingerprint else True


async def first_model(url: str, api_key: str | None, fingerprint: str | None = None) -> str:
    """The first model name in the server's /v1/models. Raises OperationError."""
    try:
        async with (
            aiohttp.ClientSession(headers=_headers(api_key), timeout=_LISTING_TIMEOUT) as session,
            session.get(f"{url}/v1/models", allow_redirects=False, ssl=_trust(fingerprint)) as response,
        ):
            status, listing = response.status, await response.read()
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        raise OperationError(
            f"no answer from {url} ({type(error).__name__}); check --url, and that the server runs"
        ) from None
    if status in (401, 403):
        raise OperationError(
            f"{url} refused the request because the API key is missing or wrong; set FD_DP_API_KEY"
        )
    try:
        return msgspec.json.decode(listing, type=_ModelListing).data[0].id
    except (msgspec.DecodeError, UnicodeError, IndexError):
        raise OperationError(
            f"{url}/v1/models lists no model (HTTP {status}); check --url, or name one with --model"
        ) from None
