"""Streams completions and chats as vLLM does, token ids included, so that a rank takes it for vLLM."""

import argparse
import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat

import msgspec
import uvloop
from aiohttp import web

MODEL, WORD, WORD_ID = "paced", " word", 2229


def _event(envelope, choices, **more):
    return b"data: " + msgspec.json.encode({**envelope, "choices": choices, **more}) + b"\n\n"


def _text_of_chat(body):
    tools = [tool["function"].get("description", "") for tool in body.get("tools", ())]
    return " ".join(tools + [message["content"] for message in body["messages"]])


def _text_events(envelope, tokens, choice, prompt_ids):
    choice = {**choice, "text": WORD, "stop_reason": None, "prompt_token_ids": None}
    yield _event(envelope, [{**choice, "prompt_token_ids": prompt_ids}], usage=None)
    yield from repeat(_event(envelope, [choice], usage=None), tokens - 2)


def _chat_events(envelope, tokens, choice, prompt_ids):
    """An agent's turn: 60% of the tokens are reasoning, 30% are text, and the rest are a tool call."""

    def event(**delta):
        return _event(envelope, [{**choice, "delta": delta}])

    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    yield _event(envelope, [role], prompt_token_ids=prompt_ids) + event(reasoning=WORD)
    yield from repeat(event(reasoning=WORD), tokens * 6 // 10)
    yield from repeat(event(content=WORD), tokens * 3 // 10)
    yield event(tool_calls=[{"index": 0, "id": "call_1", "type": "function", "function": {"name": "edit"}}])
    yield from repeat(event(tool_calls=[{"index": 0, "function": {"arguments": WORD}}]))


@dataclass(eq=False)
class Stream:
    transport: asyncio.Transport
    response: web.StreamResponse
    events: Iterator[bytes]
    tokens_left: int
    began: float = field(default_factory=time.monotonic)
    last_is_due: asyncio.Event = field(default_factory=asyncio.Event)


class PacedServer:
    def __init__(self, interval, prefill):
        self._interval, self._prefill = interval, prefill
        self._open = set()

    async def complete(self, request):
        body = await request.json()
        is_chat, tokens = "messages" in body, body["max_tokens"]
        prompt = _text_of_chat(body) if is_chat else body["prompt"]
        asked = len(prompt.split() if isinstance(prompt, str) else prompt)
        kind = "chat.completion.chunk" if is_chat else "text_completion"
        envelope = {
            "id": f"cmpl-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": MODEL,
        }
        choice, prompt_ids = {"index": 0, "logprobs": None, "finish_reason": None, "token_ids": None}, None
        if body.get("return_token_ids"):
            choice["token_ids"], prompt_ids = [WORD_ID], [secrets.randbelow(40_000) for _ in range(asked)]
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(self._prefill)
        events = (_chat_events if is_chat else _text_events)(envelope, tokens, choice, prompt_ids)
        stream = Stream(request.transport, response, events, tokens)
        self._open.add(stream)
        try:
            await stream.last_is_due.wait()
        finally:
            self._open.discard(stream)
        usage = {"prompt_tokens": asked, "completion_tokens": tokens, "total_tokens": asked + tokens}
        last = {
            **choice,
            **({"delta": {"content": WORD}} if is_chat else {"text": WORD}),
            "finish_reason": "length",
        }
        ending = _event(envelope, [last]) + _event(envelope, [], usage=usage)
        await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    async def break_streams(self, _):
        """Cuts the streams that are older than a second, and so not those that it has caused to move here."""
        for stream in list(self._open):
            if time.monotonic() - stream.began > 1:
                stream.transport.abort()
        return web.Response()

    async def step_forever(self):
        due = time.monotonic()
        while True:
            due = max(due + self._interval, time.monotonic())  # as in the paced rank
            await asyncio.sleep(due - time.monotonic())
            for stream in list(self._open):
                stream.tokens_left -= 1
                if stream.tokens_left <= 0:
                    stream.last_is_due.set()
                else:
                    with suppress(ConnectionError):  # its handler is about to be cancelled
                        await stream.response.write(next(stream.events))


async def _list_models(_):
    card = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 8192}
    return web.json_response({"object": "list", "data": [card]})


async def _detokenize(request):
    return web.json_response({"prompt": WORD * len((await request.json())["tokens"])})


async def serve(port, interval, prefill):
    server, app = PacedServer(interval, prefill), web.Application()
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.complete)
    app.router.add_post("/detokenize", _detokenize)
    app.router.add_post("/break_streams", server.break_streams)
    app.router.add_get("/v1/models", _list_models)
    app.router.add_get("/health", _list_models)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    await server.step_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--interval", type=float, required=True, help="seconds between steps")
    parser.add_argument("--prefill", type=float, default=0, help="seconds before a stream joins the steps")
    uvloop.run(serve(**vars(parser.parse_args())))
