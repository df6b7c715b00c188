"""Tells whether a request is one whose stream another rank can continue from its token ids."""

from fastdeploy_dp.external.dialect import Dialect, Json

# These mean the same for a continuation as for the request.
SAMPLING_FIELDS = frozenset(
    """model temperature top_p top_k min_p repetition_penalty logit_bias ignore_eos stop_token_ids
    skip_special_tokens cache_salt cache_prompt priority user""".split()  # noqa: SIM905
)
_OTHER_FIELDS = frozenset(
    """messages prompt stream stream_options max_tokens max_completion_tokens min_tokens stop service_tier
    include_stop_str_in_output return_token_ids chat_template_kwargs metadata store""".split()  # noqa: SIM905
)
# Any other value has state that a continuation would lack. Clients often spell these out.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "echo": (False,),
    "tools": ([],),
    "tool_choice": ("none",),
    "response_format": ({"type": "text"},),
}


def can_continue(body: Json, dialect: Dialect) -> bool:
    if not dialect.id_fields or body.get("stream") is not True:
        return False
    for name, value in body.items():
        known = name in SAMPLING_FIELDS or name in _OTHER_FIELDS or value in _NEUTRAL.get(name, ())
        if not (known or value is None or (name == "logprobs" and value is False)):
            return False
    # Text that might begin a stop string is held back, and only the engine's tokenizer can recover it.
    stops = stop_strings(body)
    if not _all_of(str, stops) or (stops and not dialect.can_tokenize):
        return False
    limits = [body.get(name) or 0 for name in ("max_tokens", "max_completion_tokens", "min_tokens")]
    if not _all_of(int, limits) or not isinstance(body.get("stream_options") or {}, dict):
        return False
    if "messages" in body:
        return _all_of(dict, body["messages"]) and all(map(_is_text, body["messages"]))
    return isinstance(body.get("prompt"), str) or _all_of(int, body.get("prompt"))


def stop_strings(body: Json) -> list[str]:
    stop = body.get("stop") or []
    return stop if isinstance(stop, list) else [stop]


def _all_of(kind: type, items: object) -> bool:
    return isinstance(items, list) and all(isinstance(item, kind) for item in items)


def _is_text(message: Json) -> bool:
    content = message.get("content") or ""
    return isinstance(content, str) or (
        _all_of(dict, content) and all(part.get("type") == "text" for part in content)
    )
