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
from fastdeploy_dp.external.failover.transcript import Transcript
from fastdeploy_dp.external.http import OnEvents
from fastdeploy_dp.external.streams.events import (
    DONE,
    IncompleteAnswer,
    encode_event,
    has_output,
    is_done,
    parse_event,
    token_ids,
)
from fastdeploy_dp.external.streams.relay import CompletionRelay
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.sse import EVENT_END, SseParser

# Posts a body to a path of the engine, and passes the events of the answer to the callback.
SendToEngine = Callable[[str, Json, OnEvents], Awaitable[object]]


class ResumedStream:
    """`sent` is what the client has received, and the rest goes to `relay`."""

    def __init__(
        self,
        request: StreamRequest,
        sent: Transcript,
        engine: EngineClient,
        send: SendToEngine,
        relay: CompletionRelay,
    ) -> None:
        self._request = request
        self._sent = sent
        self._engine = engine
        self._send = send
        self._relay = relay
        self._has_new_events = False
        self._has_usage_event = request.wants_usage

    async def run(self, on_strategy: Callable[[StrategyName], None]) -> None:
        """Raises CannotResume with the reason why each strategy failed, or what the engine's client does."""
        reasons = []
        for strategy in possible_strategies(self._request, self._sent, self._engine):
            on_strategy(strategy.name)
            try:
                return await self._follow(strategy)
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

    async def run_prefill_leg(self) -> None:
        """Sends what the decode rank sends, so that both engines work on the same prompt."""
        for strategy in possible_strategies(self._request, self._sent, self._engine)[:1]:
            async for continuation in strategy.continuations():
                if continuation.body is not None:
                    await self._send(continuation.path, continuation.body, self._relay.feed)

    async def _follow(self, strategy: Strategy) -> None:
        usage: Json = {}
        async with aclosing(strategy.continuations()) as continuations:
            async for continuation in continuations:
                usage = _add_choice(usage, await self._generate(continuation))
        if self._has_usage_event:
            event = {**self._sent.envelope, "choices": [], "usage": usage}
            self._relay.add(encode_event(event), event)
        self._relay.finish(DONE + EVENT_END, usage)

    async def _generate(self, continuation: Continuation) -> Json:
        """Returns the usage of the continuation's choices, from their beginning."""
        stitcher = Stitcher(self._request, self._sent, continuation)
        if continuation.body is None:
            for event in stitcher.stitch_length_limit():
                self._pass_on(event)
            return stitcher.whole_usage({"completion_tokens": 0})
        parser, usage, has_finished = SseParser(), None, False

        def on_events(data: bytes) -> bool:
            nonlocal usage, has_finished
            for raw in parser.feed(data):
                if is_done(raw):
                    return True
                if (event := parse_event(raw)) is None:
                    continue
                usage = self._engine.adapter.usage(event) or usage
                choices = event.get("choices") or ()
                self._has_usage_event |= not choices and bool(event.get("usage"))
                if any(has_output(choice) or token_ids(choice) for choice in choices):
                    self._relay.note_progress()  # also while the engine only repeats itself
                self._relay.additions.drop_reasoning(event)
                for stitched in stitcher.stitch(event):
                    has_finished |= bool(stitched["choices"][0].get("finish_reason"))
                    self._pass_on(stitched)
                    if stitcher.is_stopped:
                        return True
            return False

        await self._send(continuation.path, continuation.body, on_events)
        if not has_finished:
            raise IncompleteAnswer("the stream ended without a finish reason")
        return stitcher.whole_usage(usage)

    def _pass_on(self, event: Json) -> None:
        self._has_new_events = True
        self._relay.add(encode_event(event), event)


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
