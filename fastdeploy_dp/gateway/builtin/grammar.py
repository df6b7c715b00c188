"""The grammar, in llguidance's Lark syntax, that holds an answer to a response format or to tools.

Each new grammar is compiled in a separate process first, so that a bad one cannot hang or crash a rank.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any

import msgspec

from fastdeploy_dp.checkpoint.answer_formats import (
    BARE,
    CLOSING_TAG,
    OPENING_TAG,
    SPACES,
    XML,
    XML_PARAMETER,
    XML_PARAMETER_END,
)
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.builtin.grammar_check import CheckResult
from fastdeploy_dp.gateway.builtin.reasoning import Phase
from fastdeploy_dp.gateway.builtin.tool_calls import ToolUse, is_bare_string, required_names
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.gateway.protocols.requests import Function, ResponseFormat
from fastdeploy_dp.procs.interpreter import python_command

MAX_GRAMMAR_BYTES = 256 << 10
BYTES_PER_TOOL = 2 << 10  # on top of that
# With forcing, llguidance looks ahead while only one continuation is possible, which may be for ever.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Given the choice, a small model can write spaces until it reaches max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_MAX_SPACES = 4  # on each side of the reasoning
_PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}

CACHED_RESULTS = 4096
CACHED_CHARACTERS = 16 << 20  # of replacement grammars
TIMEOUT = 30.0
_LIMITS = {
    -signal.SIGPROF: CheckResult("it takes too long to compile"),
    -signal.SIGSEGV: CheckResult("it nests too deeply"),
    -signal.SIGABRT: CheckResult("it takes too much memory"),
}


def grammar_for(
    response_format: ResponseFormat, tools: ToolUse | None, reasoning: Phase | None = None
) -> str | None:
    """None if any text will do. With `reasoning`, it applies after the think block. Raises ApiError."""
    answer = _answer(response_format)
    if not (tools or answer):
        return None
    start, reserved = _start(reasoning)
    body = _with_calls(tools, answer, reserved) if tools else ["body: answer", f"answer: {answer}"]
    grammar = "\n".join([_OPTIONS, *start, *body])
    limit = MAX_GRAMMAR_BYTES + BYTES_PER_TOOL * len(tools.functions if tools else ())
    if len(grammar.encode()) > limit:
        problem = f"the schemas are over {limit} bytes; send fewer or smaller ones"
        raise bad_field("tools" if tools else "response_format", problem, "invalid_schema")
    return grammar


def _strict_tools_grammar(chat: dict[str, Any]) -> str | None:
    """One that compiles only if each strict tool of this chat request can be enforced. Raises ApiError."""
    tools = chat.get("tools") if chat.get("tool_choice") != "none" else None
    functions = {}
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        match tool:
            case {"function": {"strict": True, "parameters": dict(schema)}}:
                functions[index] = Function(str(index), parameters=schema, strict=True)
    use = ToolUse(BARE, functions, forced=True, parallel=False)
    return grammar_for(ResponseFormat(), use) if functions else None


def _refusal(grammar: str, result: CheckResult) -> ApiError:
    """The error for a grammar that failed its check, which names the request's field."""
    if result.rule.startswith("arguments_"):
        field = f"tools[{result.rule.split('_')[1]}].function.parameters"
    else:
        field = "tools" if "\ncall: " in grammar and not result.rule else "response_format"
    if result.place:
        remedy = "mend it, or send strict: false to have it ignored"
        problem = f"`{result.place}` cannot be enforced: {result.problem}; {remedy}"
    else:
        problem = f"the schema cannot be enforced: {result.problem}; mend or simplify it"
    return bad_field(field, problem, "invalid_schema")


def _answer(response_format: ResponseFormat) -> str | None:
    if response_format.type == "text":
        return None
    given = response_format.json_schema
    schema = response_format.schema if given is None or given.schema is None else given.schema
    if schema is None and response_format.type == "json_schema":
        raise bad_field("response_format.json_schema.schema", "is required")
    return _json(
        {"type": "object"} if schema is None else schema, lenient=bool(given and given.strict is False)
    )


