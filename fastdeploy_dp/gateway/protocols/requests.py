"""The fields of OpenAI's requests, with their ranges, as the built-in engine accepts them."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from fastdeploy_dp.checkpoint.generation_config import SamplingFields
from fastdeploy_dp.gateway.api_error import bad_field

MAX_CHOICES = 128
MAX_PROMPTS = 2048
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_BIASES = 1024
MAX_TOOLS = 128
MAX_TOKENIZED = 1 << 21  # characters to tokenize, or tokens to turn back

Count = Annotated[int, Meta(ge=0, le=2**31)]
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
    separate_reasoning: bool = False  # --reasoning-parser makes true the default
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


# Fields of OpenAI, vLLM, FastDeploy and llama-server that we do not implement, and that would change the
# answer. Each is refused unless it is empty, zero, false or one of the neutral values listed here, or unless
# the route's own request class has it.
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "length_penalty": (1,),
    "typical_p": (1,),
    "repeat_penalty": (1,),
    "spaces_between_special_tokens": (True,),
    **dict.fromkeys(
        """
        allowed_token_ids audio bad_words bad_words_token_ids chat_template continue_final_message
        disable_chat_template documents dry_multiplier dynatemp_range functions grammar guided_choice
        guided_grammar guided_json guided_regex json_schema kv_transfer_params logits_processors lora mirostat
        n_predict prompt_embeds prompt_logprobs prompt_token_ids reasoning_max_tokens
        return_tokens_as_token_ids structural_tag structured_outputs suffix tools top_a truncate_prompt_tokens
        use_beam_search vllm_xargs web_search_options xtc_probability
        """.split(),  # noqa: SIM905
        (),
    ),
}

_INSTEAD = {
    **dict.fromkeys(["functions", "function_call"], "use tools and tool_choice"),
    **dict.fromkeys(["guided_json", "json_schema"], "use response_format"),
    **dict.fromkeys(["tools", "tool_choice", "continue_final_message"], "use /v1/chat/completions"),
    "n_predict": "use max_tokens",
    "repeat_penalty": "use repetition_penalty",
    **dict.fromkeys(
        ["dry_multiplier", "dynatemp_range", "grammar", "lora", "mirostat", "typical_p", "xtc_probability"],
        "leave it out, or serve with --engine llama",
    ),
    **dict.fromkeys(
        ["bad_words_token_ids", "disable_chat_template", "prompt_token_ids", "reasoning_max_tokens"],
        "leave it out, or serve with --engine fastdeploy",
    ),
    **dict.fromkeys(["audio", "modalities", "suffix", "top_a", "web_search_options"], "leave it out"),
}

R = TypeVar("R", bound=msgspec.Struct)


def validate(content: dict[str, Any], kind: type[R]) -> R:
    """Raises ApiError naming the field. Unknown fields are ignored."""
    for name in sorted(content.keys() & _NOT_OFFERED.keys()):
        if content[name] and content[name] not in _NOT_OFFERED[name] and name not in kind.__struct_fields__:
            instead = _INSTEAD.get(name, "leave it out, or serve with --engine vllm")
            raise bad_field(
                name, f"the built-in engine does not offer this; {instead}", "unsupported_parameter"
            )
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
