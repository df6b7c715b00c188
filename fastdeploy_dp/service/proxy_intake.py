"""Forwards requests from a rank's ZMQ socket to an external engine, and returns its answers."""

import asyncio
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from fastdeploy_dp.cache.cached_hashes import CachedHashes
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.cancelling import cancel_all
from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.lora import LoraAdapters
from fastdeploy_dp.external.operator_calls import call_engine
from fastdeploy_dp.external.proxy import ProxyAttempt
from fastdeploy_dp.ipc.messages import Abort, Adapters, EngineCall, FromRank, Greeting, Load, Retire, Step
from fastdeploy_dp.ipc.openai_wire import error_message
from fastdeploy_dp.ipc.proxy import (
    DirectFailure,
    DirectLoad,
    EngineAccess,
    FullResponse,
    PrefillFinished,
    ProxyFailure,
    ProxyOutput,
    ProxyOutputs,
    ProxyRequest,
    ResponseEnd,
)
from fastdeploy_dp.service.router_socket import RouterSocket

LOAD_INTERVAL = 0.1
# One engine step produces an event on each of many connections. We wait this many seconds for all of them,
# and send them to the API server in one message.
BATCH_WINDOW = 0.001
LARGE_ANSWER_BYTES = 1 << 20
# We cannot see what an engine has cached, so we assume that it holds its latest prompts, up to this many
# blocks. That is about 500,000 tokens.
ASSUMED_CACHE_BLOCKS = 1 << 15

log = logging.getLogger(__name__)


def _paused(key: int) -> ProxyFailure:
    """It has no answer for the client, so the API server tries again, even on this rank."""
    return ProxyFailure(key, "the engine is paused", False, None, is_busy=True)


