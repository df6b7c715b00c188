"""Works out which tool calls a request allows, and parses them out of the answer's text.

The parser's state lives in the API server, so a call that moves to another rank keeps its place and id.
"""

import re
from dataclasses import dataclass

from fastdeploy_dp.checkpoint.answer_formats import BARE, CallFormat
from fastdeploy_dp.gateway.api_error import bad_field
from fastdeploy_dp.gateway.protocols.output import ToolCallDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, Function, Tool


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
            "`auto`, the default, needs a chat template that writes tool calls as Qwen's or Llama 3's does. "
            "With this model, send `required` or name a function; or serve with --engine vllm"
        )
        raise bad_field("tool_choice", problem, "unsupported_parameter")
    form = form or BARE
    parallel = request.parallel_tool_calls and bool(form.marker) and not isinstance(choice, Tool)
    return ToolUse(form, functions, forced=choice != "auto", parallel=parallel)


class ToolCallParser:
    """Takes text that follows the request's grammar. The result does not depend on how it is divided."""

    def __init__(self, tools: ToolUse) -> None:
        self._names = {tools.form.head(f.name): f.name for f in tools.functions.values()}
        self._marker = tools.form.marker
        self._has_content = not tools.forced  # until the first call
        self._held = ""
        self._calls = 0
        self._depth: int | None = None  # of braces, while in a call's arguments
        self._in_string = self._escaped = False

    @property
    def has_called(self) -> bool:
        return self._calls > 0 and self._depth is None

    def read(self, text: str, *, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content and the pieces of calls that later text can no longer change."""
        content, calls = "", list[ToolCallDelta]()
        rest = self._held + text
        while True:
            if self._depth is not None and (end := self._scan_arguments(rest)):
                calls = calls or [ToolCallDelta(self._calls - 1, None)]
                calls[-1].arguments += rest[:end]
                rest = rest[end:]
            start, head = self._find_head(rest)
            if not head:
                break
            if self._has_content:
                content, self._has_content = rest[:start].rstrip(), False
            calls.append(ToolCallDelta(self._calls, self._names[head]))
            rest, self._calls, self._depth = rest[start + len(head) :], self._calls + 1, 0
        if self._has_content:
            # Spaces wait too: those before a call are not content.
            content = rest if last or not self._names else rest[:start].rstrip()
            start = len(content)
        self._held = rest[start:]
        return content, calls

    def _find_head(self, text: str) -> tuple[int, str | None]:
        """Where the next call may begin, or the text's length. Also its opening, once that is complete."""
        marker = self._marker
        starts = [found.start() for found in re.finditer(re.escape(marker[0]), text)] if marker else [0]
        for start in starts:
            for head in self._names:
                if head.startswith(text[start : start + len(head)]):
                    return start, head if len(text) - start >= len(head) else None
        if not marker:
            self._names = {}  # only the very start could have been a call
        return len(text), None

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the arguments, which are one JSON object."""
        assert self._depth is not None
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
                    self._depth = None
                    return length
        return len(text)
