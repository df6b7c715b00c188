"""Turns a request into token ids and sampling settings for one model."""

import json
import logging
import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fastdeploy_dp.checkpoint.answer_formats import ANSWER_TAGS, CLOSING_TAG, OPENING_TAG, TAGS
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.model_spec import read_spec, recommended_sampling
from fastdeploy_dp.checkpoint.tokenizer import Detokenizer, Tokenizer
from fastdeploy_dp.config.builtin_options import builtin_options
from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.gateway.api_error import bad_field, prompt_too_long
from fastdeploy_dp.gateway.builtin.chat_prompt import continued_text, render_chat
from fastdeploy_dp.gateway.builtin.grammar import grammar_for
from fastdeploy_dp.gateway.builtin.reasoning import Phase, first_phase
from fastdeploy_dp.gateway.builtin.tool_calls import ToolUse, tool_use
from fastdeploy_dp.gateway.protocols.requests import (
    MAX_TOKENIZED,
    ChatRequest,
    CompletionRequest,
    TokenizeChat,
    TokenizeText,
    validate,
)
from fastdeploy_dp.ipc.messages import Sampling, ThinkingLimit

log = logging.getLogger(__name__)

DEFAULT_COMPLETION_TOKENS = 16
# These limits count all choices of a request, because each is sent and echoed separately on the event loop.
MAX_INPUT_TOKENS = 1 << 23
MAX_ECHOED_TOKENS = 1 << 21
MAX_GRAMMAR_COPIES_BYTES = 32 << 20

AnyRequest = ChatRequest | CompletionRequest


@dataclass(frozen=True)
class AnswerForm:
    """What an answer may hold besides text. The defaults describe a text completion."""

    starts_text: bool = False  # if not, it continues the prompt's text
    tools: ToolUse | None = None
    reasoning: Phase | None = None  # at its first token; None if reasoning is not split from content
    thinking_limit: ThinkingLimit | None = None
    has_answer_tags: bool = False


class SequenceSpec(NamedTuple):
    prompt: list[int]
    sampling: Sampling
    cache_salt: str


@dataclass(frozen=True)
class Generation:
    sequences: list[SequenceSpec]  # one for each choice, in index order
    form: AnswerForm

    @property
    def grammar(self) -> str | None:
        return self.sequences[0].sampling.grammar

    def with_grammar(self, grammar: str) -> "Generation":
        replace = msgspec.structs.replace
        sequences = [s._replace(sampling=replace(s.sampling, grammar=grammar)) for s in self.sequences]
        return Generation(sequences, self.form)


