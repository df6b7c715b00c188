"""The ZMQ socket of a rank with an external engine: requests in, the engine's answers out."""

import asyncio
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from fastdeploy_dp.cache.cached_hashes import CachedHashes
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.adapters import AdapterSet
from fastdeploy_dp.external.call import Call
from fastdeploy_dp.external.server import Server
from fastdeploy_dp.ipc.messages import Abort, Adapters, FromRank, Greeting, Load, Step
from fastdeploy_dp.ipc.proxy import (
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
# An engine's step reaches us as an event on each of many connections; this gathers them into one message.
GATHER_SECONDS = 0.001
LARGE_ANSWER_BYTES = 1 << 20
# We cannot see an engine's cache, and take it to hold the prompts that it had last: some 500,000 tokens.
REMEMBERED_BLOCKS = 1 << 15

log = logging.getLogger(__name__)


class Front:
    def __init__(
        self,
        socket: RouterSocket,
        server: Server,
        check_health: Callable[[], Awaitable[object]],
        *,
        relay_only: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()
        self.has_served = False
        self._socket = socket
        self._server = server
        self._check_health = check_health
        self._relay_only = relay_only
        self._adapters = AdapterSet(server)
        self._tasks: dict[bytes, dict[int, asyncio.Task[None]]] = {}  # by API server and key
        self._chores: set[asyncio.Task[None]] = set()
        self._running: dict[tuple[bytes, int], Call] = {}  # at the engine
        self._call_ended = asyncio.Event()
        self._outbox: defaultdict[bytes, list[ProxyOutput]] = defaultdict(list)
        self._flush_due: asyncio.Handle | None = None
        self._report_due: asyncio.Handle | None = None
        self._recent: OrderedDict[bytes, None] = OrderedDict()
        self._holdings = CachedHashes()
        self._prefill_tokens = 0
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def is_owed(self) -> bool:
        return any(call.is_owed for call in self._running.values())

    def load(self) -> Load:
        running = sum(not call.is_queued for call in self._running.values())
        return Load(running, sum(map(len, self._tasks.values())) - running, 0, self._prefill_tokens)

    def _receive(self) -> None:
        """Also due after each send: ZMQ's descriptor signals edges only, and a send can swallow one."""
        while received := self._socket.receive():
            peer, message = received
            tasks = self._tasks.setdefault(peer, {})
            if message is None:
                self._send(peer, Greeting(self.load(), self._holdings.reported()))
            elif isinstance(message, ProxyRequest):
                tasks[message.key] = self.start_chore(self._serve(peer, message))
                self._remember(message.blocks)
            elif isinstance(message, Abort) and (task := tasks.pop(message.key, None)):
                task.cancel()  # which closes the connection, and that is how an engine hears of it
            elif isinstance(message, PrefillFinished) and (call := self._running.get((peer, message.key))):
                call.awaits_prefill = False
            elif isinstance(message, Adapters) and message.changed_ns > self._adapters.wanted.changed_ns:
                self._adapters.wanted = message
                self.start_chore(self._adapters.catch_up())
            self._report_soon()

    def start_chore(self, work: Awaitable[None]) -> "asyncio.Task[None]":
        """It lasts until `close` at most, and whatever it raises becomes the `failure`."""
        task = asyncio.ensure_future(work)
        self._chores.add(task)
        task.add_done_callback(self._collect)
        return task

    def _collect(self, task: "asyncio.Task[None]") -> None:
        self._chores.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self.failure.done():
            self.failure.set_exception(error)

    async def _serve(self, peer: bytes, order: ProxyRequest) -> None:
        emit = partial(self._emit, peer)
        try:
            call = Call(order, self._server, emit, relay_only=self._relay_only)
            while call.is_flex and self._must_yield():
                await self._call_ended.wait()
            self._running[peer, order.key] = call
            if failure := await call.run(self._adapters):
                if not failure.is_clients:
                    # If the engine is down this ends the rank, and the request moves with all the others.
                    await self._check_health()
                    log.warning("%s %s: %s", order.method, order.path, failure.reason)
                emit(failure)
        except StartupError:
            raise
        except Exception:  # one request must not take the others down
            log.exception("%s %s failed", order.method, order.path)
            emit(
                ProxyFailure(order.key, "the rank failed on this request; its log has the cause", True, None)
            )
        finally:
            self._running.pop((peer, order.key), None)
            self._tasks.get(peer, {}).pop(order.key, None)
            self._call_ended.set()
            self._call_ended = asyncio.Event()
            self._report_soon()

    def _must_yield(self) -> bool:
        """Beside interactive requests, flex ones go to the engine one at a time."""
        return len({call.is_flex for call in self._running.values()}) == 2

    def _remember(self, blocks: list[bytes]) -> None:
        for name in reversed(blocks):  # so that a prompt's end is forgotten before its beginning
            if name not in self._recent:
                self._holdings.add(name)
            self._recent[name] = None
            self._recent.move_to_end(name)
        while len(self._recent) > REMEMBERED_BLOCKS:
            self._holdings.remove(self._recent.popitem(last=False)[0])
        if blocks:
            self._report()

    def _emit(self, peer: bytes, item: ProxyOutput) -> None:
        if isinstance(item, ResponseEnd):
            self.has_served = True
            self._prefill_tokens += item.prompt_tokens - item.cached_tokens
        elif isinstance(item, FullResponse) and len(item.body) > LARGE_ANSWER_BYTES:
            self._flush()  # several could exceed the size of a message
        self._outbox[peer].append(item)
        if self._flush_due is None:
            self._flush_due = self._loop.call_later(GATHER_SECONDS * (len(self._running) > 1), self._flush)

    def _flush(self) -> None:
        outbox, self._outbox, self._flush_due = self._outbox, defaultdict(list), None
        for peer, items in outbox.items():
            self._send(peer, ProxyOutputs(items))
        self._receive()

    def _report_soon(self) -> None:
        if self._report_due is None:
            self._report_due = self._loop.call_later(LOAD_INTERVAL, self._report_again)

    def _report_again(self) -> None:
        """Reporting while there is work, changed or not, is also how a dead API server is noticed."""
        self._report_due = None
        self._report()
        if self._running:
            self._report_soon()
        self._receive()

    def _report(self) -> None:
        step = Step([], self.load(), *self._holdings.take_changes())
        for peer in list(self._tasks):
            self._send(peer, step)

    def _send(self, peer: bytes, message: FromRank) -> None:
        if not self._socket.send(peer, message):
            for task in self._tasks.pop(peer, {}).values():
                task.cancel()

    async def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        for task in self._chores:
            task.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        for timer in filter(None, (self._flush_due, self._report_due)):
            timer.cancel()
