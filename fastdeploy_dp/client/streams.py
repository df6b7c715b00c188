"""Asks for streamed completions, and notes everything that a client could hold against one."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import cycle

import aiohttp
import msgspec

from fastdeploy_dp.client.drill_comparison import Answer, Question
from fastdeploy_dp.client.reception import Broken, Reception, error_message
from fastdeploy_dp.errors import OperationError

_LISTING_TIMEOUT = aiohttp.ClientTimeout(total=30)


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class StreamClient:
    """Use with `async with`. Takes the URLs in turn, and never retries.

    A stream fails after `patience` seconds without a token.
    """

    def __init__(self, urls: Sequence[str], model: str, *, api_key: str | None, patience: float) -> None:
        self.open_streams: Counter[int] = Counter()  # by the rank that began them
        self._urls = cycle(urls)
        self._model = model
        self._patience = patience
        self._session = aiohttp.ClientSession(
            # A connection per request: one that the server closed for idling would count as a failure.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=patience, sock_read=patience),
            headers=_headers(api_key),
            trust_env=False,
        )

    async def __aenter__(self) -> "StreamClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, question: Question) -> Answer:
        """A failure is part of the answer, and is not raised."""
        sampling = {"temperature": 0} if question.seed is None else {"temperature": 1, "seed": question.seed}
        body = {"prompt": question.prompt, "max_tokens": question.max_tokens, **sampling}
        got = await self.stream("/v1/completions", {**body, "ignore_eos": True, "return_token_ids": True})
        failure = got.failure
        if not failure and (got.usage is None or got.usage.completion_tokens != len(got.token_ids)):
            failure = "usage does not count the tokens that arrived"
        return Answer(question, tuple(got.token_ids), got.text, got.longest_pause, failure)

    async def stream(self, path: str, body: Mapping[str, object], into: Reception | None = None) -> Reception:
        """A failure is noted in the reception, and is not raised. Pass one to watch it fill."""
        body = {"model": self._model, **body, "stream": True, "stream_options": {"include_usage": True}}
        url, reception, failure = next(self._urls) + path, into or Reception(), None
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                await self._receive(response, reception)
            reception.check_whole()
        except Broken as error:
            failure = str(error)
        except asyncio.TimeoutError:
            failure = f"no token for {self._patience:g} s"
        except (aiohttp.ClientError, OSError) as error:
            failure = f"the connection failed or was cut ({type(error).__name__})"
        reception.end(failure)
        return reception

    async def _receive(self, response: aiohttp.ClientResponse, reception: Reception) -> None:
        if response.status != 200:
            raise Broken(f"HTTP {response.status}: {error_message(await response.read())}")
        header = response.headers.get("x-dp-rank", "")
        rank = Counter([int(header)] if header.isdecimal() else [])
        self.open_streams += rank
        try:
            async for chunk in response.content.iter_any():
                reception.feed(chunk)
                if reception.pause > self._patience:  # keep-alive comments defeat the socket's own timeout
                    raise asyncio.TimeoutError
        finally:
            self.open_streams -= rank


def _headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


async def first_model(url: str, api_key: str | None) -> str:
    """The first name that the server lists. Raises OperationError."""
    try:
        async with (
            aiohttp.ClientSession(headers=_headers(api_key), timeout=_LISTING_TIMEOUT) as session,
            session.get(f"{url}/v1/models", allow_redirects=False) as response,
        ):
            status, listing = response.status, await response.read()
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        raise OperationError(
            f"no answer from {url} ({type(error).__name__}); check --url, and that the server runs"
        ) from None
    if status in (401, 403):
        raise OperationError(f"{url} wants an API key, or another one; set FD_DP_API_KEY")
    try:
        return msgspec.json.decode(listing, type=_Models).data[0].id
    except (msgspec.DecodeError, UnicodeError, IndexError):
        raise OperationError(
            f"{url}/v1/models lists no model (HTTP {status}); check --url, or name one with --model"
        ) from None
