"""The client for an engine's HTTP server."""

import asyncio
import re
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from fastdeploy_dp.external.engines.base import EngineAdapter, Json, SamplingDefaults
from fastdeploy_dp.external.http import Connect, HttpClient, HttpResponse, OnEvents
from fastdeploy_dp.external.pause import NO_WEIGHTS, Pause
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS
from fastdeploy_dp.ipc.proxy import StrategyName

DEFAULT_TIMEOUT = 60.0
HEALTH_TIMEOUT = 5.0
CONNECTION_ERRORS = (OSError, asyncio.TimeoutError)
TASK_OF_ROUTE = {
    COMPLETIONS: "generate",
    CHAT: "generate",
    "/v1/embeddings": "embed",
    "/v1/reward": "embed",  # FastDeploy serves both with one runner
    "/v1/rerank": "rerank",
    "/v1/score": "score",
    "/classify": "classify",
    "/pooling": "pool",
}
# The beginning of an error object. FastDeploy sends some of those with status 200.
_ERROR_OBJECT = re.compile(rb'\{\s*(?:"error":\s*[{"]|"object":\s*"error")')
_ERROR_TYPE = re.compile(rb'"type": ?"(\w{0,40}(?:error|Error))"')


class EngineError(Exception):
    """The engine answered with an error status or object, or sent an error event in a stream.

    Its text has only the status and the error's type, because every key can read it in /status. The engine's
    own message may quote a prompt.
    """

    def __init__(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        kind = _ERROR_TYPE.search(body)
        super().__init__(f"{status} {kind[1].decode()}" if kind else str(status))
        self.status = status
        self.body = body
        self.content_type = content_type


def describe_error(error: BaseException) -> str:
    return str(error) or type(error).__name__


@dataclass(slots=True)
class EngineInfo:
    """How to reach an engine, and what its rank has learned about it. The rank sends this to API servers."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    owned_by: str | None = None  # see EngineAdapter
    models: list[str] = field(default_factory=list)  # the model names that it lists
    max_model_len: int = 0  # 0 if unknown
    tasks: tuple[str, ...] = ()  # see `EngineAdapter.safe_tasks`; empty if they are not known
    has_role: bool = False  # whether it is a prefill or a decode engine
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    # When its streams report their token counts. "on request" means with `include_usage`.
    stream_usage: Literal["always", "on request", "never"] = "on request"
    can_force_tokens: bool = False  # whether it has loaded our plugin
    rewritten_messages: tuple[str, ...] = ()  # the kinds that its chat template does not take
    # The strategies that its parser allows, for a stream of "text" and for one that has "reasoning". A kind
    # that is missing gets only the exact strategies. See external/resume_check.py.
    resume_strategies: dict[str, list[StrategyName]] = field(default_factory=dict)


class EngineClient:
    """Sends requests to one engine. A rank has one, and so has each API server for that rank."""

    def __init__(self, info: EngineInfo, adapter: EngineAdapter, connect: Connect | None = None) -> None:
        self.info = info
        self.url = info.url
        self.adapter = adapter
        self.progress_count = 0  # grows with each streamed event and each answer that the model computed
        self._http = HttpClient(
            info.url, {"authorization": f"Bearer {info.api_key}"} if info.api_key else {}, connect
        )
        # The rest is used only by the rank.
        self.health_path = "/health"
        self.last_post = 0.0  # when it was last given work, on the monotonic clock
        self.monitoring_url: str | None = None  # set if its /metrics is on another port
        self.pause = Pause()

    async def request(
        self, method: str, path: str, headers: dict[str, str], body: bytes, on_events: OnEvents | None = None
    ) -> HttpResponse:
        """Raises EngineError, one of CONNECTION_ERRORS, or whatever `on_events` raises.

        There is no timeout, because an answer may take any time. If the engine freezes, the HealthMonitor
        stops sending heartbeats and the launcher replaces the rank.
        """
        if body:
            self.last_post = time.monotonic()
        response = await self._http.request(method, path, headers, body, on_events)
        if not 200 <= response.status < 300 or _ERROR_OBJECT.match(response.body or b""):
            raise EngineError(response.status, response.body or b"", response.content_type)
        return response

    async def send_as_is(self, method: str, path: str, body: bytes) -> HttpResponse:
        """Returns any answer, also an error. Raises OSError."""
        return await self._http.request(method, path, {"content-type": "application/json"}, body)

    async def fetch(self, path: str, body: bytes = b"", timeout: float = DEFAULT_TIMEOUT) -> bytes:
        """Sends a GET, or a POST if there is a body, and returns the body of the response."""
        request = self.request("POST" if body else "GET", path, {"content-type": "application/json"}, body)
        return (await asyncio.wait_for(request, timeout)).body or b""

    async def fetch_monitoring(self, path: str, timeout: float = DEFAULT_TIMEOUT) -> str:
        """Gets /metrics, or another page that is served beside it."""
        if not self.monitoring_url:
            return (await self.fetch(path, timeout=timeout)).decode(errors="replace")
        with closing(EngineClient(EngineInfo(self.monitoring_url), self.adapter)) as other_port:
            return await other_port.fetch_monitoring(path, timeout)

    async def post_json(self, path: str, body: Json) -> Json:
        return msgspec.json.decode(await self.fetch(path, msgspec.json.encode(body)), type=Json)

    async def list_models(self) -> list[Json]:
        listing = msgspec.json.decode(await self.fetch("/v1/models"), type=Json)
        return msgspec.convert(listing.get("data"), list[Json])

    async def health_problem(self) -> str | None:
        """Why the health check fails, as a phrase like "cannot be reached". None if it passes.

        Raises asyncio.TimeoutError if it is slow, or says that it is, because such an engine may still work.
        An engine that says it is paused passes, and `pause` shows that.
        """
        try:
            await self.fetch(self.health_path, timeout=HEALTH_TIMEOUT)
            self.pause.set(NO_WEIGHTS, False)
        except EngineError as error:
            if error.status == self.adapter.slow_status:
                raise asyncio.TimeoutError from None
            if error.status != self.adapter.paused_status:
                return f"answers {self.health_path} with {error}"
            self.pause.set(NO_WEIGHTS, True)
        except asyncio.TimeoutError:  # since Python 3.11 this is an OSError, so it must come first
            raise
        except OSError as error:
            return f"cannot be reached ({describe_error(error)})"
        return None

    def close(self) -> None:
        self._http.close()
