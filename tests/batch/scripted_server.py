"""An OpenAI-like server that echoes prompts, and fails as a test tells it to."""

import asyncio
import threading
import time

from aiohttp import web


def prompt_of(body):
    content = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
    return content if isinstance(content, str) else content[-1].get("text", "an image")


def refusal(status, **headers):
    """A step of a script."""

    async def refuse(request):
        named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        return web.json_response({"error": {"message": "not now"}}, status=status, headers=named)

    return refuse


async def hang_up(request):
    request.transport.abort()
    return web.Response()


async def never_answer(request):
    await asyncio.Event().wait()


class ScriptedServer:
    """`script[PROMPT or ROUTE]` lists handlers for its next requests; one that returns None lets it pass."""

    def __init__(self):
        self.script = {}
        self.bodies = []
        self.times = []
        self.routes = []
        self.key = None
        self.headers = {}
        self.checks_model = True
        self.open = self.most_open = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.url = self._call(self._start())

    @property
    def prompts(self):
        return [prompt_of(body) for body in self.bodies]

    def close(self):
        if not self._loop.is_closed():
            self._call(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _start(self):
        app = web.Application(client_max_size=1 << 27)
        app.router.add_route("*", "/{route:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _scripted(self, name, request):
        return await self.script[name].pop(0)(request) if self.script.get(name) else None

    async def _handle(self, request):
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return await refusal(401)(request)
        if request.method == "GET":
            if (response := await self._scripted(request.path, request)) is not None:
                return response
            if request.path == "/v1/models":
                return web.json_response({"data": [{"id": "echo"}, {"id": "adapter"}]})
            return web.Response(status=404)
        self.routes.append(request.path)
        if request.path not in ("/v1/chat/completions", "/v1/completions"):
            return web.json_response({"detail": "Not Found"}, status=404)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            return await self._answer(request, await request.json())
        finally:
            self.open -= 1

    async def _answer(self, request, body):
        self.bodies.append(body)
        self.times.append(time.monotonic())
        if self.checks_model and body["model"] not in ("echo", "adapter"):
            return await refusal(404)(request)
        prompt = prompt_of(body)
        if (response := await self._scripted(prompt, request)) is not None:
            return response
        text = prompt.upper()[: body.get("max_tokens")]
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        choice["finish_reason"] = "length" if len(text) < len(prompt) else "stop"
        answer = {"model": body["model"], "choices": [choice], "usage": {"completion_tokens": len(text)}}
        return web.json_response(answer, headers=self.headers)
