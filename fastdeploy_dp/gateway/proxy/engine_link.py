"""An API server's use of one rank's engine: it runs the attempts there, and keeps the rank informed."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import msgspec

from fastdeploy_dp.external.attempt import Attempt, EngineRequest, Failure
from fastdeploy_dp.external.client import EngineClient, EngineInfo
from fastdeploy_dp.external.engines import api_for
from fastdeploy_dp.external.slot_move import SlotMove
from fastdeploy_dp.external.streams.events import Deliver, Ending
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.external.tunnel import TunnelEntrance
from fastdeploy_dp.gateway.dispatch.dispatcher import Backend
from fastdeploy_dp.gateway.dispatch.job import RankLink
from fastdeploy_dp.ipc.control import idle_heartbeat_interval
from fastdeploy_dp.ipc.messages import Abort, EngineAnswer, EngineCall, FromRank, Greeting, ToRank
from fastdeploy_dp.ipc.openai_wire import error_message
from fastdeploy_dp.ipc.proxy import CheckEngine, EngineUse, Release, Reserve, StrategyName, TunnelData

REPORT_INTERVAL = 0.5
OVERDUE_AFTER = 2.0  # seconds without a first token
FEW_REQUESTS = 8  # with more than this many, the rank hears of a change only with the next regular report

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Order:
    """An attempt to make, and who gets its output. `on_result` is called once, unless it is cancelled."""

    key: int
    request: EngineRequest
    sent: SentEvents
    on_result: Callable[[Ending | Failure], None]
    deliver: Deliver = lambda events, tokens: None
    on_strategy: Callable[[StrategyName], None] = lambda name: None
    slot_move: SlotMove | None = None


class EngineLink:
    def __init__(self, link: RankLink, backend: Backend) -> None:
        self._link = link
        self._backend = backend
        self._engine: EngineClient  # made from the rank's greeting
        self._has_greeted = asyncio.Event()
        self._is_closed = False
        self._tunnel = TunnelEntrance(self._tell_rank)
        self._tasks: dict[int, asyncio.Task[None]] = {}  # these four are by key
        self._attempts: dict[int, Attempt] = {}
        self._reserving: set[int] = set()
        self._questions: dict[int, asyncio.Future[EngineAnswer]] = {}
        self.slots_being_saved: set[asyncio.Task[bool]] = set()
        self._saving_turn, self._restored_slots = asyncio.Lock(), set[int]()
        self._news = EngineUse()
        self._is_rank_up_to_date = True
        self._next_report = 0.0

    def start(self, order: Order) -> None:
        self._tasks[order.key] = asyncio.create_task(self._run(order))

    def cancel(self, key: int) -> None:
        """This closes the HTTP connection, which tells the engine to stop."""
        if task := self._tasks.pop(key, None):
            task.cancel()
        if attempt := self._attempts.get(key):
            attempt.cancel()

    def start_slot_move(self, stop: Callable[[], bool]) -> SlotMove | None:
        """None if this engine cannot give up a slot. If it can, the move calls `stop` once it is ready."""
        if not self._engine.info.slot_folder:
            return None
        move = SlotMove(self._engine, self._saving_turn, stop)
        self.slots_being_saved.add(move.saving)
        move.saving.add_done_callback(self.slots_being_saved.remove)
        return move

    def note_prefill_done(self, key: int) -> None:
        """From now on, the attempt's own engine must show progress."""
        if attempt := self._attempts.get(key):
            attempt.awaits_prefill = False

    async def ask_rank(self, question: EngineCall | Reserve | CheckEngine) -> EngineAnswer:
        """A rank that has gone never answers. Cancel it to give up."""
        self._questions[question.key] = answer = asyncio.Future[EngineAnswer]()
        self._tell_rank(question)
        try:
            return await answer
        finally:
            del self._questions[question.key]

    def on_message(self, message: FromRank) -> None:
        if isinstance(message, TunnelData):
            self._tunnel.receive(message)
        elif isinstance(message, EngineAnswer):
            if (answer := self._questions.get(message.key)) and not answer.done():
                answer.set_result(message)
        elif isinstance(message, Greeting):
            info = msgspec.msgpack.decode(message.engine, type=EngineInfo)
            is_local = self._link.announcement.address.startswith("ipc://")
            info.slot_folder = info.slot_folder if is_local else None
            api = api_for(self._backend.cfg, info.owned_by)
            self._engine = EngineClient(info, api, None if is_local else self._tunnel.connect)
            self._has_greeted.set()

    def close(self) -> None:
        for key in list(self._tasks):
            self.cancel(key)
        if self._has_greeted.is_set():
            self._engine.close()
        self._is_closed = True

    def _tell_rank(self, message: ToRank) -> None:
        if not self._is_closed:
            self._link.channel.send(message)

    # One attempt.

    async def _run(self, order: Order) -> None:
        key, request = order.key, order.request
        await self._has_greeted.wait()
        try:
            attempt = Attempt(
                request, self._engine, self._backend.cfg, order.sent, order.deliver, order.on_strategy
            )
            self._attempts[key] = attempt
            if request.body:
                self._news.prompts.append(request.blocks)
            self._note_change()
            if order.slot_move:
                await order.slot_move.restore(self._engine, self._restored_slots)
                order.slot_move = None  # frees its memory
            wish = attempt.reservation(key)
            result = await (self._run_reserved(attempt, wish) if wish else attempt.run())
            if isinstance(result, Ending):
                self._news.answers += 1
                self._news.prefill_tokens += (result.usage.prompt_tokens or 0) - (
                    result.usage.cached_tokens or 0
                )
            elif not (result.is_clients or result.is_busy):
                result = await self._confirm(key, request, result)
        except Exception:  # the request must still end
            log.exception("%s %s failed", request.method, request.path)
            result = Failure("the API server failed on this request; its log has the cause", is_clients=True)
        finally:
            self._attempts.pop(key, None)
            self._note_change()
        if self._tasks.pop(key, None):
            order.on_result(result)

    async def _run_reserved(self, attempt: Attempt, wish: Reserve) -> Ending | Failure:
        result: Ending | Failure | None = None
        try:
            self._reserving.add(wish.key)
            answer = await self.ask_rank(wish)
            self._reserving.remove(wish.key)
            if not answer.status:
                return Failure(f"the rank failed: {answer.body.decode()}", is_clients=False)
            self._note_change()
            return (result := await attempt.run(msgspec.json.decode(answer.body)))
        finally:
            self._reserving.discard(wish.key)
            self._tell_rank(Release(wish.key) if isinstance(result, Ending) else Abort(wish.key))

    async def _confirm(self, key: int, request: EngineRequest, failure: Failure) -> Failure:
        """If the engine is down, this never returns, and the job moves along with the rank's others."""
        detail = f": {error_message(failure.answer.body or b'')}" if failure.answer else ""
        answer = await self.ask_rank(CheckEngine(key, f"{request.path}: {failure.reason}{detail}"))
        # Without an answer for the client, it is tried again, even on this rank.
        return Failure("the engine is paused", False, is_busy=True) if answer.status == 503 else failure

    # Reports to the rank.

    def _note_change(self) -> None:
        self._is_rank_up_to_date = False
        if len(self._attempts) <= FEW_REQUESTS:
            self._send_report()

    def tick(self, now: float) -> None:
        if (self._attempts or not self._is_rank_up_to_date) and now >= self._next_report:
            interval = idle_heartbeat_interval(self._backend.cfg.stall_timeout) / 2
            self._next_report = now + min(REPORT_INTERVAL, interval)
            self._send_report()

    def _count_overdue(self, attempts: list[Attempt]) -> int:
        """The streams that seem to wait in the engine: no later one has begun, and they are slow to."""
        streams = (attempt for attempt in reversed(attempts) if attempt.is_streamed)
        latest = time.monotonic() - OVERDUE_AFTER
        return sum(each.sent_at < latest for each in takewhile(lambda each: each.is_queued, streams))

    def _send_report(self) -> None:
        use, self._news, self._is_rank_up_to_date = self._news, EngineUse(), True
        sent = [attempt for key, attempt in self._attempts.items() if key not in self._reserving]
        use.running = sum(not attempt.is_queued for attempt in sent)
        use.waiting = len(self._attempts) - use.running
        use.unseen = sum(not attempt.is_streamed for attempt in sent)
        use.overdue = self._count_overdue(sent)
        use.expects_progress = any(attempt.expects_progress for attempt in sent)
        use.progress, self._engine.progress_count = self._engine.progress_count, 0
        self._tell_rank(use)
