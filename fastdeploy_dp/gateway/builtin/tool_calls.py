"""Works out which tool calls a request allows, and parses them out of the answer's text.

The parser's state lives in the API server, so a call that moves to another rank keeps its place and id.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from fastdeploy_dp.checkpoint.answer_formats import BARE, XML, XML_PARAMETER, XML_PARAMETER_END, CallFormat
from fastdeploy_dp.gateway.api_error import bad_field
from fastdeploy_dp.gateway.protocols.output import ToolCallDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, Function, Tool

_PLAIN_STRING_KEYS = {"type", "enum", "title", "description", "default"}
_STRING_OR_NULL = (["string", "null"], [{"type": "string"}, {"type": "null"}])
_PARAMETER = re.compile(XML_PARAMETER.format("(.*?)"))


@dataclass(frozen=True)
class ToolUse:
    form: CallFormat
    functions: dict[int, Function]  # that may be called, by their place in `tools`
    forced: bool
    parallel: bool


def tool_use(request: ChatRequest, form: CallFormat | None) -> ToolUse | None:
    """None if the answer is to hold no call. Raises ApiError."""
    choice, functions = request.tool_choice, dict(enumerate(tool.function for tool in request.tools))
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if len({function.name for function in functions.values()}) < len(functions):
        raise bad_field("tools", "two functions have the same name; rename one")
    if isinstance(choice, Tool):
        functions = {index: f for index, f in functions.items() if f.name == choice.function.name}
    if not functions:
        raise bad_field("tool_choice", "asks for a function that is not in tools; add it there")
    if choice == "auto" and not form:
        problem = (
            "`auto`, the default, needs a chat template that writes tool calls in a format that we know. "
            "With this model, send `required` or name a function; or serve with --engine vllm"
        )
        raise bad_field("tool_choice", problem, "unsupported_parameter")
    form = form or BARE
    parallel = request.parallel_tool_calls and bool(form.separator) and not isinstance(choice, Tool)
    return ToolUse(form, functions, forced=choice != "auto", parallel=parallel)


def is_bare_string(function: Function, name: str) -> bool:
    """Whether the XML format has this argument without quotes. Only JSON can be held to a schema."""
    parameters = function.parameters or {}
    match parameters:
        case {"properties": {**properties}} if name in properties:
            schema = properties[name]
        case _:
            return True
    if not isinstance(schema, dict):
        return False
    if function.strict:
        return schema.get("type") == "string" and schema.keys() <= _PLAIN_STRING_KEYS
    types = schema.get("type") or schema.get("anyOf")
    return types == "string" or (types in _STRING_OR_NULL and name not in required_names(parameters))


def required_names(parameters: dict[str, Any]) -> list[Any]:
    return names if isinstance(names := parameters.get("required"), list) else []


class ToolCallParser:
    """Takes text that follows the request's grammar. The result does not depend on how it is divided."""

    def __init__(self, tools: ToolUse) -> None:
        self._form, self._functions = tools.form, tools.functions.values()
        self._expect(*(marker + tools.form.opening for marker in tools.form.markers))
        self._has_content = not tools.forced  # until the first call
        self._held = ""
        self._calls = 0
        self._arguments: _JsonArguments | _XmlArguments | None = None  # of the call that is being read

    def _expect(self, *before_call: str) -> None:
        self._names = {text + self._form.head(f.name): f for text in before_call for f in self._functions}

    @property
    def has_called(self) -> bool:
        return self._calls > 0 and not self._arguments

    def read(self, text: str, *, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content and the pieces of calls that later text can no longer change."""
        content, calls = "", list[ToolCallDelta]()
        rest = self._held + text
        while True:
            if self._arguments:
                arguments, rest, is_whole = self._arguments.read(rest)
                if arguments:
                    calls = calls or [ToolCallDelta(self._calls - 1, None)]
                    calls[-1].arguments += arguments
                if not is_whole:
                    start = 0
                    break
                self._arguments = None
            start, head = self._find_head(rest)
            if not head:
                break
            if self._has_content:
                content, self._has_content = rest[:start].rstrip(), False
            function = self._names[head]
            calls.append(ToolCallDelta(self._calls, function.name))
            rest, self._calls = rest[start + len(head) :], self._calls + 1
            if self._calls == 1:
                self._expect(self._form.separator.lstrip("\n"))
            self._arguments = _XmlArguments(function) if self._form is XML else _JsonArguments()
        if self._has_content:
            # Spaces wait too: those before a call are not content.
            content = rest if last or not self._names else rest[:start].rstrip()
            start = len(content)
        self._held = rest[start:]
        return content, calls

    def _find_head(self, text: str) -> tuple[int, str | None]:
        """Where the next call may begin, or the text's length. Also its opening, once that is complete."""
        marker, first = self._form.marker, next(iter(self._names), "")[:1]
        starts = [found.start() for found in re.finditer(re.escape(first), text)] if marker else [0]
        for start in starts:
            for head in self._names:
                if head.startswith(text[start : start + len(head)]):
                    return start, head if len(text) - start >= len(head) else None
        if not marker:
            self._names = {}  # only the very start could have been a call
        return len(text), None


class _JsonArguments:
    def __init__(self) -> None:
        self._depth = 0  # of braces
        self._in_string = self._escaped = False

    def read(self, text: str) -> tuple[str, str, bool]:
        """Returns more of the arguments as JSON, the text that is left, and whether they have ended."""
        for length, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return text[:length], text[length:], True
        return text, "", False


class _XmlArguments:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._separator = "{"
        self._quote: str | None = None  # around the value that is being read; empty if that is JSON already

    def read(self, text: str) -> tuple[str, str, bool]:
        written, end = "", XML_PARAMETER_END
        while True:
            if self._quote is None:
                if text.startswith("</"):
                    return written + ("{}" if self._separator == "{" else "}"), text, True
                if not (found := _PARAMETER.match(text)):
                    return written, text, False
                self._quote = '"' if is_bare_string(self._function, found[1]) else ""
                written += f"{self._separator}{json.dumps(found[1], ensure_ascii=False)}: {self._quote}"
                self._separator, text = ", ", text[found.end() :]
            value, ended, text = text.partition(end)
            if not ended:  # the value's last characters may be the start of its end
                held = next(n for n in range(len(end), -1, -1) if value.endswith(end[:n]))
                value, text = value[: len(value) - held], end[:held]
            written += json.dumps(value, ensure_ascii=False)[1:-1] if self._quote else value
            if not ended:
                return written, text, False
            written, self._quote = written + self._quote, None