class ProxyIntake:
    """Serves from the moment it is made until `close`. A "peer" is an API server's ZMQ identity."""

    def __init__(
        self,
        socket: RouterSocket,
        engine: EngineClient,
        check_health: Callable[[], Awaitable[object]],
        cfg: Config,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()  # gets any fatal error
        self.has_served = False
        self._socket = socket
        self._engine = engine
        self._check_health = check_health
        self._cfg = cfg
        self._loras = LoraAdapters(engine)
        self._requests: dict[bytes, dict[int, asyncio.Task[None]]] = {}  # by peer, then by key
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._running: dict[tuple[bytes, int], ProxyAttempt] = {}  # those sent to the engine
        self._direct: dict[bytes, DirectLoad] = {}  # by peer, for those that have direct streams
        self._attempt_ended = asyncio.Event()
        self._outbox: defaultdict[bytes, list[ProxyOutput]] = defaultdict(list)
        self._flush_timer: asyncio.Handle | None = None
        self._report_timer: asyncio.Handle | None = None
        self._recent_blocks: OrderedDict[bytes, None] = OrderedDict()
        self._cached_hashes = CachedHashes()
        self._prefill_tokens = 0
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def has_pending_work(self) -> bool:
        """Whether any request is waiting for the engine's model, which must therefore show progress."""
        return bool(self._direct) or any(attempt.expects_progress for attempt in self._running.values())

    def load(self) -> Load:
        running = sum(not attempt.is_queued for attempt in self._running.values())
        waiting = sum(map(len, self._requests.values())) - running
        for direct in self._direct.values():
            running, waiting = running + direct.running, waiting + direct.waiting
        return Load(running, waiting, 0, self._prefill_tokens)

    def check_peers(self) -> None:
        """Call it on a timer. Only a failed send reveals that an API server has died with its streams."""
        if self._direct:
            self._report_load()
            self._receive()

    def _receive(self) -> None:
        """Handles all messages that have arrived.

        It must also be called after sending. ZMQ's descriptor is edge-triggered, and a send can consume the
        notification of an incoming message.
        """
        while received := self._socket.receive():
            peer, message = received
            requests = self._requests.setdefault(peer, {})
            if message is None:  # the API server has just connected
                self._send(peer, Greeting(self.load(), self._cached_hashes.reported(), self._offer()))
            elif isinstance(message, DirectLoad):
                self._on_direct_load(peer, message)
                continue
            elif isinstance(message, DirectFailure):
                self.start_background_task(self._confirm(peer, message.path, message.failure))
            elif isinstance(message, ProxyRequest):
                requests[message.key] = self.start_background_task(self._forward(peer, message))
                self._remember_prompt(message.blocks)
                if message.blocks:
                    self._report_load()
            elif isinstance(message, Abort) and (task := requests.pop(message.key, None)):
                task.cancel()  # this closes the HTTP connection, which tells the engine to stop
            elif isinstance(message, EngineCall):
                self.start_background_task(self._call(peer, message))
            elif isinstance(message, Retire) and not self.failure.done():
                self.failure.set_exception(StartupError(f"it is replaced, because {message.reason}"))
            elif isinstance(message, PrefillFinished) and (attempt := self._running.get((peer, message.key))):
                attempt.awaits_prefill = False
            elif isinstance(message, Adapters) and message.changed_ns > self._loras.wanted.changed_ns:
                self._loras.wanted = message
                self.start_background_task(self._loras.sync_all())
            self._schedule_report()

    def _offer(self) -> EngineAccess | None:
        """For API servers on this node. An engine whose every event we parse stays ours."""
        is_shared = self._socket.address.startswith("ipc://") and not self._engine.adapter.may_skip_token_ids
        return self._engine.access() if is_shared else None

    def _on_direct_load(self, peer: bytes, news: DirectLoad) -> None:
        self._direct[peer] = news
        if not news.running + news.waiting:
            del self._direct[peer]
        self._engine.progress_count += news.progress
        self.has_served |= news.answers > 0
        self._prefill_tokens += news.prefill_tokens
        for blocks in news.blocks:  # one entry for each new request
            self._engine.last_post = time.monotonic()
            self._remember_prompt(blocks)
        self._wake_flex_requests()
        self._report_load()

    def start_background_task(self, work: Awaitable[None]) -> "asyncio.Task[None]":
        """`close` cancels the task. If it raises an exception, that is set on `failure`."""
        task = asyncio.ensure_future(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        self._background_tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    async def _forward(self, peer: bytes, request: ProxyRequest) -> None:
        emit = partial(self._emit, peer)
        try:
            attempt = ProxyAttempt(request, self._engine, emit, self._cfg)
            if not await self._engine.pause.hold(self._cfg.failover_timeout):
                return emit(_paused(request.key))
            while attempt.is_flex and self._flex_must_wait():
                await self._attempt_ended.wait()
            self._running[peer, request.key] = attempt
            if failure := await attempt.run(self._loras):
                await self._confirm(peer, request.path, failure)
        except StartupError:
            raise
        except Exception:  # one request must not take the others down
            log.exception("%s %s failed", request.method, request.path)
            emit(
                ProxyFailure(
                    request.key, "the rank failed on this request; its log has the cause", True, None
                )
            )
        finally:
            self._running.pop((peer, request.key), None)
            self._requests.get(peer, {}).pop(request.key, None)
            self._wake_flex_requests()
            self._schedule_report()

    async def _call(self, peer: bytes, call: EngineCall) -> None:
        def is_busy() -> bool:
            return bool(self._running or self._direct)

        self._send(peer, await call_engine(self._engine, call, is_busy, self._cfg.drain_timeout))
        self._receive()

    async def _confirm(self, peer: bytes, path: str, failure: ProxyFailure) -> None:
        """Sends the failure, unless the engine is down. In that case this raises, which ends the rank.

        The API server then moves the request along with the rank's others, and counts no failed attempt.
        """
        if not failure.is_clients:
            await self._check_health()
            detail = f": {error_message(failure.answer.body)}" if failure.answer else ""
            log.warning("%s: %s%s", path, failure.reason, detail)
            pause = self._engine.pause
            if pause.is_on and not (await pause.hold(0) and pause.is_on):  # also if the pause has just ended
                failure = _paused(failure.key)
        self._emit(peer, failure)

    def _wake_flex_requests(self) -> None:
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()

    def _flex_must_wait(self) -> bool:
        """While interactive requests are running, the engine gets only one flex request at a time."""
        kinds = {attempt.is_flex for attempt in self._running.values()}
        return True in kinds and (False in kinds or bool(self._direct))

    def _remember_prompt(self, blocks: list[bytes]) -> None:
        """Tells API servers that this rank now has the prompt cached, for cache-aware routing."""
        for name in reversed(blocks):  # so that a prompt's end is forgotten before its beginning
            if name not in self._recent_blocks:
                self._cached_hashes.add(name)
            self._recent_blocks[name] = None
            self._recent_blocks.move_to_end(name)
        while len(self._recent_blocks) > ASSUMED_CACHE_BLOCKS:
            self._cached_hashes.remove(self._recent_blocks.popitem(last=False)[0])

    def _emit(self, peer: bytes, item: ProxyOutput) -> None:
        if isinstance(item, ResponseEnd):
            self.has_served = True
            self._prefill_tokens += item.prompt_tokens - item.cached_tokens
        elif isinstance(item, FullResponse) and len(item.body) > LARGE_ANSWER_BYTES:
            self._flush()  # several large answers together could exceed the size limit of a message
        self._outbox[peer].append(item)
        if self._flush_timer is None:
            self._flush_timer = self._loop.call_later(BATCH_WINDOW * (len(self._running) > 1), self._flush)

    def _flush(self) -> None:
        outbox, self._outbox, self._flush_timer = self._outbox, defaultdict(list), None
        for peer, items in outbox.items():
            self._send(peer, ProxyOutputs(items))
        self._receive()

    def _schedule_report(self) -> None:
        if self._report_timer is None:
            self._report_timer = self._loop.call_later(LOAD_INTERVAL, self._on_report_timer)

    def _on_report_timer(self) -> None:
        """Reports repeatedly while requests run, because a failed send reveals a dead API server."""
        self._report_timer = None
        self._report_load()
        if self._running:
            self._schedule_report()
        self._receive()

    def _report_load(self) -> None:
        step = Step([], self.load(), *self._cached_hashes.take_changes())
        for peer in list(self._requests):
            self._send(peer, step)

    def _send(self, peer: bytes, message: FromRank) -> None:
        """If the API server is dead, cancels its requests."""
        if not self._socket.send(peer, message):
            if self._direct.pop(peer, None):
                self._wake_flex_requests()
                self._schedule_report()
            for task in self._requests.pop(peer, {}).values():
                task.cancel()

    async def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        await cancel_all(self._background_tasks)
        for timer in filter(None, (self._flush_timer, self._report_timer)):
            timer.cancel()
