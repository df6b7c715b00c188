"""The events of a chat or text completion: how to read one, and what its parts are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from fastdeploy_dp.external.client import EngineError
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.ipc.openai_wire import ABORT_REASONS, DONE, Usage
from fastdeploy_dp.ipc.sse import event_data

REASONING_FIELDS = ("reasoning_content", "reasoning")
TEXT_FIELDS = (*REASONING_FIELDS, "content", "text", "refusal")
# Output that we can pass on, but can neither continue nor compare.
OPAQUE_FIELDS = ("audio", "images", "multimodal_content", "function_call")
_OUTPUT_FIELDS = (*TEXT_FIELDS, "tool_calls", *OPAQUE_FIELDS)
_decode = msgspec.json.Decoder(Json).decode
_encode = msgspec.json.Encoder().encode


# Gets whole events that are ready for the client, and the number of tokens in them.
Deliver = Callable[[bytes, int], None]


@dataclass(slots=True)
class Ending:
    """How an attempt has succeeded. The last events are here, so a stream cannot move once it is complete."""

    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    last_events: bytes = b""
    last_tokens: int = 0
    whole: HttpResponse | None = None  # the answer, if it was not streamed
    kv_fields: Json = field(default_factory=dict)  # of a prefill leg: what the decode rank's request needs

    @classmethod
    def of(
        cls, finish_reason: str | None, usage: Json | None, events: bytes = b"", tokens: int = 0
    ) -> "Ending":
        """Counts that are not integers are ignored."""
        counts = Usage()
        with suppress(msgspec.ValidationError):
            counts = msgspec.convert(usage, Usage)
        return cls(finish_reason, counts, events, tokens)


class IncompleteAnswer(Exception):
    """The engine did not produce the whole answer, but reported no error. Another rank may succeed."""


def is_done(raw: bytes) -> bool:
    return DONE in raw and event_data(raw).strip() == DONE


def parse_event(raw: bytes) -> Json | None:
    """None for a comment. Raises EngineError for an error event, or IncompleteAnswer."""
    if not (payload := event_data(raw)):
        return None
    event = _decode(payload)
    if error := event.get("error"):
        code = error.get("code") if isinstance(error, dict) else None
        raise EngineError(code if isinstance(code, int) and 400 <= code < 600 else 502, payload)
    if any(choice.get("finish_reason") in ABORT_REASONS for choice in event.get("choices") or ()):
        raise IncompleteAnswer("the engine aborted the request")
    return event


def encode_event(event: Json) -> bytes:
    """Without the blank line that ends it, as SseParser returns an event."""
    return b"data: " + _encode(event)


def delta_of(choice: Json) -> Json:
    """What holds a choice's new output. In a text completion, that is the choice itself."""
    delta: Json | None = choice.get("delta")
    return choice if delta is None else delta


def has_output(choice: Json) -> bool:
    """False for a role delta, and for a token that has no text yet."""
    return any(map(delta_of(choice).get, _OUTPUT_FIELDS))


def token_id_slot(choice: Json) -> tuple[Json, str]:
    """The object and the key under which a choice reports its new token ids, if it does."""
    delta = delta_of(choice)
    return (delta, "completion_token_ids") if "completion_token_ids" in delta else (choice, "token_ids")


def token_ids(choice: Json) -> list[int]:
    holder, name = token_id_slot(choice)
    return holder.get(name) or []


def split_choices(event: Json) -> list[Json]:
    """An event for each choice. FastDeploy can pack several tokens into one event, each as a choice.

    Its `usage` then counts up to the last of them, so the earlier events get a lower count.
    """
    singles, usage = [], event.get("usage") or {}
    for choice in reversed(event.get("choices") or ()):
        singles.append({**event, "choices": [choice], **({"usage": usage} if usage else {})})
        counts = [name for name in ("completion_tokens", "total_tokens") if usage.get(name)]
        usage = usage | {name: usage[name] - len(token_ids(choice)) for name in counts}
    return singles[::-1]


def prompt_id_holder(event: Json) -> Json | None:
    """The object in which the event has `prompt_token_ids`. Each engine and route puts them elsewhere."""
    choices = event.get("choices") or ()
    holders = (event, *choices, *map(delta_of, choices))
    return next((holder for holder in holders if holder.get("prompt_token_ids")), None)