class PromptBuilder:
    def __init__(self, folder: Path, cfg: Config, server: int = 0) -> None:
        """`server` numbers the API server, so that two with the same `seed` option draw different seeds."""
        spec, options = read_spec(folder), builtin_options(cfg)
        self.tokenizer = Tokenizer(folder)
        _ = self.tokenizer.whole_texts  # made now, off the event loop
        self.max_len = spec.max_positions  # until ranks announce theirs
        self._vocab_size = spec.vocab_size
        self.template = ChatTemplate(folder, options.chat_template)
        if (warning := self.template.fits[True].warning) and server == 0:
            log.warning("%s", warning)
        self._reasons = bool(self.tokenizer.reasoning_tags) or any(t in self.template.source for t in TAGS)
        self._defaults = recommended_sampling(folder) if cfg.generation_config == "auto" else {}
        self._max_new_tokens: int | None = self._defaults.pop("max_new_tokens", None)
        self._defaults["separate_reasoning"] = cfg.reasoning_parser != "off"
        self._seeds = random.Random(None if options.seed is None else f"{options.seed} {server}")
        self._caches_prefixes = options.enable_prefix_caching

    def read_request(self, fields: dict[str, Any], kind: type[AnyRequest]) -> AnyRequest:
        """The request, with the defaults of this model and deployment. Raises ApiError."""
        return validate(self._defaults | fields, kind)

    def prepare(self, request: AnyRequest, key_name: str | None = None) -> Generation:
        """Raises ApiError."""
        self._check_ids(list(request.logit_bias), "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        if isinstance(request, ChatRequest):
            chat_prompt, form = self._chat_prompt(request)
            field, prompts = "messages", iter([chat_prompt])
        else:
            field, prompts, form = "prompt", self._completion_prompts(request), AnswerForm()
        grammar = grammar_for(request.response_format, form.tools, form.reasoning)
        choices = []
        tokens = 0
        for count, prompt in enumerate(prompts, 1):
            if not prompt:
                raise bad_field(field, "must hold at least one token")
            max_tokens = self._max_tokens(request, len(prompt), field)
            sampling = _sampling(request, max_tokens, grammar, form.thinking_limit)
            tokens += len(prompt)
            _check_size(request, count, tokens, len(grammar or ""), field)
            for sample in range(request.n):
                seeded = msgspec.structs.replace(sampling, seed=self._seed(request.seed, sample))
                choices.append(SequenceSpec(prompt, seeded, self._cache_salt(key_name, request.cache_salt)))
        return Generation(choices, form)

    def tokenize(self, request: TokenizeText | TokenizeChat) -> list[int]:
        """Also tokenizes text that would not fit the context, since clients ask in order to find that out."""
        if isinstance(request, TokenizeChat):
            field, text = "messages", render_chat(self.template, request)
        else:
            field, text = "prompt", request.prompt
        if len(text) > MAX_TOKENIZED:
            raise bad_field(field, f"is over {MAX_TOKENIZED} characters; send it in parts")
        return self.tokenizer.encode(text, add_special_tokens=bool(request.add_special_tokens))

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids(tokens, "tokens")
        text = Detokenizer(self.tokenizer, skip_special=False, starts_text=True)
        return "".join(map(text.push, tokens)) + text.flush()

    def _completion_prompts(self, request: CompletionRequest) -> Iterator[list[int]]:
        """One at a time, so that a refusal stops the tokenizing."""
        special = request.add_special_tokens is not False
        for p in request.prompts():
            yield (
                self._encode(p, "prompt", add_special_tokens=special) if isinstance(p, str) else self._ids(p)
            )

    def _chat_prompt(self, request: ChatRequest) -> tuple[list[int], AnswerForm]:
        if request.echo:
            raise bad_field("echo", "is offered on /v1/completions only")
        if request.top_logprobs and not request.logprobs:
            raise bad_field("top_logprobs", "needs logprobs: true")
        tools = tool_use(request, self.template.call_format)
        text, continued = render_chat(self.template, request), continued_text(request)
        prompt = self._encode(text, "messages", add_special_tokens=bool(request.add_special_tokens))
        phase = first_phase(text, continued) if self._reasons else None
        # A grammar must not begin inside a think block, and what it allows would not be JSON with one.
        is_held_open = phase is Phase.REASONING and bool(tools or request.response_format.type != "text")
        splits = request.separate_reasoning or is_held_open or not request.include_reasoning
        reasoning = phase if splits else None
        limit, has_answer_tags = self._thinking_limit(request, phase), ANSWER_TAGS[0] in self.template.source
        return prompt, AnswerForm(not continued, tools, reasoning, limit, has_answer_tags)

    def _thinking_limit(self, request: ChatRequest, phase: Phase | None) -> ThinkingLimit | None:
        budget = max(request.thinking_token_budget, request.thinking_budget_tokens)
        tags = self.tokenizer.reasoning_tags
        if budget < 0 or phase in (None, Phase.CONTENT):
            return None
        if len(tags) < len(TAGS):
            problem = "needs a model whose tokenizer has <think> and </think> as single tokens; leave it out"
            raise bad_field("thinking_token_budget", problem, "unsupported_parameter")
        if phase is Phase.REASONING:
            return ThinkingLimit(budget, None, tags[CLOSING_TAG])
        return ThinkingLimit(budget + 1, tags[OPENING_TAG], tags[CLOSING_TAG])  # the opening tag is free

    def _cache_salt(self, key_name: str | None, given: str) -> str:
        """Sequences share cached prefixes only under the same salt. No `given` one yields another key's."""
        return json.dumps([key_name, given]) if self._caches_prefixes else secrets.token_hex(16)

    def _seed(self, given: int | None, sample: int) -> int:
        """Chosen here even if the client gave none, so that another rank can go on with the same draws."""
        if given is None:
            return self._seeds.getrandbits(63)
        return int.from_bytes(blake2b(f"{given} {sample}".encode(), digest_size=8).digest(), "big") >> 1

    def _ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, list) and len(prompt) > self.max_len:
            raise prompt_too_long("prompt", len(prompt), self.max_len)
        if not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
            raise bad_field("prompt", "must be text, token ids, or a list of either")
        self._check_ids(prompt, "prompt")
        return prompt

    def _encode(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self.max_len * self.tokenizer.longest_token:  # no need to spend seconds finding out
            raise prompt_too_long(field, None, self.max_len)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise bad_field(field, f"token ids must be from 0 to {self._vocab_size - 1}")

    def _max_tokens(self, request: AnyRequest, prompt_length: int, prompt_field: str) -> int:
        field = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        asked: int | None = getattr(request, field)
        room = self.max_len - prompt_length
        needed = 0 if asked == 0 else 1
        if room < needed:
            raise prompt_too_long(prompt_field, prompt_length, self.max_len)
        if asked == 0 and not request.echo:
            raise bad_field(field, "must be at least 1, unless echo is set")
        if isinstance(request, ChatRequest):  # agents ask for a fixed number, however little room is left
            asked = min(room, asked or self._max_new_tokens or room)
        elif asked is None:
            asked = min(room, DEFAULT_COMPLETION_TOKENS)
        elif asked > room:
            problem = f"the maximum context length of {self.max_len} tokens leaves {room}; ask for less"
            raise bad_field(field, problem, "context_length_exceeded")
        if request.min_tokens > asked:
            raise bad_field("min_tokens", f"is above the {asked} tokens that the answer may have")
        return asked


def _check_size(request: AnyRequest, prompts: int, tokens: int, grammar_length: int, field: str) -> None:
    named_ids = len(request.logit_bias) + len(request.stop_token_ids)
    if request.n * (tokens + prompts * named_ids) > MAX_INPUT_TOKENS:
        raise bad_field(field, f"times n makes over {MAX_INPUT_TOKENS} tokens; split the request")
    if request.n * prompts * grammar_length > MAX_GRAMMAR_COPIES_BYTES:
        raise bad_field("n", "makes too many choices for schemas of this size; split the request")
    if request.echo and request.n * tokens * (1 + (request.logprobs or 0)) > MAX_ECHOED_TOKENS:
        raise bad_field(
            "echo", f"would return over {MAX_ECHOED_TOKENS} tokens and alternatives; split the request"
        )


def _sampling(
    request: AnyRequest, max_tokens: int, grammar: str | None, limit: ThinkingLimit | None
) -> Sampling:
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
        grammar=grammar,
        thinking_limit=limit,
    )
