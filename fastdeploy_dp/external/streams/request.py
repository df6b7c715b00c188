"""What a streamed chat or text completion asks for, as far as that matters to resuming it."""

from typing import Any

import msgspec

# The fields with which some engine constrains its output, apart from `response_format`.
_GRAMMAR_FIELDS = """structured_outputs grammar json_schema guided_json guided_regex guided_choice
guided_grammar structural_tag regex ebnf""".split()  # noqa: SIM905
# With these, the engine counts output tokens or draws random numbers. A new request starts that afresh.
_STATEFUL_FIELDS = """presence_penalty frequency_penalty thinking_token_budget thinking_budget_tokens
reasoning_max_tokens""".split()  # noqa: SIM905


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Fields(msgspec.Struct):
    messages: list[dict[str, Any]] | None = None
    prompt: Any = None
    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int | None = None
    response_format: dict[str, Any] | None = None
    stream_options: _StreamOptions | None = None
    include_reasoning: bool | None = None


class StreamRequest:
    """Raises msgspec.ValidationError if a field has the wrong type. The engine will then refuse it too."""

    def __init__(self, body: dict[str, Any], *, is_chat: bool) -> None:
        fields = msgspec.convert(body, _Fields, strict=False)  # engines accept quoted numbers
        options = fields.stream_options or _StreamOptions()
        self.body = body
        self.is_chat = is_chat
        self.wants_usage = bool(options.include_usage)
        self.wants_usage_in_each_event = self.wants_usage and bool(options.continuous_usage_stats)
        self.wants_reasoning = fields.include_reasoning is not False
        self.wants_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False

        self.choices = fields.n or 1
        # False if the choices cannot be asked for one at a time.
        self.has_separate_choices = not has_many_prompts(fields.prompt) and (fields.best_of or 1) == 1
        self.stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop or []
        limit = fields.n_predict or fields.max_completion_tokens or fields.max_tokens
        self.max_tokens = limit if limit and limit > 0 else None
        self.min_tokens = fields.min_tokens or 0

        is_greedy = fields.temperature == 0 or fields.top_k == 1
        self.seed = None if fields.seed == -1 else fields.seed  # -1 asks for a random one
        self.is_repeatable = is_greedy or self.seed is not None
        self.has_sampler_state = any(map(body.get, _STATEFUL_FIELDS)) or (
            self.seed is not None and not is_greedy
        )

        self.has_schema = (fields.response_format or {}).get("type", "text") != "text"
        self.has_other_grammar = any(map(body.get, _GRAMMAR_FIELDS))
        self.offers_tools = (
            bool(body.get("tools") or body.get("functions")) and body.get("tool_choice") != "none"
        )
        self.forces_call = self.offers_tools and body.get("tool_choice") not in (None, "auto")
        self.has_media = not all(map(_is_text_message, fields.messages or ())) or "prompt_embeds" in body
        # The client works with the ids, so the engine must not continue from a text that is tokenized again.
        self.needs_exact_ids = bool(body.get("return_tokens_as_token_ids"))
        self.echoes = bool(body.get("echo"))

    def add_seed(self, seed: int) -> None:
        """The client does not rely on this seed, so it does not count as sampler state to preserve."""
        self.body, self.seed, self.is_repeatable = self.body | {"seed": seed}, seed, True

    @property
    def has_grammar(self) -> bool:
        return self.has_schema or self.has_other_grammar


def has_many_prompts(prompt: object) -> bool:
    return isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)


def _is_text_message(message: dict[str, Any]) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return all(
        not isinstance(part, dict) or part.get("type") in ("text", "refusal", "thinking") for part in parts
    )
