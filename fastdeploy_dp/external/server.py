"""The HTTP connection to one engine's server, and what is known of that server."""

import asyncio
from typing import Any

import aiohttp
import msgspec

from fastdeploy_dp.external.dialect import Dialect, Json

ASK_TIMEOUT = 60.0
HEALTH_TIMEOUT = 5.0
KEEP_ALIVE = 2.0  # engines close an idle connection after 5 s, and a request must not race that
UNREACHABLE = (aiohttp.ClientError, asyncio.TimeoutError)


class Refused(Exception):
    """The engine answered, but with a failure."""

    def __init__(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        super().__init__(f"{status} {_message_in(body)}".strip())
        self.status = status
        self.body = body
        self.content_type = content_type


def _message_in(body: bytes) -> str:
    try:
        found: Any = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        found = body.decode(errors="replace")
    while isinstance(found, dict) and (name := next(filter(found.get, ("error", "detail", "message")), None)):
        found = found[name]
    return " ".join(str(found)[:500].split())


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__


class Server:
    def __init__(self, url: str, key: str | None, dialect: Dialect) -> None:
        self.url = url
        self.dialect = dialect
        self.health_path = "/health"
        self.models: list[str] = []
        self.max_model_len = 0  # if it does not say
        self.signs_of_life = 0  # grows with each token and each answer
        self._session = aiohttp.ClientSession(  # which ignores proxy variables
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None),  # the watch is the deadline
            headers={"accept-encoding": "identity"} | ({"authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def open(
        self, method: str, path: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        """A response of success, whose body is yet to be read. Raises Refused, or one of UNREACHABLE."""
        headers = {"content-type": "application/json", **(headers or {})}
        response = await self._session.request(
            method, self.url + path, data=body or None, headers=headers, allow_redirects=False
        )
        if not 200 <= response.status < 300:
            async with response:
                raise Refused(response.status, await response.read(), response.content_type)
        return response

    async def read(self, path: str, body: bytes = b"", timeout: float = ASK_TIMEOUT) -> bytes:
        """With a body it posts."""

        async def exchange() -> bytes:
            async with await self.open("POST" if body else "GET", path, body) as response:
                return await response.read()

        return await asyncio.wait_for(exchange(), timeout)

    async def ask(self, path: str, body: Json) -> Json:
        return msgspec.json.decode(await self.read(path, msgspec.json.encode(body)), type=Json)

    async def cards(self) -> list[Json]:
        listing = msgspec.json.decode(await self.read("/v1/models"), type=Json)
        return msgspec.convert(listing.get("data"), list[Json])

    async def health(self) -> str | None:
        """What is wrong with it, or None. Raises asyncio.TimeoutError, since slow need not be broken."""
        try:
            await self.read(self.health_path, timeout=HEALTH_TIMEOUT)
        except Refused as refusal:
            return f"answers {self.health_path} with {refusal}"
        except aiohttp.ClientError as error:
            return f"cannot be reached ({describe(error)})"
        return None

    async def close(self) -> None:
        await self._session.close()
