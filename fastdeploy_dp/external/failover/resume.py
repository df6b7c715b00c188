"""Tries the possible strategies in turn, until one has produced the rest of the answer."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from fastdeploy_dp.external.client import EngineClient, EngineError
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.failover.stitcher import Stitcher
from fastdeploy_dp.external.failover.strategies import (
    CannotResume,
    Continuation,
    Strategy,
    possible_strategies,
)
from fastdeploy_dp.external.failover.transcript import SentEvents, Transcript
from fastdeploy_dp.external.http import OnEvents
from fastdeploy_dp.external.streams.events import (
    Deliver,
    Ending,
    IncompleteAnswer,
    encode_event,
    has_output,
    is_done,
    parse_event,
    prompt_id_holder,
    token_ids,
)
from fastdeploy_dp.external.streams.relay import CompletionRelay, find_marker
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.openai_wire import DONE_EVENT
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.sse import SseParser

# Posts a body to a path of the engine, and passes the events of the answer to the callback.
SendToEngine = Callable[[str, Json, OnEvents], Awaitable[object]]


class ResumingRelay(CompletionRelay):
    """Relays the rest of an answer. Its events pass the stitcher, until only their id needs to change."""

    _request: StreamRequest
    _stitcher: Stitcher  # of the continuation under way

    def __init__(
        self,
        request: StreamRequest,
        engine: EngineClient,
        sent: SentEvents,
        deliver: Deliver,
        call_hold: float | None,
        transcript: Transcript,
    ) -> None:
        super().__init__(request, engine, sent, deliver, call_hold, transcript.copy())
        self._stitched = transcript  # it also gets the events that are still held back
        self._has_new_events = False
        self._has_usage_event = request.wants_usage
        self._renames: list[tuple[bytes, bytes]] = []
        self._unparsed_events = 0  # since the latest one that was parsed

    async def run(self, send: SendToEngine, on_strategy: Callable[[StrategyName], None]) -> Ending:
        """Raises CannotResume with the reason why each strategy failed, or what the engine's client does."""
        reasons = []
        for strategy in possible_strategies(self._request, self._stitched, self._engine):
            on_strategy(strategy.name)
            try:
                return await self._follow(strategy, send)
            except EngineError as error:
                # The first engine accepted the request, so this one objects to what the strategy changed.
                if self._engine.adapter.client_error_status(error.status, error.body) is None:
                    raise
                reasons.append(f"{strategy.name}: the engine answered {error}")
            except CannotResume as error:
                reasons.append(f"{strategy.name}: {error}")
            if self._has_new_events:
                break
        raise CannotResume("; ".join(reasons) or "no strategy applies to it")

    async def _follow(self, strategy: Strategy, send: SendToEngine) -> Ending:
        usage: Json = {}
        async with aclosing(strategy.continuations()) as continuations:
            async for continuation in continuations:
                usage = _add_choice(usage, await self._generate(continuation, send))
        if self._has_usage_event:
            self._pass_on({**self._stitched.envelope, "choices": [], "usage": usage})
        return self._finish(DONE_EVENT, usage)

    async def _generate(self, continuation: Continuation, send: SendToEngine) -> Json:
        """Returns the usage of the continuation's choices, from their beginning."""
        self._stitcher = stitcher = Stitcher(self._request, self._stitched, continuation)
        if continuation.body is None:
            for event in stitcher.stitch_length_limit():
                self._pass_on(event)
            return stitcher.whole_usage({"completion_tokens": 0})
        self._parser, self._is_between_events, self._marker = SseParser(), True, None
        self._new_usage: Json | None = None
        finished_before = self._finished_choices
        await send(continuation.path, continuation.body, self.feed)
        if self._finished_choices == finished_before:
            raise IncompleteAnswer("the stream ended without a finish reason")
        return stitcher.whole_usage(self._new_usage)

    def _take_unparsed(self, raw: bytes) -> bool:
        for theirs, ours in self._renames:
            raw = raw.replace(theirs, ours)
        is_taken = CompletionRelay._take_unparsed(self, raw)  # quicker than super()
        self._unparsed_events += is_taken
        return is_taken

    def _read(self, raw: bytes) -> bool:
        stitcher = self._stitcher
        stitcher.count_unparsed(self._unparsed_events)
        self._unparsed_events = 0
        if is_done(raw):
            return True
        if (event := parse_event(raw)) is None:
            return False
        usage, choices = self._engine.adapter.usage(event), event.get("choices") or ()
        self._new_usage = usage or self._new_usage
        self._has_usage_event |= not choices and bool(event.get("usage"))
        if any(has_output(choice) or token_ids(choice) for choice in choices):
            self._note_progress()  # also while the engine only repeats itself
        self.extra.drop_reasoning(event)
        is_plain, self._marker = not (usage or prompt_id_holder(event)), None
        for stitched in stitcher.stitch(event):
            self._pass_on(stitched)
            if stitcher.is_stopped:
                return True
        if self._marker and is_plain and (renames := stitcher.renames(raw, event)) is not None:
            self._renames, self._marker = renames, find_marker(raw, choices[0])
        else:
            self._marker = None
        return False

    def _pass_on(self, event: Json) -> None:
        self._has_new_events = True
        self._add(encode_event(event), event)


async def send_resumed_prompt(
    request: StreamRequest, sent: Transcript, engine: EngineClient, send: SendToEngine, on_events: OnEvents
) -> None:
    """For a prefill rank. It sends what the decode rank sends, so that both work on the same prompt."""
    for strategy in possible_strategies(request, sent, engine)[:1]:
        async for continuation in strategy.continuations():
            if continuation.body is not None:
                await send(continuation.path, continuation.body, on_events)


def _add_choice(total: Json, usage: Json) -> Json:
    """Choices share their prompt, so only their output adds up."""
    if not total:
        return usage
    completion = total["completion_tokens"] + usage["completion_tokens"]
    total = total | {"completion_tokens": completion, "total_tokens": total["prompt_tokens"] + completion}
    if details := total.get("completion_tokens_details"):
        more = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        reasoning = (details.get("reasoning_tokens") or 0) + more
        total["completion_tokens_details"] = details | {"reasoning_tokens": reasoning}
    return total
