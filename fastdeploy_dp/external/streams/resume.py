"""Gets the rest of an answer from another engine, and makes it read as if the first had sent it."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import reduce

import msgspec

from fastdeploy_dp.external.client import EngineClient, EngineError
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.http import OnEvents
from fastdeploy_dp.external.streams.events import (
    REASONING_FIELDS,
    TEXT_FIELDS,
    Deliver,
    Ending,
    IncompleteAnswer,
    delta_of,
    encode_event,
    has_output,
    is_done,
    parse_event,
    prompt_id_holder,
    split_choices,
    token_id_slot,
    token_ids,
)
from fastdeploy_dp.external.streams.relay import CompletionRelay, find_marker
from fastdeploy_dp.external.streams.request import StreamRequest
from fastdeploy_dp.external.streams.strategies import (
    CannotResume,
    Continuation,
    Strategy,
    possible_strategies,
)
from fastdeploy_dp.external.streams.transcript import (
    DeltaField,
    SentChoice,
    SentEvents,
    Transcript,
    delta_fields,
)
from fastdeploy_dp.ipc.openai_wire import CHAT, DONE_EVENT
from fastdeploy_dp.ipc.proxy import StrategyName
from fastdeploy_dp.ipc.sse import SseParser
from fastdeploy_dp.ipc.stop_strings import StopMatcher

# Posts a body to a path of the engine, and passes the events of the answer to the callback.
SendToEngine = Callable[[str, Json, OnEvents], Awaitable[object]]


class ResumingRelay(CompletionRelay):
    """Relays the rest of an answer. Its events pass the stitcher, until only their id needs to change."""

    _request: StreamRequest
    _stitcher: "Stitcher"  # of the continuation under way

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
        self._their_envelope = self._our_envelope = b""  # set along with the marker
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
                if self._engine.api.client_error_status(error.status, error.body) is None:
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
        if not self._marker:
            return False
        before, found, after = raw.partition(self._their_envelope)
        is_taken = bool(found) and CompletionRelay._take_unparsed(self, before + self._our_envelope + after)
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
        usage, choices = self._engine.api.usage(event), event.get("choices") or ()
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
        if self._marker and is_plain and (envelopes := stitcher.envelopes(raw, event)):
            self._their_envelope, self._our_envelope = envelopes
            self._marker = find_marker(raw, choices[0])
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


class Stitcher:
    """Serves one continuation. It adds the events that it returns to `sent`."""

    def __init__(self, request: StreamRequest, sent: Transcript, continuation: Continuation) -> None:
        self.is_stopped = False  # a stop string has ended the choice, unknown to the engine
        self.new_tokens = 0  # a count for when the engine's usage does not arrive
        self._request = request
        self._sent = sent
        self._continuation = continuation
        self._expected_prompt = continuation.expected_prompt
        self._repeated: Counter[tuple[int, DeltaField]] = Counter()  # items seen again, by choice and field
        before = sent.choices[continuation.choice or 0]
        self._earlier_calls = 0 if continuation.repeats else before.calls
        self._earlier_characters = 0 if continuation.repeats else len(before.content)
        self._boundary = None if continuation.repeats else _TextBoundary(request, before, continuation)
        self._open_field = _open_field(request, before)
        self._is_in_reasoning = False
        self._unparsed_reasoning = 0  # tokens

    def stitch(self, event: Json) -> Iterator[Json]:
        """The events for the client, of one choice each. Raises CannotResume."""
        self._take_prompt(event)
        for single in split_choices(event):
            own, choice = self._continuation.choice, single["choices"][0]
            index = choice["index"] = (choice.get("index") or 0) if own is None else own
            sent = self._sent.choices[index]
            self.new_tokens += len(token_ids(choice)) or has_output(choice)
            if self._request.is_chat and "delta" not in choice:
                _make_chat_choice(choice)
            delta = delta_of(choice)
            if sent.has_role:
                delta.pop("role", None)
            if self._boundary:
                self._append(choice, self._boundary)
            else:
                self._drop_repeated(index, choice, sent)
            if (
                any(delta_fields(choice))
                or has_output(choice)
                or delta.get("role")
                or choice.get("finish_reason")
            ):
                stitched = {**event, **self._sent.envelope, "choices": [choice]}
                if usage := single.get("usage"):
                    stitched["usage"] = self.whole_usage(usage)
                self._sent.record(stitched)
                self._is_in_reasoning = any(map(delta.get, REASONING_FIELDS))
                yield stitched

    def envelopes(self, raw: bytes, event: Json) -> tuple[bytes, bytes] | None:
        """The bytes with the event's id and time, and the first engine's. None if more must be changed."""
        request, envelope = self._request, self._sent.envelope
        if self._boundary:
            is_joined = not self._boundary.is_open
        else:
            sent = self._sent.choices[0].parts
            is_joined = all(self._repeated[0, part] >= len(items) for part, items in sent.items())
        has_same_shape = request.is_chat == (self._continuation.path == CHAT) and request.choices == 1
        if not (is_joined and has_same_shape) or request.wants_logprobs or not request.has_separate_choices:
            return None
        if self._earlier_calls and delta_of(event["choices"][0]).get("tool_calls"):  # its index is shifted
            return None
        renames, spans = [], list[int]()
        for name, ours in envelope.items():
            if event.get(name) != ours:
                theirs = re.escape(msgspec.json.encode(event.get(name)))
                if not (found := re.search(rb'("%b": ?)%b' % (name.encode(), theirs), raw)):
                    return None
                renames.append((found[0], found[1] + msgspec.json.encode(ours)))
                spans += found.span()
        part = raw[min(spans, default=0) : max(spans, default=1)]
        return part, reduce(lambda text, rename: text.replace(*rename), renames, part)

    def count_unparsed(self, tokens: int) -> None:
        """These went to the client by way of `envelopes`, since the latest event that was stitched."""
        self.new_tokens += tokens
        self._unparsed_reasoning += tokens * self._is_in_reasoning

    def stitch_length_limit(self) -> Iterator[Json]:
        """Ends a choice that needs no request, because it has no tokens left."""
        return self.stitch({"choices": [{"text": "", "logprobs": None, "finish_reason": "length"}]})

    def whole_usage(self, usage: Json | None) -> Json:
        """The continuation's usage, corrected so that it counts the earlier output as output."""
        usage, continuation = usage or {}, self._continuation
        earlier = continuation.earlier_tokens
        prompt = continuation.prompt_tokens or max((usage.get("prompt_tokens") or 0) - earlier, 0)
        completion = earlier + usage.get("completion_tokens", self.new_tokens)
        whole = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            whole["prompt_tokens_details"] = usage["prompt_tokens_details"] | {
                "cached_tokens": min(cached, prompt)
            }
        if earlier and (details := usage.get("completion_tokens_details")):
            reasoning = (
                self._sent.choices[continuation.choice or 0].reasoning_tokens + self._unparsed_reasoning
            )
            whole["completion_tokens_details"] = details | {"reasoning_tokens": reasoning}
        return usage | whole

    def _take_prompt(self, event: Json) -> None:
        """Checks the prompt that the engine reports, and removes it. The client has had the original."""
        holder = prompt_id_holder(event)
        if self._expected_prompt and (not holder or holder["prompt_token_ids"] != self._expected_prompt):
            raise CannotResume("the engine ignores a prompt that is given as token ids")
        self._expected_prompt = None
        if holder:
            holder["prompt_token_ids"] = None

    def _drop_repeated(self, index: int, choice: Json, sent: SentChoice) -> None:
        """Removes what the client already has, after checking that it is the same."""
        delta, known_calls = delta_of(choice), sent.calls
        for part, holder, name in list(delta_fields(choice)):
            piece, start = holder[name], self._repeated[index, part]
            known = sent.parts.get(part, [])[start : start + len(piece)]
            if part.kind != "logprobs" and known != list(piece[: len(known)]):  # those may round otherwise
                raise CannotResume("its output differs from what was sent")
            self._repeated[index, part] += len(piece)
            holder[name] = piece[len(known) :]
        if calls := delta.pop("tool_calls", None):
            calls = [
                _without_header(call) if (call.get("index") or 0) < known_calls else call for call in calls
            ]
            if calls := list(filter(None, calls)):
                delta["tool_calls"] = calls
        if not (has_output(choice) or choice.get("finish_reason")):
            return
        for part, items in sent.parts.items():
            if part.kind in ("text", "call") and self._repeated[index, part] < len(items):
                raise CannotResume("its output differs from what was sent")

    def _append(self, choice: Json, boundary: "_TextBoundary") -> None:
        """Shifts the numbers that the new request counts from zero, and joins the text."""
        delta = delta_of(choice)
        for call in delta.get("tool_calls") or ():
            call["index"] = (call.get("index") or 0) + self._earlier_calls
        if offsets := (choice.get("logprobs") or {}).get("text_offset"):
            offsets[:] = [offset + self._earlier_characters for offset in offsets]
        if self._earlier_calls and choice.get("finish_reason") == "stop":
            choice["finish_reason"] = "tool_calls"
        if boundary.is_open and (has_output(choice) or choice.get("finish_reason")):
            name = self._open_field
            others = (other for other in (*TEXT_FIELDS, "tool_calls") if other != name)
            is_last = bool(choice.get("finish_reason")) or (
                not delta.get(name) and any(map(delta.get, others))
            )
            may_stop = self._continuation.earlier_tokens + self.new_tokens > self._request.min_tokens
            text, self.is_stopped = boundary.join(delta.get(name) or "", may_stop=may_stop, is_last=is_last)
            if text or name in delta:
                delta[name] = text
            if self.is_stopped:
                choice["finish_reason"] = "stop"
        if choice.get("logprobs") and not (has_output(choice) or token_ids(choice)):
            choice["logprobs"] = None  # of white space that the client already has


