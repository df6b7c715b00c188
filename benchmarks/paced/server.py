"""Streams completions as vLLM does, token ids included, so that a rank treats it as it would vLLM."""

import argparse
import asyncio
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import uvloop
from aiohttp import web

MODEL, WORD, WORD_ID = "paced", " word", 2229


def _event(stream_id, choices, **more):
    envelope = {"id": stream_id, "object": "text_completion", "created": int(time.time()), "model": MODEL}
    return b"data: " + msgspec.json.encode({**envelope, "choices": choices, **more}) + b"\n\n"


@dataclass(eq=False)
class Stream:
    response: web.StreamResponse
    event: bytes
    later_events: bytes
    tokens_left: int
    last_is_due: asyncio.Event = field(default_factory=asyncio.Event)


class PacedServer:
    def __init__(self, interval, prefill):
        self._interval, self._prefill = interval, prefill
        self._open = set()

    async def complete(self, request):
        body, stream_id = await request.json(), f"cmpl-{secrets.token_hex(16)}"
        prompt, tokens = body["prompt"], body["max_tokens"]
        asked = len(prompt.split() if isinstance(prompt, str) else prompt)
        choice = {"index": 0, "text": WORD, "logprobs": None, "finish_reason": None, "stop_reason": None}
        first = choice = {**choice, "prompt_token_ids": None, "token_ids": None}
        if body.get("return_token_ids"):
            choice = {**choice, "token_ids": [WORD_ID]}
            first = {**choice, "prompt_token_ids": [secrets.randbelow(40_000) for _ in range(asked)]}
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(self._prefill)
        stream = Stream(
            response, *(_event(stream_id, [each], usage=None) for each in (first, choice)), tokens
        )
        self._open.add(stream)
        try:
            await stream.last_is_due.wait()
        finally:
            self._open.discard(stream)
        usage = {"prompt_tokens": asked, "completion_tokens": tokens, "total_tokens": asked + tokens}
        last = _event(
            stream_id, [{**(choice if tokens > 1 else first), "finish_reason": "length"}], usage=None
        )
        await response.write_eof(last + _event(stream_id, [], usage=usage) + b"data: [DONE]\n\n")
        return response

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
                        await stream.response.write(stream.event)
                    stream.event = stream.later_events


async def _list_models(_):
    card = {"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 8192}
    return web.json_response({"object": "list", "data": [card]})


async def serve(port, interval, prefill):
    server, app = PacedServer(interval, prefill), web.Application()
    app.router.add_post("/v1/completions", server.complete)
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