def _start(reasoning: Phase | None) -> tuple[list[str], list[str]]:
    """The rules for what precedes `body`, and the terminals that free text in `body` must not begin with.

    llguidance's lexer is greedy, so free text would otherwise swallow what these rules are meant to match.
    """
    if reasoning in (None, Phase.CONTENT):
        return ["start: body"], []
    opening, closing = _quote(OPENING_TAG), _quote(CLOSING_TAG)
    spaces = [f"SPACE: {' | '.join(map(_quote, SPACES))}", f"GAP: SPACE{{1,{_MAX_SPACES}}}"]
    if reasoning is Phase.REASONING:
        return ["start: thought GAP? body", f"thought[lazy]: {_ANY_TEXT} {closing}", *spaces], ["SPACE"]
    thought = f"thought[lazy]: {opening} {_ANY_TEXT} {closing}"
    return ["start: GAP? (thought GAP?)? body", thought, *spaces], ["SPACE", opening]


def _free_text(reserved: list[str]) -> str:
    return f"TEXT: {_ANY_TEXT}" + (f" & ~(({' | '.join(reserved)}) {_ANY_TEXT})" if reserved else "")


def _with_calls(tools: ToolUse, answer: str | None, reserved: list[str]) -> list[str]:
    form = tools.form
    heads = {n: _quote(form.head(function.name)) for n, function in tools.functions.items()}
    calls = " | ".join(f"{head} arguments_{n}" for n, head in heads.items())
    # Models differ in the blank lines between their calls, and after the last.
    separator = form.separator.lstrip("\n")
    lines = "/\\n{1,3}/" if separator != form.separator else ""
    more = f"({lines} {_literal(separator)} call)*" if tools.parallel else ""
    # The marker is not part of this rule, since free text ends there.
    rule = f"calls: {_literal(form.opening)} call {more} {_literal(form.closing)} {lines and f'{lines}?'}"
    marker = form.marker and f"({' | '.join(map(_quote, form.markers))})"
    if tools.forced:
        body = [f"body: {marker} calls"]
    elif answer and not marker:
        problem = "this model's calls cannot be told from JSON answers; leave out tools or response_format"
        raise bad_field("response_format", problem, "unsupported_parameter")
    elif answer:
        body = [f"body: answer | {marker} calls", f"answer: {answer}"]
    elif marker:
        body = ["body: TEXT | lead calls", f"lead[lazy]: TEXT {marker}", _free_text(reserved)]
    else:
        body = ["body: TEXT | calls", _free_text([*reserved, *heads.values()])]
    if form is XML:
        arguments = [rule for n, function in tools.functions.items() for rule in _xml_arguments(n, function)]
        arguments.append(f"string[lazy]: {_ANY_TEXT} {_quote(XML_PARAMETER_END)}")
    else:
        arguments = [f"arguments_{n}: {_arguments(n, function)}" for n, function in tools.functions.items()]
    return [*body, rule, f"call: ({calls}) {_literal(form.tail)}", *arguments]


def _arguments(index: int, function: Function) -> str:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object" and function.strict:
        raise bad_field(f"tools[{index}].function.parameters", "must describe an object", "invalid_schema")
    schema["type"] = "object"  # arguments always are one, though some clients write "dict" or "OBJECT"
    properties, required = schema.get("properties"), schema.get("required") or []
    plain = (
        schema.keys() <= _PLAIN_OBJECT_KEYS and isinstance(properties, dict) and isinstance(required, list)
    )
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        schema["additionalProperties"] = False  # a function would choke on arguments that it does not name
    return _json(schema, lenient=not function.strict)


