"""The HTTP connection to one engine's server, and what is known of that server."""

import asyncio
from typing import Any

import msgspec

from fastdeploy_dp.external.dialect import Dialect, Json
from fastdeploy_dp.external.http import Answer, Client, OnEvents

ASK_TIMEOUT = 60.0
HEALTH_TIMEOUT = 5.0
UNREACHABLE = (OSError, asyncio.TimeoutError)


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
        self._client = Client(url, {"authorization": f"Bearer {key}"} if key else {})

    async def request(
        self, method: str, path: str, headers: dict[str, str], body: bytes, on_events: OnEvents | None = None
    ) -> Answer:
        """Raises Refused, one of UNREACHABLE, or what `on_events` does. The watch is its deadline."""
        answer = await self._client.request(method, path, headers, body, on_events)
        if not 200 <= answer.status < 300:
            raise Refused(answer.status, answer.body or b"", answer.content_type)
        return answer

    async def read(self, path: str, body: bytes = b"", timeout: float = ASK_TIMEOUT) -> bytes:
        """With a body it posts."""
        asking = self.request("POST" if body else "GET", path, {"content-type": "application/json"}, body)
        return (await asyncio.wait_for(asking, timeout)).body or b""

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
        except asyncio.TimeoutError:  # which is an OSError too, since Python 3.11
            raise
        except OSError as error:
            return f"cannot be reached ({describe(error)})"
        return None

    def close(self) -> None:
        self._client.close()
