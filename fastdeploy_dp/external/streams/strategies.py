"""The ways to get the rest of an answer from another engine. Each adapter lists those that it has."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.streams.transcript import SentChoice, Transcript
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS
from fastdeploy_dp.ipc.proxy import Protection, StrategyName

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "n_predict", "min_tokens", "truncate_prompt_tokens")
_CHAT_ONLY_FIELDS = ("messages", "tools", "tool_choice", "response_format", "logprobs", "top_logprobs")
# These run the original request again, so the engine's parser and sampler go through the same states.
EXACT_STRATEGIES: tuple[StrategyName, ...] = ("forced_tokens", "replay")


class CannotResume(Exception):
    """A strategy has failed before it produced any new output, so the next one may be tried."""


@dataclass
class Continuation:
    """One request to the engine, and how its output relates to what the client has."""

    path: str
    body: Json | None  # None if the choice has already reached its length limit
    choice: int | None = None  # the one choice that it generates, or None for all
    repeats: bool = False  # whether its output starts at the answer's beginning
    # The remaining fields are for one that does not repeat.
    earlier_tokens: int = 0  # output tokens that are now a part of its prompt
    prompt_tokens: int | None = None  # of the original request, if known
    expected_prompt: list[int] | None = None  # the engine must report this, or it has ignored our ids
    unsent_text: str = ""  # the end of the earlier tokens' text, which the first engine had held back
    sent_space: str = ""  # white space that the client has but the prompt lacks, so it may come again


class Strategy:
    name: StrategyName

    def __init__(self, request: StreamRequest, sent: Transcript, engine: EngineClient) -> None:
        self.request = request
        self.sent = sent
        self.engine = engine

    def is_possible(self) -> bool:
        raise NotImplementedError

    async def continuations(self) -> AsyncGenerator[Continuation, None]:
        """By default there is one for each choice. Raises CannotResume, or what the engine's client does."""
        for index in range(self.request.choices):
            body = dict(self.request.body)
            if self.request.choices > 1:
                body["n"] = 1
                if self.request.seed is not None:
                    body["seed"] = self.request.seed + index  # as the engines seed their choices
            continuation = await self._continue(body, self.sent.choices[index])
            continuation.choice = index
            yield continuation

    async def _continue(self, body: Json, sent: SentChoice) -> Continuation:
        raise NotImplementedError

    @property
    def _path(self) -> str:
        return CHAT if self.request.is_chat else COMPLETIONS

    def _with_limits(self, body: Json, used: int, prompt_tokens: int) -> Json | None:
        """Lowers the length limits by the `used` tokens. None if nothing is left."""
        request, engine = self.request, self.engine
        usual = None if request.is_chat else engine.api.default_max_tokens
        limits = (
            request.max_tokens or usual or engine.info.defaults.max_tokens,
            engine.info.defaults.token_cap,
        )
        left = [limit - used for limit in limits if limit]
        # Without a limit of ours, an attached server still applies its own default, which we do not know.
        states_limit = bool(left) or "messages" not in body
        left += [engine.info.max_model_len - prompt_tokens - used] if engine.info.max_model_len else []
        if min(left, default=1) <= 0:
            return None
        body = {name: value for name, value in body.items() if name not in _LIMIT_FIELDS}
        if left and states_limit:
            body["max_tokens"] = min(left)
        if request.min_tokens > used:
            body["min_tokens"] = min([request.min_tokens - used, *left])
        return body


class Replay(Strategy):
    """Runs the request again. It costs a decode step for each token sent, and the output may differ."""

    name = "replay"

    def is_possible(self) -> bool:
        return self.request.is_repeatable

    async def continuations(self) -> AsyncGenerator[Continuation, None]:
        yield Continuation(self._path, self.request.body, repeats=True)


class ForcedTokens(Strategy):
    """Runs the request again, while our plugin makes the engine pick the tokens that were sent.

    The engine thus rebuilds the state of its parsers, grammar and sampler. It costs as much as a replay.
    """

    name = "forced_tokens"

    def is_possible(self) -> bool:
        return (
            self.engine.info.can_force_tokens and self.sent.has_all_ids and self.request.has_separate_choices
        )

    async def _continue(self, body: Json, sent: SentChoice) -> Continuation:
        return Continuation(self._path, self.engine.api.force_tokens(body, sent.ids), repeats=True)


