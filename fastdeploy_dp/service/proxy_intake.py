"""Answers API servers on the ZMQ socket of a rank with an external engine. ipc/proxy.py has the messages."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec

from fastdeploy_dp.cache.block_pool import CachedHashes
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.cancelling import cancel_all
from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.isolation import Slots
from fastdeploy_dp.external.lora import LoraAdapters
from fastdeploy_dp.external.operator_calls import call_engine
from fastdeploy_dp.external.tunnel import TunnelExit
from fastdeploy_dp.ipc.messages import (
    Abort,
    Adapters,
    EngineAnswer,
    EngineCall,
    FromRank,
    Greeting,
    Load,
    Retire,
    Step,
    ToRank,
    encode,
)
from fastdeploy_dp.ipc.proxy import CheckEngine, EngineUse, Release, Reserve, TunnelData
from fastdeploy_dp.service.router_socket import RouterSocket

# We cannot see what an engine has cached, so we assume that it holds its latest prompts, up to this many
# blocks. That is about 500,000 tokens.
ASSUMED_CACHE_BLOCKS = 1 << 15

log = logging.getLogger(__name__)


@dataclass
class _ApiServer:
    identity: bytes  # in ZMQ
    tunnel: TunnelExit
    use: EngineUse = field(default_factory=EngineUse)
    # By key: the task that holds each, and the event that releases it.
    reservations: dict[int, tuple["asyncio.Task[None]", asyncio.Event]] = field(default_factory=dict)


class ProxyIntake:
    """Serves from the moment it is made until `close`."""

    def __init__(
        self,
        socket: RouterSocket,
        engine: EngineClient,
        slots: Slots,
        check_health: Callable[[], Awaitable[object]],
        cfg: Config,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()  # gets any fatal error
        self.has_served = False
        self._socket = socket
        self._engine = engine
        self._slots = slots
        self._check_health = check_health
        self._cfg = cfg
        self._loras = LoraAdapters(engine)
        self._servers: dict[bytes, _ApiServer] = {}
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._flex_requests = 0  # that the engine has
        self._use_changed = asyncio.Event()
        self._recent_blocks: OrderedDict[bytes, None] = OrderedDict()
        self._cached_hashes = CachedHashes()
        self._prefill_tokens = 0
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def has_pending_work(self) -> bool:
        """Whether any request is waiting for the engine's model, which must therefore show progress."""
        return any(server.use.expects_progress for server in self._servers.values())

    def load(self) -> Load:
        uses = [server.use for server in self._servers.values()]
        return Load(
            sum(use.running for use in uses), sum(use.waiting for use in uses), 0, self._prefill_tokens
        )

    def _is_busy(self) -> bool:
        return any(server.use.running or server.use.waiting for server in self._servers.values())

    def check_peers(self) -> None:
        """Call it on a timer. Only a failed send reveals that an API server has died with its requests."""
        if self._is_busy():
            self._report_load()

    # Messages.

    def _receive(self) -> None:
        while not self._socket.raw.closed and (received := self._socket.receive()):
            identity, message = received
            if (server := self._servers.get(identity)) is None:
                tunnel = TunnelExit(self._engine.url, partial(self._send, identity))
                server = self._servers[identity] = _ApiServer(identity, tunnel)
            self._handle(server, message)

    def _handle(self, server: _ApiServer, message: ToRank | None) -> None:
        match message:
            case TunnelData():
                server.tunnel.receive(message)
            case EngineUse():
                self._on_use(server, message)
            case None:  # the API server has just connected
                info = encode(self._engine.info)
                self._send(server.identity, Greeting(self.load(), self._cached_hashes.reported(), info))
            case Reserve():
                released = asyncio.Event()
                holder = self.start_background_task(self._reserve(server, message, released))
                server.reservations[message.key] = holder, released
            case Release(key) if key in server.reservations:
                server.reservations.pop(key)[1].set()
            case Abort(key) if key in server.reservations:
                server.reservations.pop(key)[0].cancel()
            case CheckEngine():
                self.start_background_task(self._check_engine(server, message))
            case EngineCall():
                self.start_background_task(self._call(server, message))
            case Adapters() if message.changed_ns > self._loras.wanted.changed_ns:
                self._loras.wanted = message
                self.start_background_task(self._loras.sync_all())
            case Retire() if not self.failure.done():
                self.failure.set_exception(StartupError(f"it is replaced, because {message.reason}"))

    def _send(self, identity: bytes, message: FromRank) -> None:
        if not self._socket.send(identity, message) and (dead := self._servers.pop(identity, None)):
            dead.tunnel.close()
            for holder, _ in dead.reservations.values():
                holder.cancel()
            self._wake_flex_requests()
            self._report_load()
        # ZMQ's descriptor is edge-triggered, and a send can consume the notification of an incoming message.
        self._loop.call_soon(self._receive)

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

    async def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        for server in self._servers.values():
            server.tunnel.close()
        await cancel_all(self._background_tasks)

    # The engine's load, and its cache.

    def _on_use(self, server: _ApiServer, use: EngineUse) -> None:
        server.use = use
        self._engine.progress_count += use.progress
        self.has_served |= use.answers > 0
        self._prefill_tokens += use.prefill_tokens
        for blocks in use.prompts:
            self._engine.last_post = time.monotonic()
            self._remember_prompt(blocks)
        self._wake_flex_requests()
        self._report_load()

    def _remember_prompt(self, blocks: list[bytes]) -> None:
        for name in reversed(blocks):  # so that a prompt's end is forgotten before its beginning
            if name not in self._recent_blocks:
                self._cached_hashes.add(name)
            self._recent_blocks[name] = None
            self._recent_blocks.move_to_end(name)
        while len(self._recent_blocks) > ASSUMED_CACHE_BLOCKS:
            self._cached_hashes.remove(self._recent_blocks.popitem(last=False)[0])

    def _report_load(self) -> None:
        step = Step([], self.load(), *self._cached_hashes.take_changes())
        for identity in list(self._servers):
            self._send(identity, step)

    # Reservations.

    async def _reserve(self, server: _ApiServer, wish: Reserve, released: asyncio.Event) -> None:
        if name := wish.adapter:
            await self._loras.sync(name)
            if name in self._loras.wanted.calls and not self._loras.is_loaded(name):
                problem = f"it could not load the adapter {name!r}"
                return self._send(server.identity, EngineAnswer(wish.key, 0, problem.encode()))
        async with AsyncExitStack() as held:
            fields = {}
            if wish.is_flex:
                await held.enter_async_context(self._flex_turn())
            if wish.slots:
                slot = self._slots.assign(wish.blocks, takes_one=wish.slots == "one")
                fields = await held.enter_async_context(slot)
            self._send(server.identity, EngineAnswer(wish.key, 200, msgspec.json.encode(fields)))
            await released.wait()
        return None

    @asynccontextmanager
    async def _flex_turn(self) -> AsyncIterator[None]:
        """While interactive requests are open, the engine gets only one flex request at a time."""
        while self._flex_requests and any(server.use.has_interactive for server in self._servers.values()):
            await self._use_changed.wait()
        self._flex_requests += 1
        try:
            yield
        finally:
            self._flex_requests -= 1
            self._wake_flex_requests()

    def _wake_flex_requests(self) -> None:
        self._use_changed.set()
        self._use_changed = asyncio.Event()

    # Questions about the engine.

    async def _check_engine(self, server: _ApiServer, check: CheckEngine) -> None:
        """If the engine is down, this raises and so ends the rank.

        The API server then moves the request along with the rank's others, and counts no failed attempt.
        """
        await self._check_health()
        log.warning("%s", check.log_line)
        was_paused = self._engine.pause.is_on
        await self._engine.pause.wait_until_known()  # or the request might come straight back
        self._send(server.identity, EngineAnswer(check.key, 503 if was_paused else 200))

    async def _call(self, server: _ApiServer, call: EngineCall) -> None:
        answer = await call_engine(self._engine, call, self._is_busy, self._cfg.drain_timeout)
        self._send(server.identity, answer)
