"""What only its rank asks of an engine: the health check, an operator's calls and pauses, and adapters."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import closing, suppress
from weakref import WeakValueDictionary

import msgspec

from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.client import (
    CONNECTION_ERRORS,
    DEFAULT_TIMEOUT,
    JSON_HEADERS,
    EngineClient,
    EngineError,
    EngineInfo,
    describe_error,
)
from fastdeploy_dp.external.engines.base import EngineApi, Json, PauseRoute
from fastdeploy_dp.ipc.messages import AdapterCall, Adapters, EngineAnswer, EngineCall
from fastdeploy_dp.ipc.openai_wire import UNLOAD_ADAPTER, error_message
from fastdeploy_dp.ipc.weights import LoadWeights

HEALTH_TIMEOUT = 5.0
PAUSE_NOTICE = 2.0  # seconds until API servers know of a pause; a heartbeat tells them
POLL_INTERVAL = 0.05
MAX_ANSWER_BYTES = 8 << 20
LOAD_TIMEOUT = 600.0  # long, because the engine may have to download the adapter
BACKGROUND_LOADS = 4  # at once; a request loads its own adapter without waiting for these
# As vLLM and FastDeploy, SGLang, llama-server and TGI name it.
WAITING_REQUESTS = re.compile(
    r"^[\w:]*(?:num_requests_waiting|num_queue_reqs|requests_deferred|tgi_queue_size)(?:\{.*\})? (\S+)",
    re.MULTILINE,
)
KV_CACHE_SIZE = re.compile(r'kv_cache_size_tokens="(\d+)"')  # a label of vLLM's
_NO_WEIGHTS = "its health check says that it has no weights"
_LOADS_WEIGHTS = "it loads other weights"

log = logging.getLogger(__name__)


class ManagedEngine(EngineClient):
    """The rank's client. API servers send the engine no request for as long as it has any `pause_reasons`."""

    def __init__(self, info: EngineInfo, api: EngineApi) -> None:
        super().__init__(info, api)
        self.url = info.url
        self.health_path = "/health"
        self.monitoring_url: str | None = None  # set if its /metrics is on another port
        self.last_post = 0.0  # when it was last given work, on the monotonic clock
        self.pause_reasons: set[str] = set()
        self.on_pause_change: Callable[[], None] = lambda: None
        self._paused_at = 0.0

    async def fetch_monitoring(self, path: str, timeout: float = DEFAULT_TIMEOUT) -> str:
        """Gets /metrics, or another page that is served beside it."""
        if not self.monitoring_url:
            return (await self.fetch(path, timeout=timeout)).decode(errors="replace")
        with closing(ManagedEngine(EngineInfo(self.monitoring_url), self.api)) as other_port:
            return await other_port.fetch_monitoring(path, timeout)

    async def read_metric(self, pattern: re.Pattern[str]) -> int | None:
        """The sum of the values that the pattern finds in /metrics. None if the engine gives none."""
        with suppress(EngineError, ValueError, OverflowError, *CONNECTION_ERRORS):
            if values := pattern.findall(await self.fetch_monitoring("/metrics", HEALTH_TIMEOUT)):
                return int(sum(map(float, values)))
        return None

    async def list_models(self) -> list[Json]:
        listing = msgspec.json.decode(await self.fetch("/v1/models"), type=Json)
        return msgspec.convert(listing.get("data"), list[Json])

    async def health_problem(self) -> str | None:
        """Why the health check fails, as a phrase like "cannot be reached". None if it passes, or is paused.

        Raises asyncio.TimeoutError if it is slow, or says that it is, because such an engine may still work.
        """
        try:
            await self.fetch(self.health_path, timeout=HEALTH_TIMEOUT)
            self._set_pause(_NO_WEIGHTS, False)
        except EngineError as error:
            if error.status == self.api.slow_status:
                raise asyncio.TimeoutError from None
            if error.status != self.api.paused_status:
                return f"answers {self.health_path} with {error}"
            self._set_pause(_NO_WEIGHTS, True)
        except asyncio.TimeoutError:  # since Python 3.11 this is an OSError, so it must come first
            raise
        except OSError as error:
            return f"cannot be reached ({describe_error(error)})"
        return None

    @property
    def is_paused_by_operator(self) -> bool:
        return bool(self.pause_reasons - {_NO_WEIGHTS})

    def _set_pause(self, reason: str, applies: bool) -> None:
        was_paused = bool(self.pause_reasons)
        (self.pause_reasons.add if applies else self.pause_reasons.discard)(reason)
        if self.pause_reasons and not was_paused:
            log.warning("the engine gets no requests, because %s", reason)
            self._paused_at = time.monotonic()
            self.on_pause_change()
        elif was_paused and not self.pause_reasons:
            log.info("the engine gets requests again")
            self.on_pause_change()

    async def wait_until_pause_is_known(self) -> None:
        """Returns when API servers know of the pause, or when it has ended."""
        while self.pause_reasons and time.monotonic() < self._paused_at + PAUSE_NOTICE:
            await asyncio.sleep(POLL_INTERVAL)

    async def call(self, call: EngineCall, is_busy: Callable[[], bool], drain_timeout: float) -> EngineAnswer:
        """A call that pauses the engine first waits for its requests to end or move, or they would fail."""
        routes, path = self.api.pause_routes, call.path.partition("?")[0].rstrip("/")
        pauses = any(route.pause == path for route in routes) and _reason(path) not in self.pause_reasons
        if pauses:
            deadline = time.monotonic() + drain_timeout
            self._set_pause(_reason(path), True)
            await self.wait_until_pause_is_known()
            while is_busy() and time.monotonic() < deadline:
                await asyncio.sleep(POLL_INTERVAL)
        status, body = await self._send(call)
        has_worked = 200 <= status < 300
        if pauses and not has_worked:
            self._set_pause(_reason(path), False)
        for route in routes:
            if route.resume == path and has_worked and not await self._is_still_paused(route):
                self._set_pause(_reason(route.pause), False)
        return EngineAnswer(call.key, status, body[:MAX_ANSWER_BYTES])

    async def load_weights(self, order: LoadWeights) -> str | None:
        """Returns the error if that may have left a mix. Raises StartupError if nothing has changed."""
        if not (calls := self.api.weights_calls(order)) and order.folder:
            raise StartupError(f"{self.api.title} at {self.url} has no route that loads weights")
        self._set_pause(_LOADS_WEIGHTS, True)
        try:
            for number, (path, body) in enumerate(calls):
                status, answer = await self._send(EngineCall(0, "POST", path, msgspec.json.encode(body)))
                if status == 404 and not number:
                    raise StartupError(f"{self.api.title} at {self.url} was not started with {path}")
                if status != 200 or re.search(rb'"success": ?false', answer):
                    return f"{self.api.title} answered {path} with {status} {error_message(answer)}"
        finally:
            self._set_pause(_LOADS_WEIGHTS, False)
        return None

    async def _send(self, call: EngineCall) -> tuple[int, bytes]:
        try:
            if (call.method, call.path) == ("GET", "/metrics"):  # which may be on another port
                return 200, (await self.fetch_monitoring(call.path)).encode()
            response = await self.request(call.method, call.path, JSON_HEADERS, call.body)
            return response.status, response.body or b""
        except EngineError as error:
            return error.status, error.body
        except CONNECTION_ERRORS as error:
            return 0, f"the engine cannot be reached ({describe_error(error)})".encode()

    async def _is_still_paused(self, route: PauseRoute) -> bool:
        if route.check:
            with suppress(EngineError, msgspec.DecodeError, *CONNECTION_ERRORS):
                return any(msgspec.json.decode(await self.fetch(route.check), type=dict[str, bool]).values())
        return False