def _xml_arguments(index: int, function: Function) -> list[str]:
    """The parameters in the schema's order. Each one in JSON has a rule of its own, for the checker."""
    schema, end = function.parameters or {"properties": {}}, _quote(XML_PARAMETER_END)
    properties, required = schema.get("properties"), required_names(schema)
    is_plain = schema.keys() <= {*_PLAIN_OBJECT_KEYS, "additionalProperties", "definitions"}
    if function.strict and not (
        is_plain and isinstance(properties, dict) and all(map(list(properties).count, required))
    ):
        problem = "this model's calls can be held only to an object with named properties; send strict: false"
        raise bad_field(f"tools[{index}].function.parameters", problem, "invalid_schema")
    if not isinstance(properties, dict):
        return [f'arguments_{index}: ("<parameter=" /[\\w.-]+/ ">\\n" string)*']
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    elements, rules = [], []
    for number, (name, given) in enumerate(properties.items()):
        own = given if isinstance(given, dict) else {}
        if not is_bare_string(function, name):
            rules.append(
                f"arguments_{index}_{number}: {_json(definitions | own, lenient=not function.strict)}"
            )
            value = f"arguments_{index}_{number} {end}"
        elif isinstance(own.get("enum"), list) and (words := [w for w in own["enum"] if isinstance(w, str)]):
            value = f"({' | '.join(_quote(word + XML_PARAMETER_END) for word in words)})"
        else:
            value = "string"
        elements.append(f"({_quote(XML_PARAMETER.format(name))} {value}){'' if name in required else '?'}")
    return [f"arguments_{index}: {' '.join(elements) or _quote('')}", *rules]


def _json(schema: dict[str, Any], *, lenient: bool) -> str:
    return "%json " + _quote({**schema, "x-guidance": {**_LAYOUT, "lenient": lenient}})


def _quote(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _literal(text: str) -> str:
    return text and _quote(text)


class _CheckProcess:
    """The process ends by itself when this one does, since that closes its input."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT)
        command, env = python_command("fastdeploy_dp.gateway.builtin.grammar_check", os.environ)
        with theirs:
            self._process = subprocess.Popen(
                command, env=env, stdin=theirs.fileno(), stderr=subprocess.DEVNULL
            )

    def ask(self, grammar: str) -> CheckResult | None:
        """None if the process has ended or hangs."""
        with suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as answers:
            self._socket.sendall(json.dumps(grammar).encode() + b"\n")
            return msgspec.json.decode(answers.readline(), type=CheckResult)
        return None

    def close(self) -> int:
        self._socket.close()
        self._process.kill()  # one that is dying already keeps its own exit status
        return self._process.wait()


class GrammarChecker:
    def __init__(self) -> None:
        self._results: dict[bytes, CheckResult] = {}
        self._cached_characters = 0
        self._thread = ThreadPoolExecutor(1, "grammar-check")  # its queue is bounded by --max-concurrency
        self._process_handle: _CheckProcess | None = None

    async def check(self, grammar: str) -> str:
        """The grammar, less the keywords of lenient schemas that cannot be enforced. Raises ApiError."""
        name = blake2b(grammar.encode(), digest_size=16).digest()
        result = self._results.get(name)
        if result is None:
            with suppress(asyncio.TimeoutError, OSError):
                checking = asyncio.wrap_future(self._thread.submit(self._check_in_process, name, grammar))
                result = await asyncio.wait_for(checking, TIMEOUT)
        if result is None:
            raise ApiError(503, "the schema could not be checked just now; retry shortly")
        if result.problem:
            raise _refusal(grammar, result)
        return result.replacement or grammar

    def _check_in_process(self, name: bytes, grammar: str) -> CheckResult | None:
        if name in self._results:
            return self._results[name]
        for _ in range(2):  # the process may have been killed while it was idle
            self._process_handle = self._process_handle or _CheckProcess()
            if (result := self._process_handle.ask(grammar)) is None:
                result, self._process_handle = _LIMITS.get(self._process_handle.close()), None
            if result is not None:
                self._cache(name, result)
                return result
        return None

    def _cache(self, name: bytes, result: CheckResult) -> None:
        self._results[name] = result
        self._cached_characters += len(result.replacement)
        while len(self._results) > CACHED_RESULTS or self._cached_characters > CACHED_CHARACTERS:
            oldest = self._results.pop(next(iter(self._results)))
            self._cached_characters -= len(oldest.replacement)


@cache
def shared_checker() -> GrammarChecker:
    """One for the whole API server. A grammar's result does not depend on the model."""
    return GrammarChecker()


async def check_strict_tools(request: ModelRequest) -> None:
    """An external engine's chat would skip a keyword that no grammar can enforce. Raises ApiError."""
    if grammar := await request.compute(_strict_tools_grammar, request.fields):
        await shared_checker().check(grammar)
