"""Runs an API server's real stream code against an engine that is a function in this process."""

import asyncio
import json
from dataclasses import dataclass, field, replace
from typing import get_args

from fastdeploy_dp import Config
from fastdeploy_dp.external.attempt import Attempt, EngineRequest
from fastdeploy_dp.external.client import EngineClient, EngineInfo
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.streams.events import Ending
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.ipc import proxy
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS


def encode_stream(events):
    return [b"data: %b\n\n" % json.dumps(event).encode() for event in events] + [b"data: [DONE]\n\n"]


class ScriptedEngine(EngineClient):
    """`generate(path, body)` gives a stream's events, and `tokenizer` has `tokenize` and `detokenize`."""

    def __init__(self, adapter, generate, tokenizer=None, *, has_plugin=False):
        super().__init__(EngineInfo("http://127.0.0.1:9"), adapter.api)
        self.info.can_force_tokens = has_plugin
        self.info.resume_strategies = {"text": list(get_args(proxy.StrategyName))}
        self.info.resume_strategies["reasoning"] = self.info.resume_strategies["text"]
        self.info.models = ["toy"]
        self.events_left = None  # before the connection breaks
        self.bodies = []
        self._generate, self._tokenizer = generate, tokenizer

    async def post_json(self, path, body):
        if path == "/tokenize":
            return {"tokens": self._tokenizer.tokenize(body.get("prompt") or body["content"])}
        return dict.fromkeys(["prompt", "content"], self._tokenizer.detokenize(body["tokens"]))

    async def request(self, method, path, headers, body, on_events=None):
        self.bodies.append(json.loads(body))
        for data in encode_stream(self._generate(path, self.bodies[-1])):
            if self.events_left == 0:
                raise ConnectionError
            self.events_left = self.events_left and self.events_left - 1
            await asyncio.sleep(0)
            if on_events(data):
                break
        return HttpResponse(200, "text/event-stream", None)


@dataclass
class Received:
    data: bytes = b""
    protections: list = field(default_factory=list)
    strategies: list = field(default_factory=list)
    end: Ending | None = None
    failure: str | None = None

    @property
    def events(self):
        return [json.loads(raw[6:]) for raw in self.data.split(b"\n\n")[:-1] if raw != b"data: [DONE]"]


def receive(engine, body, breaks=(), *, path=None, seed=7, key_name=None, **settings):
    """What a client gets if one attempt after another breaks after these numbers of events."""
    path = path or (CHAT if "messages" in body else COMPLETIONS)
    request = replace(EngineRequest.post(path, {"stream": True, **body}), seed=seed, key_name=key_name)
    received, sent = Received(), SentEvents()

    def deliver(events, tokens):
        received.data += events
        if received.protections[-1:] != [sent.protection]:
            received.protections.append(sent.protection)

    for engine.events_left in [*breaks, None]:
        attempt = Attempt(request, engine, Config(**settings), sent, deliver, received.strategies.append)
        result = asyncio.run(attempt.run())
        deliver(getattr(result, "last_events", b""), 0)
        if isinstance(result, Ending):
            received.end, received.failure = result, None
            break
        received.failure = result.reason
        if result.is_clients or (sent.has_any and sent.protection == "none"):
            break
    return received
