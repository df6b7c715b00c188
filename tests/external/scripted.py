"""Runs a rank's and an API server's real stream code against an engine that is a function in this process."""

import asyncio
import json
from dataclasses import dataclass, field
from typing import get_args

import msgspec

from fastdeploy_dp import Config
from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.proxy import ProxyAttempt
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc import proxy
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS


def encode_stream(events):
    return [b"data: %b\n\n" % json.dumps(event).encode() for event in events] + [b"data: [DONE]\n\n"]


class ScriptedEngine(EngineClient):
    """`generate(path, body)` gives a stream's events, and `tokenizer` has `tokenize` and `detokenize`."""

    def __init__(self, adapter, generate, tokenizer=None, *, has_plugin=False):
        super().__init__("http://127.0.0.1:9", None, adapter)
        self.can_force_tokens = has_plugin
        self.resume_strategies = {"text": list(get_args(proxy.StrategyName))}
        self.resume_strategies["reasoning"] = self.resume_strategies["text"]
        self.models = ["toy"]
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
    end: proxy.ResponseEnd | None = None
    failure: str | None = None

    @property
    def events(self):
        return [json.loads(raw[6:]) for raw in self.data.split(b"\n\n")[:-1] if raw != b"data: [DONE]"]


def receive(engine, body, breaks=(), *, path=None, seed=7, key_name=None, **settings):
    """What a client gets if one attempt after another breaks after these numbers of events."""
    path = path or (CHAT if "messages" in body else COMPLETIONS)
    headers, data = {"content-type": "application/json"}, json.dumps({"stream": True, **body}).encode()
    request = proxy.ProxyRequest(0, "POST", path, headers, data, seed=seed, key_name=key_name)
    job = ProxyJob(version="", dispatcher=None, arrived=0, listener=None, request=request)
    received = Received()

    def take(item):
        match item:
            case proxy.StreamProtection():
                job.protect(item.mode)
                received.protections.append(item.mode)
            case proxy.StreamResumed():
                received.strategies.append(item.strategy)
            case proxy.StreamChunk():
                job.record(item)
                received.data += item.data
            case _:
                assert received.end is None
                received.end = item

    for engine.events_left in [*breaks, None]:
        state = job.sent_events.blocks() if job.has_sent else None
        attempt = ProxyAttempt(
            msgspec.structs.replace(request, sent_events=state), engine, take, Config(**settings)
        )
        failure = asyncio.run(attempt.run(None))
        received.failure = failure and failure.reason
        if not failure or failure.is_clients or not job.can_move:
            break
    return received
