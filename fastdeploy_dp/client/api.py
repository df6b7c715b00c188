"""The HTTP client that batch jobs, the benchmark, the drill, the pool and the RunPod worker share."""

import asyncio
import io
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

import aiohttp
import msgspec

from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.openai_wire import ABORT_REASONS, error_message

CONNECT_TIMEOUT = 30.0
GET_TIMEOUT = 30.0

Client = TypeVar("Client", bound="ApiClient")


class RowResponse(msgspec.Struct, frozen=True, omit_defaults=True):
    status_code: int
    request_id: str
    body: Any
    weights: str | None = None  # the header x-dp-weights, which only our own servers send


class AnsweringModel(NamedTuple):
    """What a response says about the model that wrote it."""

    name: str | None
    weights: str | None

    def may_be(self, other: "AnsweringModel") -> bool:
        return all(a is None or b is None or a == b for a, b in zip(self, other, strict=True))

    def __str__(self) -> str:
        return f"{self.name!s:.100}" + (f" (weights {self.weights:.100})" if self.weights else "")


class RowError(msgspec.Struct, frozen=True):
    code: str
    message: str


class RequestOutcome(msgspec.Struct, frozen=True):
    """A whole response or a failure, in the shape of OpenAI's batch output.

    A request has failed if and only if `error` is set. `response` is None if none arrived.
    """

    response: RowResponse | None = None
    error: RowError | None = None

    @property
    def status(self) -> int | None:
        return self.response.status_code if self.response else None

    @property
    def choices(self) -> list[dict[str, Any]]:
        return self.body_objects("choices")

    @property
    def is_cut_off(self) -> bool:
        return any(choice.get("finish_reason") == "length" for choice in self.choices)

    @property
    def model(self) -> AnsweringModel:
        name = self._body_field("model")
        return AnsweringModel(
            name if isinstance(name, str) else None, self.response.weights if self.response else None
        )

    @property
    def output_tokens(self) -> int:
        usage = self._body_field("usage")
        count = usage.get("completion_tokens") if isinstance(usage, dict) else None
        return count if isinstance(count, int) else 0

    def body_objects(self, name: str) -> list[dict[str, Any]]:
        """The JSON objects in the response's list field `name`. Empty if the body has another shape."""
        items = self._body_field(name)
        return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []

    def _body_field(self, name: str) -> object:
        body = self.response and self.response.body
        return body.get(name) if isinstance(body, dict) else None


def failed(code: str, message: str, response: RowResponse | None = None) -> RequestOutcome:
    return RequestOutcome(response, RowError(code, message))


def _outcome_of(status: int, headers: Mapping[str, str], content: bytes) -> RequestOutcome:
    """Classifies an HTTP response. Status 200 is a failure too if the body is an error or was aborted."""
    try:
        body = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        body = content[:1000].decode(errors="replace")
    response = RowResponse(
        status, _header(headers, "x-request-id"), body, _header(headers, "x-dp-weights") or None
    )
    if status != 200:
        return failed("http_error", f"HTTP {status}: {error_message(content)}", response)
    if not isinstance(body, dict) or body.get("error"):
        message = f"the server sent status 200 without a valid answer: {error_message(content)}"
        return failed("bad_response", message, response)
    outcome = RequestOutcome(response)
    if any(choice.get("finish_reason") in ABORT_REASONS for choice in outcome.choices):
        return failed("bad_response", "the engine aborted the request in the middle of the answer", response)
    return outcome


def _header(headers: Mapping[str, str], name: str) -> str:
    return headers.get(name, "").encode(errors="replace").decode()


class ConnectionFailure(Exception):
    """No whole response arrived. `code` is unreachable, timeout or connection_lost."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class ApiClient:
    """A client of one or more OpenAI-compatible servers. Use it with `async with`.

    It never retries, and ignores redirects and proxy variables. With a `fingerprint`, a server must have
    exactly that certificate, whoever has signed it and whatever its names are. `keep_alive` is for callers
    that retry, because a request fails if the server is just closing the idle connection that it reuses.
    """

    def __init__(
        self,
        urls: Sequence[str],
        api_key: str | None = None,
        *,
        fingerprint: str | None = None,
        keep_alive: bool = False,
    ) -> None:
        self.urls = urls
        self._in_turn = cycle(urls)
        # Shorter than the 5 s after which uvicorn, and so vLLM, closes an idle connection.
        reuse: dict[str, Any] = {"keepalive_timeout": 4} if keep_alive else {"force_close": True}
        trust = aiohttp.Fingerprint(bytes.fromhex(fingerprint)) if fingerprint else True
        key = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust, **reuse),
            headers={"Content-Type": "application/json", **key},
            trust_env=False,
        )

    async def __aenter__(self: Client) -> Client:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self,
        route: str,
        body: bytes | dict[str, Any] | None,
        *,
        url: str | None = None,
        timeout: float | None = None,
        silence: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a POST, or a GET if there is no body, to `url` or else to each server in turn.

        `timeout` limits the whole exchange, and `silence` each wait for the server. Raises ConnectionFailure,
        also while the block reads the response.
        """
        url = url or next(self._in_turn)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        limits = aiohttp.ClientTimeout(timeout, sock_connect=silence or CONNECT_TIMEOUT, sock_read=silence)
        try:
            async with self._session.request(
                "GET" if data is None else "POST",
                url + route,
                # Wrap a large body in a file object, or aiohttp blocks the event loop while sending it.
                data=io.BytesIO(data) if data and len(data) > 1 << 20 else data,
                timeout=limits,
                allow_redirects=False,
            ) as response:
                yield response
        except aiohttp.ClientConnectorError as error:
            raise ConnectionFailure("unreachable", f"cannot connect to {url}: {_cause(error)}") from None
        except asyncio.TimeoutError as error:
            if isinstance(error, aiohttp.ServerTimeoutError) and not silence:
                raise ConnectionFailure("unreachable", f"cannot connect to {url}: timed out") from None
            seconds = silence or timeout or CONNECT_TIMEOUT
            raise ConnectionFailure("timeout", f"no answer from {url} within {seconds:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            message = f"the connection to {url} broke: {_cause(error)}"
            raise ConnectionFailure("connection_lost", message) from None

    async def fetch(
        self, url: str, route: str, body: bytes | None, timeout: float
    ) -> tuple[RequestOutcome, Mapping[str, str]]:
        """Reads a whole response. Returns its outcome, which may be a failure, and its headers."""
        try:
            async with self.open(route, body, url=url, timeout=timeout) as response:
                return _outcome_of(response.status, response.headers, await response.read()), response.headers
        except ConnectionFailure as failure:
            return failed(failure.code, str(failure)), {}

    async def get_from_all(self, route: str) -> list[RequestOutcome]:
        fetches = (self.fetch(url, route, None, GET_TIMEOUT) for url in self.urls)
        return [outcome for outcome, _ in await asyncio.gather(*fetches)]

    async def list_models(self) -> list[str]:
        """The names at /v1/models. Raises OperationError if no server answers, or if one refuses the key."""
        outcomes = await self.get_from_all("/v1/models")
        for outcome in outcomes:
            if outcome.error and outcome.status in (401, 403):
                raise OperationError(f"{outcome.error.message}; set FD_DP_API_KEY to the server's key")
            if outcome.error and not any(each.response for each in outcomes):
                raise OperationError(f"{outcome.error.message}; check the URL, and that the server runs")
        cards = [card for outcome in outcomes for card in outcome.body_objects("data")]
        return list(dict.fromkeys(card["id"] for card in cards if isinstance(card.get("id"), str)))


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed; check the scheme and the certificate"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return type(error).__name__
