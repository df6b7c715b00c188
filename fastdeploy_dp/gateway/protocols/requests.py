"""The fields of OpenAI's requests, with their ranges, as the built-in engine accepts them."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from fastdeploy_dp.checkpoint.model_spec import SamplingFields
from fastdeploy_dp.gateway.api_error import bad_field

MAX_CHOICES = 128
MAX_PROMPTS = 2048
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BIASES = 1024
MAX_TOOLS = 1024
MAX_TOKENIZED = 1 << 21  # characters to tokenize, or tokens to turn back

Count = Annotated[int, Meta(ge=0, le=2**31)]
Budget = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 for no limit
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchema(msgspec.Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama-server's clients put it


class GenerationRequest(SamplingFields, msgspec.Struct, kw_only=True):
    """The fields that chat and completions share."""

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    service_tier: str | None = None
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    echo: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None


class Function(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:/ -]+$", max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the same, under its older name


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    include_reasoning: bool = True
    thinking_token_budget: Budget = -1
    thinking_budget_tokens: Budget = -1  # llama-server's name for it
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Any]
    logprobs: Alternatives | None = None

    def prompts(self) -> list[object]:
        """Raises ApiError if there are too many."""
        if isinstance(self.prompt, str) or not self.prompt or type(self.prompt[0]) is int:
            return [self.prompt]
        if len(self.prompt) > MAX_PROMPTS:
            raise bad_field(
                "prompt", f"holds {len(self.prompt)} prompts; send at most {MAX_PROMPTS} at a time"
            )
        return self.prompt


class TokenizeText(msgspec.Struct):
    prompt: str
    model: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatRequest, kw_only=True):
    return_token_strs: bool = False


class DetokenizeRequest(msgspec.Struct):
    tokens: Annotated[list[Count], Meta(max_length=MAX_TOKENIZED)]
    model: str | None = None


# Fields of other servers that would change the answer, by what to do instead. Each is refused unless it is
# empty, zero, false or neutral, or unless the route's own request class has it.
_REMEDIES = {
    "use tools and tool_choice": "functions function_call",
    "use response_format": "guided_json json_schema",
    "use /v1/chat/completions": """tools tool_choice continue_final_message thinking_token_budget
        thinking_budget_tokens""",
    "use max_tokens": "n_predict max_new_tokens max_output_tokens",
    "use min_tokens": "min_new_tokens",
    "use stop": "stop_sequences stop_regex",
    "use repetition_penalty": "repeat_penalty",
    "use include_stop_str_in_output": "no_stop_trim",
    "use thinking_token_budget": "reasoning_max_tokens reasoning_budget_tokens thinking_budget",
    "use chat_template_kwargs or reasoning_effort": "enable_thinking reasoning thinking",
    "leave it out, or serve with --engine vllm": """allowed_token_ids bad_words chat_template documents ebnf
        guided_choice guided_grammar guided_regex kv_transfer_params length_penalty logits_processors
        logprob_token_ids prompt_embeds prompt_logprobs regex repetition_detection return_tokens_as_token_ids
        spaces_between_special_tokens structural_tag structured_outputs truncate_prompt_tokens
        use_beam_search vllm_xargs watermarking""",
    "leave it out, or serve with --engine llama": """dry_multiplier dynatemp_range grammar lora mirostat
        n_indent n_probs samplers t_max_predict_ms top_n_sigma typical_p xtc_probability""",
    "leave it out, or serve with --engine fastdeploy": """bad_words_token_ids disable_chat_template
        prompt_token_ids response_max_tokens""",
    "leave it out": """audio custom_logit_processor input_ids lora_path modalities moderation
        no_repeat_ngram_size suffix top_a web_search_options""",
}
NOT_OFFERED = {name: remedy for remedy, names in _REMEDIES.items() for name in names.split()}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["length_penalty", "typical_p", "repeat_penalty"], (1,)),
    **dict.fromkeys(["n_predict", "top_n_sigma", "t_max_predict_ms", "reasoning_budget_tokens"], (-1,)),
    **dict.fromkeys(["thinking_token_budget", "thinking_budget_tokens"], (-1,)),
    "modalities": (["text"],),
    "spaces_between_special_tokens": (True,),
}
# For these, zero or false is a wish too.
_NEVER_EMPTY = {"enable_thinking", "reasoning_max_tokens", "reasoning_budget_tokens", "thinking_budget"}

R = TypeVar("R", bound=msgspec.Struct)


def validate(content: dict[str, Any], kind: type[R]) -> R:
    """Raises ApiError naming the field. Unknown fields are ignored."""
    for name in sorted((content.keys() & NOT_OFFERED.keys()).difference(kind.__struct_fields__)):
        if (content[name] or name in _NEVER_EMPTY) and content[name] not in _NEUTRAL.get(name, ()):
            problem = f"the built-in engine does not offer this; {NOT_OFFERED[name]}"
            raise bad_field(name, problem, "unsupported_parameter")
    request = convert(content, kind)
    if isinstance(request, GenerationRequest) and request.best_of not in (None, request.n):
        raise bad_field("best_of", "only a value equal to n is offered", "unsupported_parameter")
    return request


def convert(content: dict[str, Any], kind: type[R]) -> R:
    """Checks only the types and ranges. Raises ApiError naming the field."""
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at ")
        path = re.search(r"`\$\.([^`]+)`" if problem else r"`(\w+)`", place)
        raise bad_field(path[1].removesuffix("[...]") if path else "body", (problem or place)[:200]) from None
