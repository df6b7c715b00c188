"""The client for an engine's HTTP server."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from fastdeploy_dp.external.engines.base import EngineApi, Json, SamplingDefaults
from fastdeploy_dp.external.http import Connect, HttpClient, HttpResponse, OnEvents
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS
from fastdeploy_dp.ipc.proxy import StrategyName

DEFAULT_TIMEOUT = 60.0
JSON_HEADERS = {"content-type": "application/json"}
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
    owned_by: str | None = None  # see EngineApi
    models: list[str] = field(default_factory=list)  # the model names that it lists
    max_model_len: int = 0  # 0 if unknown
    tasks: list[str] = field(default_factory=list)  # see `EngineApi.safe_tasks`; empty if they are not known
    has_role: bool = False  # whether it is a prefill or a decode engine
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    # When its streams report their token counts. "on request" means with `include_usage`.
    stream_usage: Literal["always", "on request", "never"] = "on request"
    slot_folder: str | None = None  # see slot_move.py
    can_force_tokens: bool = False  # whether it has loaded our plugin
    rewritten_messages: tuple[str, ...] = ()  # the kinds that its chat template does not take
    # The strategies that its parser allows, for a stream of "text" and for one that has "reasoning". A kind
    # that is missing gets only the exact strategies. See external/resume_check.py.
    resume_strategies: dict[str, list[StrategyName]] = field(default_factory=dict)


class EngineClient:
    """Sends requests to one engine. A rank has one, and so has each API server for that rank."""

    def __init__(self, info: EngineInfo, api: EngineApi, connect: Connect | None = None) -> None:
        self.info = info
        self.api = api
        self.progress_count = 0  # grows with each streamed event and each answer that the model computed
        self._http = HttpClient(
            info.url, {"authorization": f"Bearer {info.api_key}"} if info.api_key else {}, connect
        )

    async def request(
        self, method: str, path: str, headers: dict[str, str], body: bytes, on_events: OnEvents | None = None
    ) -> HttpResponse:
        """Raises EngineError, one of CONNECTION_ERRORS, or whatever `on_events` raises.

        There is no timeout, because an answer may take any time. If the engine freezes, the HealthMonitor
        stops sending heartbeats and the launcher replaces the rank.
        """
        response = await self._http.request(method, path, headers, body, on_events)
        if not 200 <= response.status < 300 or _ERROR_OBJECT.match(response.body or b""):
            raise EngineError(response.status, response.body or b"", response.content_type)
        return response

    async def fetch(self, path: str, body: Json | bytes = b"", timeout: float = DEFAULT_TIMEOUT) -> bytes:
        """Sends a GET, or a POST if there is a body, and returns the body of the response."""
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        request = self.request("POST" if data else "GET", path, JSON_HEADERS, data)
        return (await asyncio.wait_for(request, timeout)).body or b""

    async def post_json(self, path: str, body: Json, timeout: float = DEFAULT_TIMEOUT) -> Json:
        return msgspec.json.decode(await self.fetch(path, body, timeout), type=Json)

    async def tokenize(self, text: str) -> list[int]:
        fields = self.api.tokenizer
        assert fields
        return list((await self.post_json("/tokenize", {fields.text: text, fields.plain: False}))["tokens"])

    async def detokenize(self, ids: list[int]) -> str:
        assert self.api.tokenizer
        return str((await self.post_json("/detokenize", {"tokens": ids}))[self.api.tokenizer.text])

    def close(self) -> None:
        self._http.close()
