"""A request of Anthropic's Messages API, and the chat request that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Literal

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

# Claude Code begins its system prompt with this block. It differs in each request, and defeats the cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_FAILED = "Error: the tool call failed."  # chat has no field for this, and an empty result reads as success
# How the types of tools that run on Anthropic's servers begin. The model is not offered these.
_HOSTED = ("web_search_", "web_fetch_", "code_execution_")
_CHAT_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}


class TextBlock(Struct, tag="text"):
    text: str


class Base64Source(Struct, tag="base64"):
    media_type: str
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class ImageBlock(Struct, tag="image"):
    source: Base64Source | UrlSource


class TextSource(Struct, tag="text"):
    data: str


class DocumentBlock(Struct, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Struct, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


PlainBlock = TextBlock | ImageBlock | DocumentBlock


class ToolReferenceBlock(Struct, tag="tool_reference"):
    """A tool search's result. It makes a deferred tool available."""

    tool_name: str


class ToolResultBlock(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[PlainBlock | ToolReferenceBlock] | None = None
    is_error: bool | None = None


Block = PlainBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class DeclaredTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED)


class ToolUseChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class OutputFormat(Struct, tag="json_schema"):
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesPrompt(Struct, kw_only=True):
    """All that `count_tokens` needs."""

    messages: Annotated[list[Turn], Meta(min_length=1)]
    model: str | None = None
    system: Annotated[str | list[TextBlock], about("The system prompt.")] = ""
    tools: list[DeclaredTool] = []
    tool_choice: ToolUseChoice = msgspec.field(default_factory=lambda: ToolUseChoice("auto"))
    thinking: Annotated[Thinking | None, about("`disabled` turns reasoning off, if the model can.")] = None
    output_config: Annotated[
        OutputConfig, about("A JSON schema for the answer, and the reasoning effort.")
    ] = msgspec.field(default_factory=OutputConfig)
    output_format: Annotated[OutputFormat | None, about("The older place of output_config.format.")] = None


class MessagesRequest(MessagesPrompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stop_sequences: Annotated[list[str], about("Ends the answer at any of these texts.")] = []
    stream: bool = False


def messages_to_chat(fields: Json, kind: type[MessagesPrompt] = MessagesRequest) -> Json:
    """Raises NotCovered, or another ApiError."""
    request = read_fields(fields, kind, not_covered=("container", "mcp_servers", "compaction"))
    thinks = request.thinking.type != "disabled" if request.thinking else None
    if isinstance(request, MessagesRequest):
        chat = common_fields(fields, request.max_tokens, stream=request.stream, thinks=thinks)
        # llama-server's name, which the built-in engine takes too. vLLM refuses its own for most models.
        budget = request.thinking.budget_tokens if request.thinking and thinks else None
        chat |= without_none(stop=request.stop_sequences or None, thinking_budget_tokens=budget)
    else:
        chat = common_fields(fields, None, stream=False, thinks=thinks)
    messages = chat["messages"] = _chat_messages(request)
    last = messages[-1] if messages else {}
    if last == {"role": "assistant", "content": ""}:
        messages.pop()
    elif last.get("role") == "assistant" and "tool_calls" not in last:
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if form := request.output_config.format or request.output_format:
        chat["response_format"] = schema_format(form.schema, "answer", None)
    return chat | _tool_fields(request) | without_none(reasoning_effort=request.output_config.effort)


def _tool_fields(request: MessagesPrompt) -> Json:
    choice = request.tool_choice
    for index, tool in enumerate(request.tools):
        if not tool.is_hosted and tool.type not in (None, "custom"):
            raise NotCovered(f"tools[{index}].type", f"{tool.type!r:.100}")
        if not tool.is_hosted and (not tool.name or tool.input_schema is None):
            raise bad_field(f"tools[{index}]", "needs a name and an input_schema")
    # Deferred tools come last, in the order in which they were found, so the prompt before them stays cached.
    deferred = {tool.name: tool for tool in request.tools if tool.defer_loading}
    found = [deferred.pop(name) for name in (*_referenced_tools(request), choice.name) if name in deferred]
    functions = [
        without_none(
            name=each.name, description=each.description, parameters=each.input_schema, strict=each.strict
        )
        for each in [*(tool for tool in request.tools if not tool.defer_loading), *found]
        if not each.is_hosted
    ]
    only = choice.name if choice.type == "tool" else None
    return tool_fields(
        functions, _CHAT_CHOICES[choice.type], only, parallel=not choice.disable_parallel_tool_use
    )


def _referenced_tools(request: MessagesPrompt) -> Iterator[str]:
    for turn in request.messages:
        for block in turn.content if isinstance(turn.content, list) else ():
            if isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                yield from (part.tool_name for part in block.content if isinstance(part, ToolReferenceBlock))


def _chat_messages(request: MessagesPrompt) -> list[Json]:
    conversation = Conversation()
    for index, turn in enumerate(request.messages):
        parts: list[Part] = []
        for block in [TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content:
            match turn.role, block:
                case "assistant", TextBlock(text):
                    conversation.add_answer_text(text)
                case "assistant", ThinkingBlock(text):
                    conversation.add_reasoning(text)
                case "assistant", RedactedThinkingBlock():
                    pass
                case "assistant", ToolUseBlock(call_id, name, arguments):
                    conversation.add_call(call_id, name, _spaced_json(arguments))
                case "user", ToolResultBlock(call_id, content, is_error):
                    blocks = [TextBlock(content)] if isinstance(content, str) else content or []
                    result = list(map(_part, blocks))
                    conversation.add_result(call_id, [_FAILED, *result] if is_error else result)
                case "user" | "system", TextBlock() | ImageBlock() | DocumentBlock() as plain:
                    parts.append(_part(plain))
                case _:
                    problem = (
                        f"the role {turn.role} cannot have a block of type {block.__struct_config__.tag}"
                    )
                    raise bad_field(f"messages[{index}].content", problem)
        if parts:
            conversation.add_message(turn.role, parts)
    system = request.system
    if isinstance(system, list):
        system = "\n\n".join(block.text for block in system if not block.text.startswith(_BILLING_BLOCK))
    # Claude Code searches in a request of its own, and would take an answer from memory for the results.
    if hosted := ", ".join(tool.name or "" for tool in request.tools if tool.is_hosted):
        notice = f"This server cannot run these tools: {hosted}. If you need one, say so, and do not guess."
        system = f"{system}\n\n{notice}".lstrip()
    return with_system(system, conversation.messages())


def _spaced_json(value: Json) -> str:
    """With a space after each colon and comma, as models write a call. So the turn's cached tokens match."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def _part(block: PlainBlock | ToolReferenceBlock) -> Part:
    if isinstance(block, TextBlock):
        return block.text
    if isinstance(block, DocumentBlock):
        labels = {"Title": block.title, "Context": block.context}
        return "".join(f"{label}: {text}\n" for label, text in labels.items() if text) + block.source.data
    if isinstance(block, ToolReferenceBlock):
        return f"The tool {block.tool_name} is now available."
    source = block.source
    return image_part(
        source.url if isinstance(source, UrlSource) else f"data:{source.media_type};base64,{source.data}"
    )
