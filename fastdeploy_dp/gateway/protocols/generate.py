"""vLLM's /inference/v1/generate, from token ids to token ids. We serve it by way of a text completion."""

import secrets
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fastdeploy_dp.gateway.api_error import ApiError, bad_field, prompt_too_long
from fastdeploy_dp.gateway.protocols.encoders import error_event, event
from fastdeploy_dp.gateway.protocols.output import TOKEN_ID, ChoiceDelta, Outcome, OutputWriter, TokenScore
from fastdeploy_dp.gateway.protocols.requests import MAX_CHOICES, Count, Limit, StreamOptions, about, convert
from fastdeploy_dp.ipc.openai_wire import DONE_EVENT

Json = dict[str, Any]

# A completion would take these from the model's generation_config.json. This route does not.
_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
_PASSED = ("model", "cache_salt", "priority", "service_tier")
# Only vLLM's own route offers these.
_OWN_FIELDS = ("features", "content_parts", "kv_transfer_params", "ec_transfer_params")
_OWN_PARAMS = ("prompt_logprobs", "prompt_logprob_token_ids", "routed_experts_prompt_start", "extra_args")


class GenerateRequest(msgspec.Struct):
    token_ids: Annotated[list[Count], Meta(min_length=1), about("The prompt.")]
    sampling_params: Annotated[Json, about("A completion's fields, such as max_tokens and logprobs.")] = {}
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: Annotated[str | None, about("Repeated in the answer.")] = None
    return_token_ids: Annotated[bool, about("Adds prompt_token_ids to the answer.")] = False


class _Params(msgspec.Struct):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    logprobs: Count | None = None


def field_that_needs_vllm(fields: Json) -> str | None:
    params = given if isinstance(given := fields.get("sampling_params"), dict) else {}
    names = [
        *filter(fields.get, _OWN_FIELDS),
        *(name for name in _OWN_PARAMS if params.get(name) is not None),
    ]
    return "output_mode" if fields.get("output_mode", "tokens") != "tokens" else next(iter(names), None)


def as_completion(fields: Json, max_model_len: int | None) -> tuple[GenerateRequest, Json]:
    """Raises ApiError."""
    request = convert(fields, GenerateRequest)
    params = {name: value for name, value in request.sampling_params.items() if value is not None}
    limit, length = convert(params, _Params).max_tokens, len(request.token_ids)
    if max_model_len and length >= max_model_len:
        raise prompt_too_long("token_ids", length, max_model_len)
    if not (limits := [each for each in (limit, max_model_len and max_model_len - length) if each]):
        raise bad_field("max_tokens", "the context's length is not known yet; give it in sampling_params")
    ours = {"prompt": request.token_ids, "max_tokens": min(limits), "stream": request.stream, "echo": False}
    ours |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return request, _NEUTRAL | params | {name: fields[name] for name in _PASSED if name in fields} | ours


class GenerateWriter(OutputWriter):
    """A score's `details` must be a completion's `top_logprobs`, with the tokens as ids."""

    def __init__(self, request: GenerateRequest, model: str) -> None:
        params = convert({k: v for k, v in request.sampling_params.items() if v is not None}, _Params)
        self._request, self._model, self._alternatives = request, model, params.logprobs
        self._id, self._count = request.request_id or secrets.token_hex(16), params.n
        self._outcome = Outcome()
        self.start_over()

    def start_over(self) -> None:
        self._choices = [self._choice(index) for index in range(self._count)]
        self._latest_weights = [""] * self._count  # the id of those in each choice's last span

    def _choice(self, index: int) -> Json:
        logprobs: Json | None = None if self._alternatives is None else {"content": []}
        return {
            "index": index,
            "finish_reason": None,
            "token_ids": [],
            "logprobs": logprobs,
            "weight_versions": [],
        }

    def add(self, delta: ChoiceDelta, so_far: Outcome) -> bytes:
        choice = self._choices[delta.index]
        spans = choice["weight_versions"]
        if delta.token_ids:
            if self._latest_weights[delta.index] != delta.weights.id or not spans:
                self._latest_weights[delta.index], start = delta.weights.id, spans[-1]["end"] if spans else 0
                spans.append({"version": delta.weights.name, "start": start, "end": start})
            spans[-1]["end"] += len(delta.token_ids)
        if self._request.stream:  # as in vLLM, only the last event has the spans
            choice = self._choice(delta.index) | {"weight_versions": spans if delta.finish else None}
        choice["token_ids"] += delta.token_ids
        choice["finish_reason"] = delta.finish
        if choice["logprobs"]:
            if len(delta.scored) != len(delta.token_ids):
                raise ApiError(502, "the engine did not give a logprob for each token")
            choice["logprobs"]["content"] += map(self._entry, delta.token_ids, delta.scored)
        return event({"request_id": self._id, "choices": [choice]}) if self._request.stream else b""

    def _entry(self, token: int, score: TokenScore) -> msgspec.Raw:
        """`rank` is null for a token that an external engine does not list among the alternatives."""
        named = msgspec.json.decode(score.details or b"{}", type=dict[str, float]).items()
        top = [
            (int(name.removeprefix(TOKEN_ID)), value) for name, value in named if name.startswith(TOKEN_ID)
        ]
        top = sorted(top, key=lambda pair: -pair[1])[: self._alternatives]
        listed = [{"token_id": each, "logprob": value, "rank": n} for n, (each, value) in enumerate(top, 1)]
        rank = score.rank or next((each["rank"] for each in listed if each["token_id"] == token), None)
        entry = {"token": f"{TOKEN_ID}{token}", "token_id": token, "logprob": score.logprob, "rank": rank}
        return msgspec.Raw(msgspec.json.encode(entry | {"top_logprobs": listed}))

    @property
    def tokens(self) -> int:
        return sum(spans[-1]["end"] for choice in self._choices if (spans := choice["weight_versions"]))

    def text_writer(self, index: int) -> None:
        return None

    async def end(self, outcome: Outcome) -> bytes:
        self._outcome, options = outcome, self._request.stream_options
        usage = event({"request_id": self._id, "choices": [], "usage": self._usage()})
        return (usage if options and options.include_usage else b"") + DONE_EVENT

    def body(self) -> Json:
        return {
            "request_id": self._id,
            "model": self._model,
            "created": int(time.time()),
            "choices": self._choices,
            "usage": self._usage(),
            "prompt_token_ids": self._request.token_ids if self._request.return_token_ids else None,
        }

    def _usage(self) -> Json:
        prompt, output = len(self._request.token_ids), self.tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._outcome.cached_tokens}}

    def error_events(self, error: ApiError) -> bytes:
        return error_event(error)
