"""Turns a request into token ids and sampling settings for one model."""

import secrets
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec

from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.model_spec import read_spec
from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.schema import ChatRequest, CompletionRequest, Message
from fastdeploy_dp.ipc.messages import Sampling

DEFAULT_COMPLETION_TOKENS = 16
# Each choice is sent and echoed on its own, on the event loop, so these count all choices of a request.
MAX_INPUT_TOKENS = 1 << 23
MAX_ECHOED_TOKENS = 1 << 21

AnyRequest = ChatRequest | CompletionRequest


class ServedModel:
    def __init__(self, version: str, folder: Path) -> None:
        spec = read_spec(folder)
        self.version = version
        self.tokenizer = Tokenizer(folder)
        self.max_len = spec.max_positions  # until ranks announce theirs
        self._vocab_size = spec.vocab_size
        self._template = ChatTemplate(folder)

    def prepare(self, request: AnyRequest) -> list[tuple[list[int], Sampling]]:
        """The prompt and sampling of each choice, in index order. Raises ApiError."""
        self._check_ids(list(request.logit_bias), "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        field = "messages" if isinstance(request, ChatRequest) else "prompt"
        choices = []
        tokens = 0
        for count, prompt in enumerate(self._prompts(request), 1):
            if not prompt:
                raise bad_field(field, "must hold at least one token")
            sampling = _sampling(request, self._max_tokens(request, len(prompt), field))
            tokens += len(prompt)
            _check_size(request, count, tokens, field)
            choices += [
                (prompt, msgspec.structs.replace(sampling, seed=_seed(request.seed, sample)))
                for sample in range(request.n)
            ]
        return choices

    def _prompts(self, request: AnyRequest) -> Iterator[list[int]]:
        """One at a time, so that a refusal stops the tokenizing."""
        if isinstance(request, ChatRequest):
            yield self._chat_prompt(request)
            return
        special = request.add_special_tokens is not False
        for p in request.prompts():
            yield (
                self._encode(p, "prompt", add_special_tokens=special) if isinstance(p, str) else self._ids(p)
            )

    def _chat_prompt(self, request: ChatRequest) -> list[int]:
        if request.echo:
            raise bad_field("echo", "is offered on /v1/completions only")
        if request.top_logprobs and not request.logprobs:
            raise bad_field("top_logprobs", "needs logprobs: true")
        variables = {"add_generation_prompt": request.add_generation_prompt, **request.chat_template_kwargs}
        if request.reasoning_effort:
            variables["reasoning_effort"] = request.reasoning_effort
        messages = [_plain_message(message, index) for index, message in enumerate(request.messages)]
        try:
            text = self._template.render(messages, variables)
        except ValueError as error:
            raise bad_field("messages", str(error)) from None
        return self._encode(text, "messages", add_special_tokens=bool(request.add_special_tokens))

    def _ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, list) and len(prompt) > self.max_len:
            raise self._too_long("prompt", f"{len(prompt)} tokens")
        if not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
            raise bad_field("prompt", "must be text, token ids, or a list of either")
        self._check_ids(prompt, "prompt")
        return prompt

    def _encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_len * self.tokenizer.longest_token:  # no need to spend seconds finding out
            raise self._too_long(field, f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise bad_field(field, f"token ids must be from 0 to {self._vocab_size - 1}")

    def _max_tokens(self, request: AnyRequest, prompt_length: int, prompt_field: str) -> int:
        field = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        asked: int | None = getattr(request, field)
        room = self.max_len - prompt_length
        if room < (asked != 0):
            raise self._too_long(prompt_field, f"{prompt_length} tokens")
        if asked == 0 and not request.echo:
            raise bad_field(field, "must be at least 1, unless echo is set")
        if asked is None:
            asked = room if isinstance(request, ChatRequest) else min(room, DEFAULT_COMPLETION_TOKENS)
        if asked > room:
            raise self._too_long(field, f"{prompt_length} prompt tokens and {asked} more")
        if request.min_tokens > asked:
            raise bad_field("min_tokens", f"is above the {asked} tokens that the answer may have")
        return asked

    def _too_long(self, field: str, what: str) -> ApiError:
        problem = (
            f"{what} do not fit the maximum context length of {self.max_len} tokens; send or ask for less"
        )
        return bad_field(field, problem, "context_length_exceeded")


def _check_size(request: AnyRequest, prompts: int, tokens: int, field: str) -> None:
    named_ids = len(request.logit_bias) + len(request.stop_token_ids)
    if request.n * (tokens + prompts * named_ids) > MAX_INPUT_TOKENS:
        raise bad_field(field, f"times n makes over {MAX_INPUT_TOKENS} tokens; split the request")
    if request.echo and request.n * tokens * (1 + (request.logprobs or 0)) > MAX_ECHOED_TOKENS:
        raise bad_field(
            "echo", f"would return over {MAX_ECHOED_TOKENS} tokens and alternatives; split the request"
        )


def _plain_message(message: Message, index: int) -> dict[str, Any]:
    field, content = f"messages[{index}].content", message.content
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                raise bad_field(
                    field, f"the built-in engine takes only parts with text, not {part.type!r:.40}"
                )
        content = "\n".join(part.text or "" for part in content)
    if content is None and message.role != "assistant":
        raise bad_field(field, "is required")
    given = {name: value for name, value in msgspec.structs.asdict(message).items() if value is not None}
    return {**given, "content": content or ""}


def _sampling(request: AnyRequest, max_tokens: int) -> Sampling:
    if isinstance(request, ChatRequest):
        logprobs = request.top_logprobs if request.logprobs else None
    else:
        logprobs = request.logprobs
    return Sampling(
        max_tokens=max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=max(request.top_k, 0),
        min_p=request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=request.logit_bias,
        stop_token_ids=tuple(request.stop_token_ids),
        min_tokens=request.min_tokens,
        ignore_eos=request.ignore_eos,
        logprobs=logprobs,
        prompt_logprobs=request.echo and logprobs is not None,
        flex=request.service_tier == "flex",
    )


def _seed(given: int | None, sample: int) -> int:
    """Chosen here even if the client gave none, so that another rank can go on with the same draws."""
    if given is None:
        return secrets.randbits(63)
    return int.from_bytes(blake2b(f"{given} {sample}".encode(), digest_size=8).digest(), "big") >> 1
