"""The fields of OpenAI's requests, as the built-in engine accepts them.

The OpenAPI document takes their types, ranges and descriptions from here.
"""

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
Limit = Annotated[int, Meta(ge=1, le=2**31)]
Budget = Annotated[int, Meta(ge=-1, le=2**31)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
Salt = Annotated[str, Meta(max_length=1024)]
StopIds = Annotated[list[Count], Meta(max_length=MAX_STOPS)]
Biases = Annotated[
    dict[int, Annotated[float, Meta(ge=-100, le=100)]],
    Meta(max_length=MAX_BIASES, extra_json_schema={"propertyNames": {"pattern": "^[0-9]+$"}}),
]
_TEXT = {"type": "string", "minLength": 1}
_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}
_SEVERAL = {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}, "minItems": 1}
# msgspec allows only one kind of list in a union, so the items are checked when they are tokenized.
Prompt = Annotated[str | list[Any], Meta(extra_json_schema={"oneOf": [_TEXT, _IDS, _SEVERAL]})]
# For a field that is accepted only with a value that has no effect. The OpenAPI document leaves it out.
UNLISTED = Meta(extra_json_schema={"x-unlisted": True})


def about(text: str) -> Meta:
    return Meta(description=text)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchema(msgspec.Struct):
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Annotated[JsonSchema | None, about("Needed, with its schema, for that type.")] = None
    schema: dict[str, Any] | None = None  # where llama-server's clients put it


class GenerationRequest(SamplingFields, msgspec.Struct, kw_only=True):
    """The fields that chat and completions share."""

    model: Annotated[str | None, about("A name from GET /v1/models. By default, the first model.")] = None
    max_tokens: Annotated[Limit | None, about("The most tokens to generate, within max_model_len.")] = None
    max_completion_tokens: Annotated[Limit | None, about("Overrides max_tokens, and means the same.")] = None
    stream: Annotated[bool, about("Sends the answer as server-sent events while it is generated.")] = False
    stream_options: Annotated[
        StreamOptions, about("With include_usage, a stream's last chunk has the token counts.")
    ] = msgspec.field(default_factory=StreamOptions)
    stop: Annotated[Stop | Stops, about("Ends the answer at this text, or at any of these.")] = []
    seed: Annotated[int | None, about("Makes the sampling repeatable. By default, random.")] = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES), about("The number of answers for each prompt.")] = 1
    response_format: Annotated[ResponseFormat, about("Holds the answer to JSON, or to a JSON schema.")] = (
        msgspec.field(default_factory=ResponseFormat)
    )
    min_tokens: Annotated[Count, about("Nothing stops the answer sooner. At most max_tokens.")] = 0
    logit_bias: Annotated[Biases, about("Maps a token id to a number that is added to its logit.")] = {}
    stop_token_ids: Annotated[StopIds, about("Ends the answer at any of these tokens.")] = []
    include_stop_str_in_output: Annotated[bool, about("Keeps the text that stopped the answer.")] = False
    ignore_eos: Annotated[bool, about("Keeps generating after the model's end-of-sequence token.")] = False
    skip_special_tokens: Annotated[bool, about("Leaves special tokens out of the text.")] = True
    add_special_tokens: Annotated[
        bool | None, about("Lets the tokenizer add tokens such as BOS. By default, only to a plain prompt.")
    ] = None
    cache_salt: Annotated[Salt, about("Only requests with the same salt share cached prefixes.")] = ""
    service_tier: Annotated[str | None, about("`flex` uses only spare capacity; `priority` goes first.")] = (
        None
    )
    priority: Annotated[
        int | None, about("Among one key name's waiting requests, the lowest goes first.")
    ] = None
    return_token_ids: Annotated[bool, about("Adds token_ids and prompt_token_ids to the answer.")] = False
    return_tokens_as_token_ids: Annotated[bool, about("In logprobs, writes a token as token_id:N.")] = False
    echo: Annotated[bool, UNLISTED] = False
    best_of: Annotated[int | None, UNLISTED] = None


class ContentPart(msgspec.Struct):
    # Not a Literal, so that another type gets an error with a remedy.
    type: Annotated[
        str, about("Images and audio need an external engine."), Meta(extra_json_schema={"enum": ["text"]})
    ]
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
    role: Annotated[Literal["system", "developer", "user", "assistant", "tool"], about("Who wrote it.")]
    content: Annotated[str | list[ContentPart] | None, about("Only the assistant may omit it.")] = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the same, under its older name


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1), about("The conversation, oldest first.")]
    tools: Annotated[
        list[Tool], Meta(max_length=MAX_TOOLS), about("Functions that the model may call, with unique names.")
    ] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool,
        about(
            "Whether the model may, must or must not call a tool, or which one it must call. The built-in "
            "engine's `auto` needs a chat template that writes calls as Qwen's or Llama 3's does."
        ),
    ] = "auto"
    parallel_tool_calls: Annotated[bool, about("Allows several calls in one answer.")] = True
    logprobs: Annotated[bool, about("Returns the log-probability of each token.")] = False
    top_logprobs: Annotated[Alternatives, about("Alternatives to return per token. Needs logprobs.")] = 0
    add_generation_prompt: Annotated[
        bool | None, about("Opens the assistant's turn. The default, unless a message is continued.")
    ] = None
    continue_final_message: Annotated[
        bool, about("Continues the last message. add_generation_prompt must not be true.")
    ] = False
    chat_template_kwargs: Annotated[dict[str, Any], about("For the template, like enable_thinking.")] = {}
    reasoning_effort: Annotated[str | None, about("Passed to the chat template.")] = None
    separate_reasoning: Annotated[bool, about("Moves a <think> block from `content` to `reasoning`.")] = True
    include_reasoning: Annotated[bool, about("With false, the answer leaves out its reasoning.")] = True
    thinking_token_budget: Annotated[Budget, about("The most tokens of reasoning. -1 sets no limit.")] = -1
    thinking_budget_tokens: Annotated[Budget, about("llama-server's name for thinking_token_budget.")] = -1


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Annotated[Prompt, about("The text to continue, its token ids, or a list of either.")]
    max_tokens: Annotated[
        Count | None, about("The most tokens to generate, within max_model_len. By default 16. 0 needs echo.")
    ] = None
    max_completion_tokens: Annotated[Count | None, about("Overrides max_tokens, and means the same.")] = None
    logprobs: Annotated[
        Alternatives | None, about("Returns each token's log-probability, and this many alternatives.")
    ] = None
    echo: Annotated[bool, about("Puts the prompt before the answer. With logprobs, it scores it.")] = False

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
    prompt: Annotated[str, about("The text to tokenize.")]
    model: str | None = None
    add_special_tokens: bool = True
    return_token_strs: Annotated[bool, about("Adds the text of each token to the answer.")] = False


class TokenizeChat(ChatRequest, kw_only=True):
    return_token_strs: Annotated[bool, about("Adds the text of each token to the answer.")] = False


class DetokenizeRequest(msgspec.Struct):
    tokens: Annotated[list[Count], Meta(max_length=MAX_TOKENIZED), about("Token ids of the model.")]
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
        logprob_token_ids prompt_embeds prompt_logprobs regex repetition_detection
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