class TokenIds(Strategy):
    """Sends the same request with the prompt replaced by token ids: the prompt's, then the output's."""

    name: StrategyName = "token_ids"

    def is_possible(self) -> bool:
        request, sent = self.request, self.sent
        # A grammar would start again from its beginning, and token ids do not carry images.
        if request.has_grammar or request.has_media or request.echoes or not request.has_separate_choices:
            return False
        # An engine holds back text that may begin a stop string. Only its tokenizer can recover that text.
        if request.stops and not self.engine.api.tokenizer:
            return False
        has_tokens = sent.has_all_ids or (
            self._is_plain_text and bool(self.engine.api.tokenizer) and not request.needs_exact_ids
        )
        return has_tokens and not sent.ends_in_call

    @property
    def _is_plain_text(self) -> bool:
        return not (self.request.offers_tools or self.sent.has_reasoning)

    async def _continue(self, body: Json, sent: SentChoice) -> Continuation:
        prompt = self.sent.prompt_ids or await self.engine.api.prompt_ids(self.engine.post_json, body)
        if not prompt:
            raise CannotResume("the first engine did not report the prompt's token ids")
        if sent.lacks_ids:
            output, unsent_text = await self.engine.tokenize(sent.content.rstrip()), ""
        else:
            output, unsent_text = await self._output_so_far(sent)
        continuation = self._from_ids(body, prompt + output)
        continuation.body = self._with_limits(continuation.body or {}, len(output), len(prompt))
        continuation.earlier_tokens, continuation.prompt_tokens = len(output), len(prompt)
        continuation.unsent_text = unsent_text
        continuation.sent_space = _trailing_space(sent.content) if sent.lacks_ids else ""
        return continuation

    def _from_ids(self, body: Json, ids: list[int]) -> Continuation:
        fields = self.engine.api.prompt_fields(ids, is_chat=self.request.is_chat)
        return Continuation(self._path, body | fields, expected_prompt=ids if self.request.is_chat else None)

    async def _output_so_far(self, sent: SentChoice) -> tuple[list[int], str]:
        """Its token ids, and the end of their text that the client has not received."""
        latest = sent.content or sent.reasoning
        if not (self.engine.api.tokenizer and latest) or sent.calls:
            return sent.ids, ""
        text = await self.engine.detokenize(sent.ids)
        # Ignore leading space: some tokenizers drop it from the first token that they decode.
        latest = latest.lstrip() or latest
        # A short text may occur again in what was held back, which is shorter than the longest stop string.
        held_at_most = max(map(len, self.request.stops), default=1) - 1
        start = text.find(latest, max(0, len(text) - len(latest) - held_at_most))
        start = start if start >= 0 else text.rfind(latest)
        if start < 0:  # the engine's parser has changed the text, so we cannot tell what is missing
            if self.request.stops:
                raise CannotResume("the text that was sent does not match its token ids")
            return sent.ids, ""
        received, unsent = text[: start + len(latest)], text[start + len(latest) :]
        # Half a character or half a tag cannot be sent as text, so the engine must generate it again.
        if "\ufffd" in unsent or ("<" in unsent and not self._is_plain_text):
            if self.request.needs_exact_ids:
                return sent.ids, ""
            return await self.engine.tokenize(received), ""
        return sent.ids, unsent


class ChatAsCompletion(TokenIds):
    """Continues a chat from token ids on the completions route, which parses neither reasoning nor calls."""

    name = "completion"

    def is_possible(self) -> bool:
        request = self.request
        return (
            request.is_chat and self._is_plain_text and not request.wants_logprobs and super().is_possible()
        )

    def _from_ids(self, body: Json, ids: list[int]) -> Continuation:
        body = {name: value for name, value in body.items() if name not in _CHAT_ONLY_FIELDS}
        return Continuation(COMPLETIONS, body | self.engine.api.prompt_fields(ids, is_chat=False))


class AssistantPrefill(Strategy):
    """Appends the output so far to the conversation, as an assistant's message that the engine continues."""

    name = "prefill"

    def is_possible(self) -> bool:
        request = self.request
        return request.is_chat and not (self.sent.has_calls or request.has_other_grammar or request.echoes)

    async def _continue(self, body: Json, sent: SentChoice) -> Continuation:
        if not (sent.reasoning or sent.content):
            return Continuation(CHAT, body)
        api, post = self.engine.api, self.engine.post_json
        reasoning, content = sent.reasoning.rstrip(), sent.content.rstrip()
        prefilled = api.prefill_answer(body, reasoning, content, is_reasoning=not sent.content)
        prompt, whole = [len(await api.prompt_ids(post, each) or ()) for each in (body, prefilled)]
        return Continuation(
            CHAT,
            self._with_limits(prefilled, whole - prompt, prompt),
            earlier_tokens=whole - prompt,
            prompt_tokens=None if self.request.has_media else prompt,
            sent_space=_trailing_space(sent.content or sent.reasoning),
        )


def _trailing_space(text: str) -> str:
    """Left out of a text that is tokenized again. A token begins with its space, so it would mislead."""
    return text[len(text.rstrip()) :]


_STRATEGIES: dict[StrategyName, type[Strategy]] = {
    kind.name: kind for kind in (Replay, ForcedTokens, TokenIds, ChatAsCompletion, AssistantPrefill)
}


def possible_strategies(request: StreamRequest, sent: Transcript, engine: EngineClient) -> list[Strategy]:
    """The best comes first."""
    names = list(engine.api.resume_order(request))
    if request.is_chat or engine.api.parses_completions:
        # Reasoning that the client does not want is not among the sent events.
        kind = "reasoning" if sent.has_reasoning or not request.wants_reasoning else "text"
        names = [name for name in names if name in engine.info.resume_strategies.get(kind, EXACT_STRATEGIES)]
    if request.has_sampler_state or engine.info.defaults.has_penalty:
        names.sort(key=lambda name: name not in EXACT_STRATEGIES)
    ranked = (_STRATEGIES[name](request, sent, engine) for name in names)
    return [strategy for strategy in ranked if strategy.is_possible() and not sent.has_opaque_output]


def protection(request: StreamRequest, sent: Transcript, engine: EngineClient) -> Protection:
    """What would happen if the stream moved now, to an engine like this one."""
    names = {strategy.name for strategy in possible_strategies(request, sent, engine)}
    return "continue" if names - {"replay"} else "replay" if names else "none"


def needs_seed(request: StreamRequest, engine: EngineClient) -> bool:
    """Whether only a replay could resume this stream, now or once it reasons, and that lacks a seed."""
    if request.is_repeatable or (request.choices > 1 and not engine.api.seeds_each_choice):
        return False
    sent = Transcript()
    sent.has_reasoning = "reasoning" in engine.info.resume_strategies
    return "none" in (protection(request, Transcript(), engine), protection(request, sent, engine))