def _reason(pause_route: str) -> str:
    return f"an operator has called {pause_route}"


class LoraAdapters:
    """Keeps an engine's adapters the same as those of the rest of the deployment."""

    def __init__(self, engine: ManagedEngine) -> None:
        self.wanted = Adapters(0, {})  # the deployment's adapters, as API servers last reported them
        self._engine = engine
        self._loaded: dict[str, AdapterCall] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by name
        self._background = asyncio.Semaphore(BACKGROUND_LOADS)
        self._in_background: set[str] = set()

    async def sync_all(self) -> None:
        """Makes the engine's adapters match `wanted`."""
        names = (self._loaded.keys() | self.wanted.calls.keys()) - self._in_background
        self._in_background |= names
        await asyncio.gather(*map(self._sync_in_background, names))

    async def _sync_in_background(self, name: str) -> None:
        async with self._background:
            await self.sync(name)
        self._in_background.remove(name)

    async def sync(self, name: str) -> None:
        """Makes one adapter match `wanted`. A change that fails is retried by the next call."""
        async with self._locks.setdefault(name, asyncio.Lock()):
            try:
                while (call := self.wanted.calls.get(name)) != self._loaded.get(name):
                    await self._change(name, call)
            except (EngineError, msgspec.DecodeError, *CONNECTION_ERRORS) as error:
                why = error_message(error.body) if isinstance(error, EngineError) else describe_error(error)
                log.warning("cannot load or unload the adapter %r: %s", name, why)

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    async def _change(self, name: str, load_call: AdapterCall | None) -> None:
        """Loads or replaces the adapter, or unloads it if `load_call` is None."""
        # If the client's request went to this rank, its engine has already made the change.
        listed = any(model.get("id") == name for model in await self._engine.list_models())
        if load_call is None:
            if listed:
                await self._engine.fetch(UNLOAD_ADAPTER, {"lora_name": name})
            del self._loaded[name]
        else:
            if not listed or name in self._loaded:
                await self._engine.fetch(load_call.path, load_call.body.encode(), LOAD_TIMEOUT)
            self._loaded[name] = load_call
