"""A model's chat template, rendered in a sandbox with the helpers that templates expect."""

import asyncio
import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fastdeploy_dp.checkpoint.answer_formats import (
    CALL_FORMATS,
    XML,
    XML_PARAMETER,
    XML_PARAMETER_END,
    CallFormat,
)
from fastdeploy_dp.checkpoint.model_spec import read_json
from fastdeploy_dp.checkpoint.template_fit import PROBE_TOOLS, Json, Messages, TemplateFit, find_fit
from fastdeploy_dp.errors import ConfigError

_PROBE_QUESTION = {"role": "user", "content": "Hello"}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _EmptyText(jinja2.Undefined):
    """Some templates add each description to a string, though a tool or a parameter need not have one."""

    def __radd__(self, text: str) -> str:  # type: ignore[override]
        return text


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """The model's templates by name. Most models have only `default`."""
    if (file := folder / "chat_template.jinja").exists():
        files = {"default": file, "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.exists()}
    source = config.get("chat_template") or read_json(folder / "chat_template.json", required=False).get(
        "chat_template"
    )
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source or ""}


class ChatTemplate:
    """The model's template, and its `tool_use` template for requests with tools if it has one.

    `source` replaces both. Raises ConfigError if a template does not compile.
    """

    def __init__(self, folder: Path, source: str | None = None) -> None:
        config = read_json(folder / "tokenizer_config.json", required=False)
        named = {**read_json(folder / "special_tokens_map.json", required=False), **config}
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            undefined=_EmptyText,
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        # Templates test these with `is not none`, which an undefined name would pass.
        environment.globals.update(tools=None, documents=None)
        try:
            sources = {"default": source} if source else _find_sources(folder, config)
            self.source = sources.get("default", "")
            self._tool_source = sources.get("tool_use", self.source)
            self._compiled = {
                text: environment.from_string(text) for text in {self.source, self._tool_source}
            }
        except (jinja2.TemplateError, TypeError, KeyError, UnicodeError) as error:
            which = "chat_template" if source else f"the chat template in {folder}"
            raise ConfigError(f"{which} does not compile: {error}; fix it") from None

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the template puts a request's tools in the prompt."""
        return "probe_name" in self._probe([_PROBE_QUESTION])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """Found by rendering a sample tool call. None if the template uses another format, or names none."""
        call = {
            "id": "call12345",
            "type": "function",
            "function": {"name": "probe_name", "arguments": {"a": 1}},
        }
        text = self._probe([_PROBE_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}])
        for form in CALL_FORMATS:
            arguments = f"{XML_PARAMETER.format('a')}1{XML_PARAMETER_END}" if form is XML else '{"a": 1}'
            if form.marker + form.opening + form.head("probe_name") + arguments in text:
                return form
        text += self._probe([_PROBE_QUESTION])
        return next((form for form in CALL_FORMATS if form.sign and form.sign in text), None)

    def _probe(self, messages: Messages) -> str:
        try:
            return self.render(messages, {"tools": PROBE_TOOLS})
        except ValueError:
            return ""

    @cached_property
    def fits(self) -> dict[bool, TemplateFit]:
        """By whether a request has tools. Read it first in a thread that runs no event loop."""

        def fit(tools: list[Json] | None) -> TemplateFit:
            async def prompt_length(messages: Messages) -> int:
                return len(self.render(messages, {"add_generation_prompt": True, "tools": tools}))

            return asyncio.run(find_fit(prompt_length))

        plain = fit(None)
        return {False: plain, True: fit(PROBE_TOOLS) if self.takes_tools else plain}

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Raises ValueError if there is no template or it does not accept the conversation."""
        source = self._tool_source if variables.get("tools") else self.source
        if not source:
            raise ValueError("this model has no chat template; use /v1/completions")
        if "developer" not in source:
            messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
        try:
            return self._compiled[source].render({**self.special_tokens, **variables, "messages": messages})
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ValueError(f"the model's chat template does not accept these messages: {error}") from None
