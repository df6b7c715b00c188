"""The parts of a chat request that both APIs build in the same way."""

import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from fastdeploy_dp.checkpoint.template_fit import LATE_SYSTEM, TURNS, fit_messages
from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.protocols.requests import NOT_OFFERED, convert

Json = dict[str, Any]
R = TypeVar("R", bound=msgspec.Struct)

# Fields that mean the same in a chat request. Most are extensions, which the engine honours or refuses.
_PASSED_ON = {
    *"""model temperature top_p top_k min_p seed stop presence_penalty frequency_penalty repetition_penalty
    logit_bias min_tokens ignore_eos cache_salt priority stop_token_ids include_stop_str_in_output
    skip_special_tokens include_reasoning""".split(),  # noqa: SIM905
    *NOT_OFFERED.keys()
    - {"tools", "tool_choice", "reasoning", "thinking", "max_output_tokens", "stop_sequences"},
}
# Chat's fields that both APIs lack, or spell in another way.
_ONLY_IN_CHAT = ("response_format", "max_completion_tokens", "reasoning_effort", "logprobs")
_UNKNOWN_KIND = re.compile(r"Invalid (?:enum )?value (.+)")


class NotCovered(ApiError):
    """The request may be valid, but chat cannot express it."""

    def __init__(self, param: str, what: str = "this field") -> None:
        message = (
            f"{param}: {what} cannot be translated to a chat request; leave it out, "
            "or serve an engine that offers it with --no-translate-apis, which gives up failover for this API"
        )
        super().__init__(400, message, param, "unsupported_parameter")


def read_fields(fields: Json, kind: type[R], not_covered: Iterable[str]) -> R:
    """Raises NotCovered for any of those fields, and for a tool, item or block of an unknown `type`."""
    for name in filter(fields.get, not_covered):
        raise NotCovered(name)
    for name in filter(fields.get, _ONLY_IN_CHAT):
        raise bad_field(name, "belongs to /v1/chat/completions; use this API's own field instead")
    try:
        return convert(fields, kind)
    except ApiError as error:
        unknown = _UNKNOWN_KIND.search(str(error))
        if unknown and error.param and error.param.endswith(".type"):
            raise NotCovered(error.param, unknown[1]) from None
        raise


def common_fields(fields: Json, max_tokens: int | None, *, stream: bool, thinks: bool | None) -> Json:
    """`thinks` is None if the model's template is to decide whether it reasons."""
    chat = {name: value for name, value in fields.items() if name in _PASSED_ON}
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise bad_field("chat_template_kwargs", "expected an object")
    if thinks is not None:
        variables = {"enable_thinking": thinks} | variables
    return chat | without_none(
        max_tokens=max_tokens,
        chat_template_kwargs=variables or None,
        service_tier=tier if (tier := fields.get("service_tier")) in ("flex", "priority") else None,
        stream=stream,
        stream_options={"include_usage": True} if stream else None,
    )


def without_none(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def tool_fields(functions: list[Json], choice: str, only: str | None, *, parallel: bool) -> Json:
    """`choice` is none, auto or required. `only` names the one function that must be called."""
    if only is not None:
        # Not chat's own form of a named choice, which llama-server takes for `auto`.
        functions, choice, parallel = [f for f in functions if f["name"] == only], "required", False
    if not functions:
        if choice == "required":
            raise bad_field("tool_choice", "asks for a tool that is not in tools; add it there")
        return {}
    tools = [{"type": "function", "function": function} for function in functions]
    return {"tools": tools, "tool_choice": choice} | ({} if parallel else {"parallel_tool_calls": False})


def schema_format(schema: Json, name: str, strict: bool | None) -> Json:
    return {"type": "json_schema", "json_schema": without_none(name=name, schema=schema, strict=strict)}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


Part = str | Json  # text, or an `image_part`


class Conversation:
    """Collects chat messages from the pieces in which both APIs give a conversation."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._result_images: list[Part] = []

    def add_message(self, role: str, parts: list[Part]) -> None:
        """A message of the system or the user."""
        self._close_results()
        content: str | list[Json]
        if all(isinstance(part, str) for part in parts):
            content = _text_of(parts)
        else:
            content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        self._messages.append({"role": role, "content": content})

    def add_reasoning(self, text: str) -> None:
        self._answer().setdefault("reasoning_content", []).append(text)

    def add_answer_text(self, text: str) -> None:
        self._answer()["content"].append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments or "{}"}}
        self._answer().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _text_of(parts)})
        self._result_images += [part for part in parts if not isinstance(part, str)]

    def messages(self) -> list[Json]:
        self._close_results()
        return [_joined(each) if each["role"] == "assistant" else each for each in self._messages]

    def _answer(self) -> Json:
        """The assistant's pieces in a row make one message."""
        self._close_results()
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]

    def _close_results(self) -> None:
        """A tool's message holds only text, so the images of a run of results follow it, as the user's."""
        if images := self._result_images:
            self._result_images = []
            self.add_message("user", images)


def _text_of(parts: list[Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _joined(answer: Json) -> Json:
    return answer | {
        name: "".join(answer[name]) for name in ("content", "reasoning_content") if name in answer
    }


def with_system(text: str | None, messages: list[Json]) -> list[Json]:
    """One system message, of `text` and the leading ones, and then turns.

    This holds whatever the template takes: some that take a later system message move it to the prompt's
    start, so that nothing after that stays cached.
    """
    first = [{"role": "system", "content": text}] if text else []
    return fit_messages([*first, *messages], (LATE_SYSTEM, TURNS))
