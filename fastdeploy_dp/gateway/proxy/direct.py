"""Lets an API server read ordinary streams from an engine itself, instead of through the engine's rank.

That saves a hop, which is a third of a token's CPU time. The rank still watches the engine, so we keep it
informed. Whatever needs the rank's help or would be costly here still goes through the rank.
"""

import asyncio
import logging
from collections.abc import Callable

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines import adapter_for
from fastdeploy_dp.external.lora import LoraAdapters
from fastdeploy_dp.external.proxy import ProxyAttempt
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc.control import idle_heartbeat_interval
from fastdeploy_dp.ipc.proxy import (
    DirectFailure,
    DirectLoad,
    EngineAccess,
    ProxyFailure,
    ProxyOutput,
    ProxyRequest,
    ResponseEnd,
)

MAX_BODY_BYTES = 1 << 20  # parsing a larger body would hold up the other streams
REPORT_INTERVAL = 0.5

log = logging.getLogger(__name__)


class DirectStreams:
    """One API server's direct streams from one engine. `deliver` gets what the rank would have sent."""

    def __init__(
        self,
        link: RankLink,
        backend: Backend,
        access: EngineAccess,
        deliver: Callable[[list[ProxyOutput]], None],
    ) -> None:
        self._channel = link.channel
        self._backend = backend
        self._deliver = deliver
        self._engine = EngineClient.with_access(access, adapter_for(backend.cfg, access.owned_by))
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by key
        self._attempts: set[ProxyAttempt] = set()
        self._outputs: list[ProxyOutput] = []
        self._news = DirectLoad()
        self._is_reported_busy = False
        self._next_report = 0.0

    def can_take(self, job: ProxyJob, link: RankLink) -> bool:
        """Only the first attempt at a streamed completion that needs no adapter, slot or other rank."""
        request = job.request
        is_ordinary = job.is_streamed and job.can_split and not (job.is_flex or request.names_adapter)
        is_first = job.rank is None and link.role == "mixed"
        needs_slot = request.key_name is not None and self._engine.adapter.cache_isolation == "slots"
        return is_ordinary and is_first and not needs_slot and len(request.body) <= MAX_BODY_BYTES

    def start(self, request: ProxyRequest) -> None:
        self._tasks[request.key] = task = asyncio.create_task(self._forward(request))
        task.add_done_callback(lambda _: self._tasks.pop(request.key))
        self._news.blocks.append(request.blocks)

    def cancel(self, key: int) -> None:
        """This closes the HTTP connection, which tells the engine to stop."""
        if task := self._tasks.get(key):
            task.cancel()

    def note_answer(self, end: ResponseEnd) -> None:
        self._news.answers += 1
        self._news.prefill_tokens += end.prompt_tokens - end.cached_tokens

    async def _forward(self, request: ProxyRequest) -> None:
        attempt: ProxyAttempt | None = None
        try:
            self._attempts.add(attempt := ProxyAttempt(request, self._engine, self._emit, self._backend.cfg))
            if not self._is_reported_busy:  # at once, since the rank must now hold back flex requests
                self._send_report()
            failure = await attempt.run(LoraAdapters(self._engine))
        except Exception:  # one request must not take the others down
            log.exception("%s %s failed", request.method, request.path)
            reason = "the API server failed on this request; its log has the cause"
            failure = ProxyFailure(request.key, reason, True, None)
        finally:
            self._attempts.discard(attempt)
        if failure and failure.is_clients:
            self._emit(failure)
        elif failure:
            self._channel.send(DirectFailure(request.path, failure))

    def _emit(self, output: ProxyOutput) -> None:
        if not self._outputs:
            self._loop.call_soon(self._flush)
        self._outputs.append(output)

    def _flush(self) -> None:
        outputs, self._outputs = self._outputs, []
        self._deliver(outputs)

    def report(self, now: float) -> None:
        """Call it on a timer."""
        if self._is_reported_busy and now >= self._next_report:
            self._next_report = now + min(
                REPORT_INTERVAL, idle_heartbeat_interval(self._backend.cfg.stall_timeout) / 2
            )
            self._send_report()

    def _send_report(self) -> None:
        news = self._news
        news.waiting = sum(attempt.is_queued for attempt in self._attempts)
        news.running = len(self._attempts) - news.waiting
        news.progress, self._engine.progress_count = self._engine.progress_count, 0
        self._channel.send(news)
        self._news, self._is_reported_busy = DirectLoad(), bool(self._attempts or self._outputs)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._engine.close()
