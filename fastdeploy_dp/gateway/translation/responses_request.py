"""A request of OpenAI's Responses API, and the chat request that it stands for."""

import json
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from fastdeploy_dp.gateway.api_error import bad_field
from fastdeploy_dp.gateway.protocols.requests import about
from fastdeploy_dp.gateway.translation.chat_request import (
    Conversation,
    Json,
    NotCovered,
    Part,
    common_fields,
    image_part,
    read_fields,
    schema_format,
    tool_fields,
    with_system,
    without_none,
)

MAX_METADATA_BYTES = 64 << 10
_NOT_COVERED = (
    *("background", "conversation", "prompt", "top_logprobs", "context_management", "moderation"),
    "previous_input_messages",
)
# A custom tool takes plain text. To chat, it is a function with this one argument.
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_LOGPROBS = "message.output_text.logprobs"
# How the types of tools that run on OpenAI's servers begin. The model is not offered these.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation")


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str


class Refusal(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class InputImage(Struct, tag="input_image"):
    image_url: str | None = None


Content = str | list[InputText | OutputText | Refusal | InputImage]


class MessageItem(Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningText(Struct):
    text: str


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ReasoningText] | None = None
    summary: list[ReasoningText] | None = None


class FunctionCallItem(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCallItem(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutputItem(Struct, tag="function_call_output"):
    call_id: str
    output: Content


class CustomOutputItem(FunctionOutputItem, tag="custom_tool_call_output"):
    pass


class ItemReference(Struct, tag="item_reference"):
    id: str


Item = MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem | CustomCallItem | CustomOutputItem


class FunctionTool(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomTool(Struct, tag="custom", omit_defaults=True):
    name: str
    description: str | None = None
    format: Json | None = None


class NamespaceTool(Struct, tag="namespace"):
    name: str
    tools: list[FunctionTool | CustomTool]
    description: str = ""


class NamedTool(Struct):
    type: Literal["function", "custom"]
    name: str


class OfferedTool(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: NamespaceTool | None


class PlainFormat(Struct, tag="text"):
    pass


class ObjectFormat(Struct, tag="json_object"):
    pass


class SchemaFormat(Struct, tag="json_schema"):
    schema: Json
    name: str = "answer"
    strict: bool | None = None


class TextOptions(Struct):
    format: PlainFormat | ObjectFormat | SchemaFormat | None = msgspec.field(default_factory=PlainFormat)


class ReasoningOptions(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponseSettings(Struct, kw_only=True):
    """The fields that the answer repeats."""

    instructions: Annotated[str | None, about("The system prompt.")] = None
    previous_response_id: Annotated[str | None, about("The stored response to continue.")] = None
    store: Annotated[bool, about("Keeps the response, so that it can be fetched or continued.")] = True
    max_output_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None, about("The most tokens to generate, within max_model_len.")
    ] = None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[FunctionTool | CustomTool | NamespaceTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: Annotated[TextOptions, about("Its format holds the answer to JSON, or to a JSON schema.")] = (
        msgspec.field(default_factory=TextOptions)
    )
    reasoning: Annotated[ReasoningOptions, about("`none` turns reasoning off, if the model can.")] = (
        msgspec.field(default_factory=ReasoningOptions)
    )
    metadata: Annotated[dict[str, str], about("Labels that the response repeats, up to 64 KiB.")] = {}

    def offered_tools(self) -> dict[str, OfferedTool]:
        """By the name under which the model sees each. Raises ApiError."""
        offered = {}
        for entry in self.tools:
            namespace, tools = (entry, entry.tools) if isinstance(entry, NamespaceTool) else (None, [entry])
            for tool in tools:
                if (name := _chat_name(namespace.name if namespace else None, tool.name)) in offered:
                    raise bad_field("tools", f"two tools have the name {name!r:.200}; rename one")
                offered[name] = OfferedTool(tool, namespace)
        return offered


def _chat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class ResponsesRequest(ResponseSettings, kw_only=True):
    input: Annotated[
        str | list[Item | ItemReference],
        about("A text, or a conversation's items. Needed unless previous_response_id is given."),
    ] = []
    model: str | None = None
    include: Annotated[
        list[str], about("Further parts to return. Log-probabilities need an engine that has this API.")
    ] = []
    stream: bool = False


def read_responses_request(fields: Json) -> ResponsesRequest:
    """Raises NotCovered, or another ApiError."""
    if isinstance(items := fields.get("input"), list):
        fields = fields | {"input": list(map(_with_type, items))}
    if isinstance(tools := fields.get("tools"), list):
        fields = fields | {"tools": [tool for tool in tools if not _is_hosted(tool)]}
    request = read_fields(fields, ResponsesRequest, _NOT_COVERED)
    if _LOGPROBS in request.include:
        raise NotCovered("include", _LOGPROBS)
    if fields.get("max_tokens"):
        raise bad_field("max_tokens", "belongs to /v1/chat/completions; use max_output_tokens")
    if len(msgspec.json.encode(request.metadata)) > MAX_METADATA_BYTES:
        raise bad_field(
            "metadata", f"is over {MAX_METADATA_BYTES} bytes; keep such data yourself, and send its id"
        )
    return request


def _is_hosted(tool: object) -> bool:
    return isinstance(tool, dict) and str(tool.get("type")).startswith(_HOSTED)


def _with_type(item: object) -> object:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


def chat_messages(items: Iterable[Item]) -> list[Json]:
    """Raises NotCovered, or another ApiError."""
    conversation = Conversation()
    for item in items:
        match item:
            case MessageItem("assistant", content):
                for part in _parts(content):
                    if not isinstance(part, str):
                        raise bad_field("input", "an assistant's message cannot have an image")
                    conversation.add_answer_text(part)
            case MessageItem(role, content):
                conversation.add_message("user" if role == "user" else "system", _parts(content))
            case ReasoningItem(content, summary):
                for piece in content or summary or ():
                    conversation.add_reasoning(piece.text)
            case FunctionCallItem(call_id, name, arguments, namespace):
                conversation.add_call(call_id, _chat_name(namespace, name), arguments)
            case CustomCallItem(call_id, name, text, namespace):
                arguments = json.dumps({"input": text}, ensure_ascii=False)
                conversation.add_call(call_id, _chat_name(namespace, name), arguments)
            case FunctionOutputItem(call_id, output):
                conversation.add_result(call_id, _parts(output))
    return conversation.messages()


def _parts(content: Content) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_image(part) if isinstance(part, InputImage) else part.text for part in content]


def _image(part: InputImage) -> Part:
    if not part.image_url:
        raise NotCovered("input", "an input_image without image_url")
    return image_part(part.image_url)


def responses_to_chat(request: ResponsesRequest, fields: Json, messages: list[Json]) -> Json:
    """`messages` are those of any earlier responses and of the input. Raises ApiError."""
    if not messages:
        raise bad_field("input", "is missing or empty; send a text or a list of items")
    effort = request.reasoning.effort
    thinks = effort != "none" if effort else None
    chat = common_fields(fields, request.max_output_tokens, stream=request.stream, thinks=thinks)
    chat |= without_none(messages=with_system(request.instructions, messages), reasoning_effort=effort)
    match request.text.format:
        case ObjectFormat():
            chat["response_format"] = {"type": "json_object"}
        case SchemaFormat(schema, name, strict):
            chat["response_format"] = schema_format(schema, name, strict)
    functions = [_function(name, *offered) for name, offered in request.offered_tools().items()]
    choice = request.tool_choice
    mode, only = (choice, None) if isinstance(choice, str) else ("required", choice.name)
    return chat | tool_fields(functions, mode, only, parallel=request.parallel_tool_calls)


def _function(name: str, tool: FunctionTool | CustomTool, namespace: NamespaceTool | None) -> Json:
    notes = [namespace.description if namespace else None, tool.description]
    if isinstance(tool, FunctionTool):
        schema = without_none(parameters=tool.parameters, strict=tool.strict)
    else:
        schema = {"parameters": _TEXT_INPUT}
        if tool.format and (grammar := tool.format.get("definition")):
            notes.append(f"The input must match this {tool.format.get('syntax', '')} grammar:\n{grammar}")
    return without_none(name=name, description="\n".join(filter(None, notes)) or None) | schema
