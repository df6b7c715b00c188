"""Adds a stream's events up to the answer that the engine would have sent whole.

An answer that is not streamed is lost with its rank. So we ask the engine for a stream, which can continue.
"""

import msgspec

from fastdeploy_dp.external.engines.base import EngineApi, Json
from fastdeploy_dp.external.streams.events import TEXT_FIELDS
from fastdeploy_dp.external.streams.request import has_many_prompts

SHORT_ANSWER = 16  # tokens; so few are quicker to generate again
# With these, an engine's stream differs from its whole answer. Its tool parsers are even separate code.
_NOT_COLLECTED = """tools functions echo prompt_logprobs best_of use_beam_search kv_transfer_params
stream_options verbose""".split()  # noqa: SIM905


def is_worth_collecting(body: Json, api: EngineApi) -> bool:
    if body.get("logprobs", body.get("n_probs", False)) is not False and not api.streams_all_logprobs:
        return False
    is_plain = not (any(name in body for name in _NOT_COLLECTED) or has_many_prompts(body.get("prompt")))
    limit = body.get("max_completion_tokens", body.get("max_tokens"))
    return is_plain and not body.get("stream") and not (isinstance(limit, int) and 0 <= limit <= SHORT_ANSWER)


def as_stream(body: Json) -> Json:
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def blank(answer: Json) -> Json:
    """A whole answer with all its fields, but without the values that a stream brings."""

    def emptied(holder: Json) -> Json:
        return {name: [] if value == [] else None for name, value in holder.items()}

    choice = answer["choices"][0]
    inner = {"message": emptied(choice["message"]) | {"content": ""}} if "message" in choice else {"text": ""}
    kept = {"object": answer["object"], "choices": [emptied(choice) | inner]}
    return emptied(answer) | kept | ({"usage": _nulls(answer["usage"])} if answer.get("usage") else {})


def _nulls(holder: Json) -> Json:
    """Its fields without a value, which a stream leaves out."""
    inner = {name: _nulls(value) for name, value in holder.items() if isinstance(value, dict)}
    return {name: inner.get(name) for name, value in holder.items() if value is None or inner.get(name)}


def shape(answer: Json) -> list[set[str]]:
    """The fields that an answer has, and those of them that have a value."""
    holders = answer, *answer["choices"], *(choice.get("message") or {} for choice in answer["choices"])
    return [*map(set, holders), *({name for name in each if each[name]} - {*TEXT_FIELDS} for each in holders)]


class CollectedAnswer:
    """`blank` is in JSON."""

    def __init__(self, blank: str) -> None:
        self._blank = blank
        self._answer: Json = msgspec.json.decode(blank)
        self._choices: dict[int, Json] = {}

    def add(self, event: Json) -> None:
        for choice in event.pop("choices", None) or ():
            if (index := choice.get("index") or 0) not in self._choices:
                self._choices[index] = msgspec.json.decode(self._blank)["choices"][0]
            if (delta := choice.pop("delta", None)) is not None:
                choice["message"] = delta
            _merge(self._choices[index], choice)
        _merge(self._answer, {"usage": event.pop("usage", None)})
        self._answer |= {name: v for name, v in event.items() if v is not None and name != "object"}

    def body(self) -> bytes:
        choices = [self._choices[index] for index in sorted(self._choices)]
        return msgspec.json.encode(self._answer | {"choices": choices})


def _merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        earlier = whole.get(name)
        if isinstance(value, dict):
            whole[name] = earlier or {}
            _merge(whole[name], value)
        elif isinstance(value, list):
            if value:  # a long answer has many logprobs, and as JSON each takes a fifth of the memory
                whole[name] = earlier or []
                whole[name] += (
                    msgspec.Raw(msgspec.json.encode(v)) if isinstance(v, dict) else v for v in value
                )
        elif value is not None:
            whole[name] = earlier + value if name in TEXT_FIELDS and earlier else value
