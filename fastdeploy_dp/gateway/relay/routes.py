"""The routes that are forwarded to an external engine. No other is."""

import asyncio
import codecs
import time
from typing import Any

from fastapi import FastAPI, Request
from msgspec.structs import replace
from starlette.types import Message, Receive, Scope, Send

from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import parse_object, read_body
from fastdeploy_dp.gateway.gateway import INLINE_BODY_BYTES, Gateway
from fastdeploy_dp.gateway.relay.exchange import RelayExchange
from fastdeploy_dp.gateway.relay.job import RelayJob, RelayOwner, text_blocks
from fastdeploy_dp.ipc.control import SetAdapter
from fastdeploy_dp.ipc.messages import AdapterCall
from fastdeploy_dp.ipc.proxy import (
    CHAT,
    COMPLETIONS,
    LOAD_ADAPTER,
    TOKEN_ROUTES,
    UNLOAD_ADAPTER,
    ProxyRequest,
)

_GENERATING = (CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/completion", "/infill")
_UPLOADS = ("/v1/audio/transcriptions", "/v1/audio/translations")  # forms, not JSON
ROUTES = (
    *_GENERATING,
    *_UPLOADS,
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"),
    *TOKEN_ROUTES,
    *(LOAD_ADAPTER, UNLOAD_ADAPTER),
)
_READ_ONLY_ROUTES = ("/lora-adapters",)
_HEADERS = ("x-request-id", "traceparent", "tracestate", "anthropic-version", "anthropic-beta")
MAX_ADAPTERS = 1024
MAX_ADAPTER_CALL_BYTES = 8 << 10


def add_relay_routes(app: FastAPI, gateway: Gateway) -> None:
    for method, paths in (("POST", ROUTES), ("GET", _READ_ONLY_ROUTES)):
        for path in paths:
            app.add_route(path, _Forward(gateway, method, path), [method])  # type: ignore[arg-type]


class _Forward:
    """A bare ASGI endpoint: it writes its own response, and watches for the client leaving meanwhile."""

    def __init__(self, gateway: Gateway, method: str, path: str) -> None:
        self._gateway = gateway
        self._method = method
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway, http = self._gateway, Request(scope, receive)
        body = await read_body(http, gateway.cfg.max_body_bytes)
        arrived = time.monotonic()
        with gateway.admission() as held:
            inline = len(body) <= INLINE_BODY_BYTES
            fields, order = (
                self._read(http, body) if inline else await asyncio.to_thread(self._read, http, body)
            )
            self._check_model(fields)
            if fields.get("model") in gateway.membership.adapters.calls:
                order = replace(order, names_adapter=True)
            change = self._adapter_change(fields, order.body)
            version = await gateway.hold_model(arrived, held)

            def make_job(owner: RelayOwner) -> RelayJob:
                return RelayJob(
                    model_version=version,
                    arrived=arrived,
                    wanted_rank=scope["state"].get("wanted_rank"),
                    owner=owner,
                    order=order,
                    generates=self._path in (CHAT, COMPLETIONS),
                    is_one_sequence=fields.get("n", 1) == 1 and not _has_many_prompts(fields),
                )

            exchange = RelayExchange(gateway.dispatcher, make_job, scope, send)
            gateway.track(exchange, held)
            streamed = self._path in _GENERATING and fields.get("stream") is True
            # A change that one engine has made must reach the others, even if the client leaves.
            if response := await exchange.run(scope, _never if change else receive, streamed=streamed):
                if change and response.status_code == 200:
                    await gateway.set_adapter(change)
                await response(scope, receive, send)

    def _read(self, http: Request, body: bytes) -> tuple[dict[str, Any], ProxyRequest]:
        headers = {
            name: value for name in _HEADERS if (value := http.headers.get(name, "")).isascii() and value
        }
        if self._path in _UPLOADS:
            headers["content-type"] = http.headers.get("content-type", "")
            if not headers["content-type"].startswith("multipart/") or not headers["content-type"].isascii():
                raise ApiError(400, "the body must be multipart/form-data")
        if self._path in _UPLOADS or self._method == "GET":
            return {}, ProxyRequest(0, self._method, self._path, headers, body)
        fields = parse_object(body)
        body = body.removeprefix(codecs.BOM_UTF8)
        blocks = text_blocks(fields) if self._path in _GENERATING else []
        return fields, ProxyRequest(
            0, "POST", self._path, headers | {"content-type": "application/json"}, body, blocks
        )

    def _check_model(self, fields: dict[str, Any]) -> None:
        if not isinstance(name := fields.get("model", ""), str):
            raise bad_field("model", "expected a name")
        if name:
            self._gateway.check_name(name)

    def _adapter_change(self, fields: dict[str, Any], body: bytes) -> SetAdapter | None:
        """One rank's engine judges the request. If that takes it, all others are told."""
        if self._path not in (LOAD_ADAPTER, UNLOAD_ADAPTER):
            return None
        name, loaded = fields.get("lora_name"), self._gateway.membership.adapters.calls
        if not name or not isinstance(name, str):
            raise bad_field("lora_name", "expected the adapter's name")
        if self._path == UNLOAD_ADAPTER:
            if name not in loaded:
                raise ApiError(
                    404, f"lora_name: {name!r:.200} was not loaded through this endpoint", "lora_name"
                )
            return SetAdapter(name, None)
        if name in self._gateway.names and not (name in loaded and fields.get("load_inplace")):
            raise bad_field("lora_name", f"{name!r:.200} is in use; choose another, or unload it first")
        if len(body) > MAX_ADAPTER_CALL_BYTES or len(loaded) >= MAX_ADAPTERS:
            limits = f"{MAX_ADAPTERS} adapters, each loaded by at most {MAX_ADAPTER_CALL_BYTES} bytes"
            raise ApiError(400, f"a deployment holds at most {limits}; unload some, or send less")
        return SetAdapter(name, AdapterCall(self._path, body.decode(), time.time_ns()))


def _never() -> "asyncio.Future[Message]":
    return asyncio.get_running_loop().create_future()


def _has_many_prompts(fields: dict[str, Any]) -> bool:
    prompt = fields.get("prompt")
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
