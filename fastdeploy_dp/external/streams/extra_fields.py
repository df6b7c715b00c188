"""The fields that we add to a client's request, and how we keep their effects out of the client's stream.

We ask for token ids, to be able to resume the stream, and for `usage`, to count its tokens.
"""

from fastdeploy_dp.external.client import EngineClient
from fastdeploy_dp.external.engines.base import Json
from fastdeploy_dp.external.streams.events import REASONING_FIELDS, delta_of, encode_event
from fastdeploy_dp.external.streams.request import StreamRequest


class ExtraFields:
    """`request` is None for a stream that we only pass on. Nothing is added to that."""

    def __init__(self, request: StreamRequest | None, engine: EngineClient) -> None:
        self.fields: Json = {}
        self.hidden_ids = None  # matches the token ids in an event, unless the client asked for them
        self._hides_usage_event = self._hides_usage_field = self._hides_reasoning = False
        self._checks_ids = engine.adapter.may_skip_token_ids and request is not None
        # Not every engine honours this field. vLLM, too, only leaves the later calls out.
        self._hides_later_calls = request is not None and request.body.get("parallel_tool_calls") is False
        if request is None:
            return
        adapter, options = engine.adapter, request.body.get("stream_options") or {}
        if adapter.token_id_pattern and not request.body.get("return_token_ids"):
            self.fields["return_token_ids"] = True
            self.hidden_ids = adapter.token_id_pattern
        if engine.info.stream_usage == "on request" and not request.wants_usage:
            options = self.fields["stream_options"] = options | {"include_usage": True}
            self._hides_usage_event = True
        if adapter.may_skip_token_ids and not request.wants_usage_in_each_event:
            # The running count of tokens shows whether ids are missing.
            self.fields["stream_options"] = options | {"include_usage": True, "continuous_usage_stats": True}
            self._hides_usage_event, self._hides_usage_field = not request.wants_usage, True
        # vLLM hides the ids along with the reasoning. With a grammar, this field also changes the output.
        is_constrained = request.has_grammar or request.forces_call
        if adapter.token_id_pattern and not (request.wants_reasoning or is_constrained):
            self.fields["include_reasoning"] = self._hides_reasoning = True

    @property
    def need_parsing(self) -> bool:
        """Whether `hidden_ids` alone is not enough to make a token's event fit for the client.

        Events whose ids may have gaps are parsed too, since one of them can hold several tokens.
        """
        return self._checks_ids or self._hides_reasoning

    def drop_reasoning(self, event: Json) -> bool:
        """Removes reasoning that the client does not want. True if there was some."""
        deltas = map(delta_of, event.get("choices") or ()) if self._hides_reasoning else ()
        return any([delta.pop(name, None) for delta in deltas for name in REASONING_FIELDS])  # noqa: C419

    def hides_call_in(self, choice: Json) -> bool:
        calls = delta_of(choice).get("tool_calls") if self._hides_later_calls else None
        return any(call.get("index") for call in calls or ())

    def hide(self, raw: bytes, event: Json) -> bytes | None:
        """The event as the engine would have sent it without our fields. None if it would not have."""
        if not (choices := event.get("choices")):
            return None if self._hides_usage_event and event.get("usage") else raw
        choice = choices[0]
        says_nothing = choice.get("delta") == {} and not (
            choice.get("finish_reason") or choice.get("logprobs")
        )
        if says_nothing and (self.hidden_ids or self._hides_reasoning):
            return None
        if self.hides_call_in(choice):
            first = [call for call in choice["delta"]["tool_calls"] if not call.get("index")]
            event = event | {"choices": [choice | {"delta": choice["delta"] | {"tool_calls": first or None}}]}
            raw = encode_event(event)
        if self._hides_usage_field:
            raw = encode_event(event | {"usage": None})
        return self.hide_ids(raw)

    def hide_ids(self, events: bytes) -> bytes:
        return self.hidden_ids.sub(NO_IDS, events) if self.hidden_ids else events


NO_IDS = b's":null'
