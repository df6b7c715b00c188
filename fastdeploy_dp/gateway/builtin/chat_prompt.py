"""Turns a chat request's messages and tools into the text of a prompt."""

import json
import re
import secrets
from contextlib import suppress

import msgspec

from fastdeploy_dp.checkpoint.answer_formats import BARE, XML
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.template_fit import CALLS, SYSTEM_ROLES, Json, Messages, fit_messages
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import parse_json
from fastdeploy_dp.gateway.protocols.requests import ChatMessage, ChatRequest, ToolCall

# Marks a place in a message, to find it again in the prompt. No filter of a template changes digits.
_MARK = str(secrets.randbits(96))
_MARKED_PART = re.compile(rf"{_MARK}(\d+){_MARK}")


def render_chat(template: ChatTemplate, request: ChatRequest) -> str:
    """Raises ApiError."""
    opens_answer = request.add_generation_prompt is not False and not request.continue_final_message
    variables = {"add_generation_prompt": opens_answer, **request.chat_template_kwargs}
    if request.reasoning_effort:
        variables["reasoning_effort"] = request.reasoning_effort
        variables.setdefault("enable_thinking", request.reasoning_effort != "none")  # Qwen 3 knows only this
    messages = [_plain_message(message, index) for index, message in enumerate(request.messages)]
    tools = [] if request.tool_choice == "none" else msgspec.to_builtins(request.tools)
    for tool in tools:  # some templates insist on them
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
    kinds = template.fits[bool(tools)].rewritten
    if not template.takes_tools:
        messages, kinds = _with_tools_as_text(messages, tools), (*kinds, CALLS)
    elif tools:
        variables["tools"] = tools
    form = template.call_format or BARE
    messages = fit_messages(messages, kinds, BARE if form is XML else form)
    try:
        _check_nothing_dropped(template, messages, variables)
        if request.continue_final_message:
            _check_continuation(request)
            return _render_unfinished(template, messages, variables)
        return template.render(messages, variables)
    except ValueError as error:
        raise bad_field("messages", str(error)) from None


def continued_text(request: ChatRequest) -> str:
    """The text of the final message if the answer continues that, or else an empty string."""
    if not request.continue_final_message:
        return ""
    return str(_plain_message(request.messages[-1], len(request.messages) - 1)["content"])


def _check_continuation(request: ChatRequest) -> None:
    if request.add_generation_prompt:
        raise bad_field("continue_final_message", "contradicts add_generation_prompt: true; drop one of them")
    if request.messages[-1].tool_calls:
        raise bad_field("continue_final_message", "cannot continue tool calls; send their results instead")


def _render_unfinished(template: ChatTemplate, messages: list[Json], variables: Json) -> str:
    """The prompt up to the end of the final message's text, without what the template closes it with."""
    final = {**messages[-1], "content": messages[-1]["content"] + _MARK}
    text, found, _ = template.render([*messages[:-1], final], variables).rpartition(_MARK)
    if not found:
        raise ValueError("the model's chat template leaves out the final message, so it cannot be continued")
    return text.replace(_MARK, "")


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
    plain["reasoning"] = plain["reasoning_content"] = message.reasoning or message.reasoning_content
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


def _check_nothing_dropped(template: ChatTemplate, messages: Messages, variables: Json) -> None:
    """Raises ValueError. We render marks in place of the texts, which a template may trim or escape."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return  # the commonest request is spared a second rendering
    roles: list[str] = []  # for each mark, that of its message

    def mark(role: str) -> str:
        roles.append(role)
        return f"{_MARK}{len(roles) - 1}{_MARK}"

    marked = [dict(message) for message in messages]
    for message in marked:
        role = message["role"]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**c, "function": {**c["function"], "name": mark(role)}} for c in calls]
        elif message["content"] or role == "tool":
            message["content"] = mark(role)
    try:
        found = set(map(int, _MARKED_PART.findall(template.render(marked, variables))))
    except ValueError:
        return  # if it refuses the real messages too, the client gets that error
    if role := next((role for number, role in enumerate(roles) if number not in found), None):
        raise ValueError(
            f"the model's chat template leaves out a message of the {role}; remove it, or use /v1/completions"
        )


def _with_tools_as_text(messages: Messages, tools: list[Json]) -> Messages:
    """For a template that would leave them out."""
    if not tools:
        return messages
    lines = [
        "These functions can be called:",
        *(json.dumps(t["function"], ensure_ascii=False) for t in tools),
    ]
    lines.append(f"To call one, answer {BARE.write('NAME', '{...}')}")
    if messages[0]["role"] in SYSTEM_ROLES:
        lines.insert(0, messages.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *messages]
