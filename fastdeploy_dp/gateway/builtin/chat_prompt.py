"""Turns a chat request's messages and tools into the text of a prompt."""

import json
from contextlib import suppress
from typing import Any

import msgspec

from fastdeploy_dp.checkpoint.call_format import BARE
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import parse_json
from fastdeploy_dp.gateway.protocols.requests import ChatMessage, ChatRequest, ToolCall

Json = dict[str, Any]


def render_chat(template: ChatTemplate, request: ChatRequest) -> str:
    """Raises ApiError."""
    variables = {"add_generation_prompt": request.add_generation_prompt, **request.chat_template_kwargs}
    if request.reasoning_effort:
        variables["reasoning_effort"] = request.reasoning_effort
    messages = [_plain_message(message, index) for index, message in enumerate(request.messages)]
    tools = [] if request.tool_choice == "none" else msgspec.to_builtins(request.tools)
    for tool in tools:  # some templates insist on them
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
    if not template.takes_tools:
        messages = _spell_out_tools(messages, tools)
    elif tools:
        variables["tools"] = tools
    try:
        return template.render(messages, variables)
    except ValueError as error:
        raise bad_field("messages", str(error)) from None


def _plain_message(message: ChatMessage, index: int) -> Json:
    field, content = f"messages[{index}].content", message.content
    if isinstance(content, list):
        for part in content:
            if part.type != "text":
                problem = (
                    f"the built-in engine takes only text, not {part.type!r:.40}; "
                    "serve a model for that with --engine vllm, fastdeploy or llama"
                )
                raise bad_field(field, problem, "unsupported_parameter")
            if part.text is None:
                raise bad_field(field, "has a text part without `text`")
        content = "\n".join(part.text or "" for part in content)
    if content is None and message.role != "assistant":
        raise bad_field(field, "is required")
    calls = [_plain_call(call) for call in message.tool_calls or ()]
    plain = {**msgspec.structs.asdict(message), "content": content or "", "tool_calls": calls or None}
    return {name: value for name, value in plain.items() if value is not None}


def _plain_call(call: ToolCall) -> Json:
    """Clients send the arguments as JSON text, and templates want an object."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ApiError):  # a call that was cut short stays as it is
            arguments = parse_json(arguments.encode())
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _spell_out_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that would leave out the tools and the earlier calls."""
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", ())]
        calls = [BARE.write(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    if not tools:
        return messages
    lines = [
        "These functions can be called:",
        *(json.dumps(t["function"], ensure_ascii=False) for t in tools),
    ]
    lines.append(f"To call one, answer {BARE.write('NAME', '{...}')}")
    if messages[0]["role"] in ("system", "developer"):
        lines.insert(0, messages.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *messages]
