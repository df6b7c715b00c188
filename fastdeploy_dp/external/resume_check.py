"""Finds out at the start which strategies can resume this model's answers on this engine.

Some strategies give the engine the output so far as a part of the prompt. Whether its parser then reads the
rest correctly depends on the model: some parsers always start in a fixed state, and so drop the answer or
send reasoning as text. We therefore cut a short answer, resume it as a moved stream is resumed, and compare.
"""

import asyncio
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.external.attempt import Attempt, EngineRequest
from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.events import Ending
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.streams.strategies import EXACT_STRATEGIES
from fastdeploy_dp.external.streams.transcript import SentChoice, SentEvents, Transcript
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS
from fastdeploy_dp.ipc.proxy import StrategyName

TIME_LIMIT = 15.0  # seconds for the whole check
QUESTION = "Count from 1 to 10."
FIRST_TOKENS, MAX_TOKENS = 32, 256
REASONING_TOKENS = 16  # on an engine that can limit them
TEXT_CHUNKS = 6  # we stop reading an answer after this much text
TRIES = 3  # rounding can change the words right after one cut, but hardly after each of three


@dataclass
class _Answer:
    """The beginning of a streamed answer. It can be cut between any two chunks, as a client's stream can."""

    body: Json
    chunks: list[bytes] = field(default_factory=list)

    def until(self, end: int | None = None) -> SentChoice:
        return Transcript().read(b"".join(self.chunks[:end])).choices[0]

    def cuts_in(self, part: str) -> list[int]:
        """Positions that have words of this part, "reasoning" or "content", on both sides."""
        pieces = [getattr(_Answer({}, [chunk]).until(), part).strip() for chunk in self.chunks]
        cuts = [cut for cut in range(1, len(pieces)) if any(pieces[:cut]) and pieces[cut]]
        return cuts[max((len(cuts) - TRIES) // 2, 0) :][:TRIES]

    @property
    def parts(self) -> tuple[str, ...]:
        return ("reasoning", "content") if self.until().reasoning else ("content",)


class _HasEnough(Exception):
    pass


async def check_strategies(engine: EngineClient) -> bool:
    """Fills in the client's `resume_strategies`. False if that took too long, so that some are unproven."""
    exact = [name for name in EXACT_STRATEGIES if name != "forced_tokens" or engine.info.can_force_tokens]
    engine.info.resume_strategies = {"text": exact, "reasoning": exact}
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(_add_proven(engine, exact), TIME_LIMIT)
        return True
    return False


async def _add_proven(engine: EngineClient, exact: list[StrategyName]) -> None:
    strategies, api = engine.info.resume_strategies, engine.api
    chat = {"messages": [{"role": "user", "content": QUESTION}]}
    if not _to_prove(engine, chat):
        return
    first = await _ask_chat(engine, chat, should_reason=False)
    strategies["text"] = await _proven(engine, first) + exact
    if "reasoning" in first.parts:  # the model always reasons
        strategies["reasoning"] = strategies["text"]
    elif "reasoning" in (second := await _ask_chat(engine, chat, should_reason=True)).parts:
        strategies["reasoning"] = await _proven(engine, second) + exact
    else:
        del strategies["reasoning"]
    if api.parses_completions:
        completion = await _ask(engine, {"prompt": QUESTION})
        strategies["text"] = await _proven(engine, completion) + strategies["text"]


def _to_prove(engine: EngineClient, body: Json) -> list[StrategyName]:
    order = engine.api.resume_order(StreamRequest(body, is_chat="messages" in body))
    return [name for name in order if name not in EXACT_STRATEGIES]


async def _ask_chat(engine: EngineClient, chat: Json, *, should_reason: bool) -> _Answer:
    """An engine may refuse the fields that steer reasoning, depending on its parser and tokenizer."""
    switches = {"enable_thinking": should_reason, "thinking": should_reason, "reasoning_effort": "low"}
    body = chat | {"chat_template_kwargs": switches}
    if not (answer := await _ask(engine, body, FIRST_TOKENS)).chunks:
        answer = await _ask(engine, body := chat, FIRST_TOKENS)
    # vLLM logs a traceback if it gets a budget without having a reasoning parser, so that comes second.
    if "reasoning" in answer.parts and not answer.cuts_in("content"):
        budget = engine.api.reasoning_budget_field
        if not (budget and (answer := await _ask(engine, body | {budget: REASONING_TOKENS})).chunks):
            answer = await _ask(engine, body)
    return answer


async def _ask(engine: EngineClient, body: Json, max_tokens: int = MAX_TOKENS) -> _Answer:
    room = min(MAX_TOKENS, engine.info.max_model_len // 2 or MAX_TOKENS)
    body = body | {"model": engine.info.models[0], "stream": True, "temperature": 0}
    for _ in range(TRIES):  # a busy engine may pack a whole part into one event
        answer = await _receive(engine, _Answer(body | {"max_tokens": min(max_tokens, room)}))
        if not answer.until().content or all(map(answer.cuts_in, answer.parts)):
            break
    return _Answer(body | {"max_tokens": room}, answer.chunks)  # a resumed answer may come out longer


async def _proven(engine: EngineClient, answer: _Answer) -> list[StrategyName]:
    async def resumes(name: StrategyName, part: str) -> bool:
        limited = copy(engine)
        limited.info = replace(engine.info, resume_strategies={"text": [name], "reasoning": [name]})
        for cut in answer.cuts_in(part):
            resumed = await _receive(limited, _Answer(answer.body, answer.chunks[:cut]))
            if (verdict := _compare(answer, resumed.until(), cut, part)) is not None:
                return verdict
        return False

    proven = []
    for name in _to_prove(engine, answer.body):
        for part in answer.parts:
            if not await resumes(name, part):
                break
        else:
            proven.append(name)
    return proven


def _compare(answer: _Answer, resumed: SentChoice, cut: int, part: str) -> bool | None:
    """Whether the parser has read the resumed answer as it read the unbroken one. None if we cannot tell."""
    unbroken, before = answer.until(), answer.until(cut)
    if not resumed.content or (part == "content" and resumed.reasoning != before.reasoning):
        return False
    common_ids = min(len(unbroken.ids), len(resumed.ids))
    if common_ids > len(before.ids) and unbroken.ids[:common_ids] == resumed.ids[:common_ids]:
        shorter, longer = sorted([unbroken.content, resumed.content], key=len)
        has_new_text = len(resumed.content) > len(before.content)
        return resumed.reasoning == unbroken.reasoning and longer.startswith(shorter) and has_new_text
    # The tokens are unknown, or rounding has changed some. The words just after the cut must still match.
    return getattr(resumed, part).startswith(getattr(answer.until(cut + 2), part).rstrip()) or None


class _Recorder(SentEvents):
    """Adds the engine's chunks to an answer, until that has enough text."""

    def __init__(self, answer: _Answer) -> None:
        super().__init__()
        for chunk in answer.chunks:
            super().add(chunk)
        self._answer, self._text_chunks = answer, 0

    def add(self, events: bytes) -> None:
        self._answer.chunks.append(events)
        self._text_chunks += bool(_Answer({}, [events]).until().content.strip())
        if self._text_chunks == TEXT_CHUNKS:
            raise _HasEnough


async def _receive(engine: EngineClient, answer: _Answer) -> _Answer:
    """Adds the engine's chunks to `answer`. If that already has some, the engine must resume it."""
    request = EngineRequest.post(CHAT if "messages" in answer.body else COMPLETIONS, answer.body)
    with suppress(_HasEnough):  # after a failure, the comparison finds the output missing
        ending = await Attempt(
            request, engine, Config(), _Recorder(answer), lambda events, tokens: None
        ).run()
        if isinstance(ending, Ending):
            answer.chunks.append(ending.last_events)
    return answer