class _TextBoundary:
    """Joins the new text to the text that was sent. Once that is done, it is no longer open.

    The new engine does not see the earlier text as output, so it would miss a stop string that began there.
    """

    def __init__(self, request: StreamRequest, before: SentChoice, continuation: Continuation) -> None:
        self._unsent_text = continuation.unsent_text
        self._sent_space = continuation.sent_space
        includes_stop = bool(request.body.get("include_stop_str_in_output"))
        self._stops = StopMatcher(request.stops, include=includes_stop)
        # Unless the stop string is to be included, an engine sends no text that may begin one.
        tail = (
            before.content[-max(map(len, request.stops), default=0) :]
            if includes_stop and request.stops
            else ""
        )
        self._held_but_sent = len(tail) - len(self._stops.push(tail, armed=False)[0])
        self.is_open = bool(self._unsent_text or self._sent_space or self._held_but_sent)

    def join(self, text: str, *, may_stop: bool, is_last: bool) -> tuple[str, bool]:
        """The text to send, and whether a stop string has ended it."""
        while text and self._sent_space:
            if text[0] == self._sent_space[0]:
                text, self._sent_space = text[1:], self._sent_space[1:]
            else:
                self._sent_space = ""
        text, self._unsent_text = self._unsent_text + text, ""
        text, stopped = self._stops.push(text, armed=may_stop)
        if is_last:
            text += self._stops.flush()
        skipped = min(self._held_but_sent, len(text))
        self._held_but_sent -= skipped
        self.is_open = not is_last and bool(self._sent_space or self._stops.is_holding)
        return text[skipped:], stopped


def _open_field(request: StreamRequest, before: SentChoice) -> str:
    """The field in which the sent text ends."""
    sent = (name for name in reversed(TEXT_FIELDS) if before.parts.get(DeltaField("text", name)))
    return next(sent, "content" if request.is_chat else "text")


def _without_header(call: Json) -> Json | None:
    """A call keeps the id that the client got first. None if this delta has nothing else."""
    function = {name: piece for name, piece in (call.get("function") or {}).items() if piece}
    return {"index": call.get("index") or 0, "function": function} if function else None


def _make_chat_choice(choice: Json) -> None:
    """Turns a choice of a text completion into one of a chat. Raises CannotResume."""
    if any(map(choice.get, REASONING_FIELDS)):
        raise CannotResume("the engine takes the rest of the text for reasoning")
    holder, name = token_id_slot(choice)
    delta = {"content": choice.pop("text")}
    if name == "completion_token_ids":  # FastDeploy has them in the delta
        delta[name] = holder.pop(name)
    choice["delta"] = delta
