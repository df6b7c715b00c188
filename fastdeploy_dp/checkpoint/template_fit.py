"""Fits a chat's messages to a template that refuses or drops some kinds of message.

Each kind has a probe, which shows at the start whether the template takes it, and a rewrite for when it does
not. A rewrite loses no text, and gives earlier turns the same form in every request, so they stay cached.
"""

import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from functools import partial
from hashlib import blake2b
from itertools import groupby, pairwise, zip_longest
from typing import Any, NamedTuple

from fastdeploy_dp.checkpoint.answer_formats import BARE, CallFormat

Json = dict[str, Any]
Messages = list[Json]
SYSTEM_ROLES = ("system", "developer")
_DROPPED = "the text does not reach the prompt"


def _joined(first: Json, *later: Json) -> Json:
    """The first message, with the content of the others added to its own."""
    contents = [message.get("content") or "" for message in (first, *later)]
    if all(isinstance(each, str) for each in contents):
        return first | {"content": "\n\n".join(filter(None, contents))}
    lists = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return first | {"content": [part for parts in lists for part in parts]}


def _with_results(messages: Messages) -> Iterator[tuple[Json, Messages]]:
    """Each message that is not a tool's, with the results that follow it."""
    starts = [n for n, message in enumerate(messages) if n == 0 or message["role"] != "tool"]
    return ((messages[start], messages[start + 1 : end]) for start, end in pairwise([*starts, len(messages)]))


def _add_reasoning(messages: Messages) -> Iterator[Json]:
    return ({"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages)


def _join_turns(messages: Messages) -> Iterator[Json]:
    for role, run in groupby(messages, lambda m: None if m.get("tool_calls") else m["role"]):
        turns = list(run)
        yield from [_joined(*turns)] if role in ("user", "assistant") and turns[1:] else turns


def _system_as_user(messages: Messages) -> Iterator[Json]:
    return (m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in messages)


def _calls_as_text(messages: Messages, form: CallFormat = BARE) -> Iterator[Json]:
    for message in messages:
        texts = []
        for call in message.get("tool_calls") or ():
            given = call["function"]["arguments"]
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            texts.append({"content": form.write(call["function"]["name"], arguments)})
        others = {name: value for name, value in message.items() if name != "tool_calls"}
        yield _joined(others, *texts) if texts else message


def _results_as_user(messages: Messages) -> Iterator[Json]:
    return (_joined(_say("user", "Tool result:"), m) if m["role"] == "tool" else m for m in messages)


def _answer_results(messages: Messages) -> Iterator[Json]:
    for earlier, message in pairwise([{"role": None}, *messages]):
        if (earlier["role"], message["role"]) == ("tool", "user"):
            yield _say("assistant", "I have the result.")
        yield message


def _shorten_ids(messages: Messages) -> Iterator[Json]:
    def short(given: object) -> str:
        """Mistral's templates want nine letters or digits."""
        text = str(given)
        return text if len(text) == 9 and text.isalnum() else blake2b(text.encode()).hexdigest()[:9]

    for message in messages:
        if calls := message.get("tool_calls"):
            yield message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
        elif message["role"] == "tool":
            yield message | {"tool_call_id": short(message.get("tool_call_id"))}
        else:
            yield message


def _one_call_a_turn(messages: Messages) -> Iterator[Json]:
    for message, results in _with_results(messages):
        calls = message.get("tool_calls") or []
        order = {call.get("id"): number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        turns = [message | {"tool_calls": calls[:1]} if calls else message]
        turns += (_say("assistant", "", tool_calls=[call]) for call in calls[1:])
        yield from (each for pair in zip_longest(turns, results) for each in pair if each)


def _move_text_to_result(messages: Messages) -> Iterator[Json]:
    """Not to a turn of its own, from which the model would learn to stop before it has made its call."""
    for message, results in _with_results(messages):
        if message.get("tool_calls") and message.get("content") and results:
            note = results[0] | {"content": "Before this call, you wrote:"}
            results[0] = _joined(note, message, {"content": "The result:"}, results[0])
            message = message | {"content": ""}
        yield from (message, *results)


def _join_late_system(messages: Messages) -> Iterator[Json]:
    """One system message leads. A later one joins the message before it, or else begins the user's turn.

    After a tool's result it gets no turn of its own, because many templates drop all reasoning before a
    user's turn.
    """
    runs: list[tuple[str, Messages]] = []
    for message in messages:
        role = message["role"]
        is_system = role in SYSTEM_ROLES
        awaits_user = runs and runs[-1][0] == "user" and runs[-1][1][0]["role"] in SYSTEM_ROLES
        if (runs and is_system and runs[-1][0] != "assistant") or (awaits_user and role == "user"):
            runs[-1][1].append(message)
        else:
            runs.append(("user" if runs and is_system else role, [message]))
    return (_joined(*run) | {"role": role} if run[1:] or role == "user" else run[0] for role, run in runs)


def _say(role: str, content: str = "Hello", **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


def _round(*paths: str, said: str = "", result: str = "Hello", prefix: str = "call0000") -> Messages:
    """A question, a call for each path, and their results."""
    functions = [{"name": "probe_name", "arguments": {"path": path}} for path in paths]
    calls = [{"id": f"{prefix}{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    results = [_say("tool", result, tool_call_id=call["id"]) for call in calls]
    return [_say("user"), _say("assistant", said, tool_calls=calls), *results]


class _Kind(NamedTuple):
    probe: Callable[[str], Messages]  # a conversation that has the given text in a message of this kind
    rewrite: Callable[[Messages], Iterable[Json]]


TURNS, CALLS, LATE_SYSTEM = "two turns of one role in a row", "tool calls", "a later system message"
# A probe or a rewrite may rely on the kinds above it. So they are probed downwards, and rewritten upwards.
_KINDS = {
    "an earlier answer without reasoning": _Kind(
        lambda text: [_say("user"), _say("assistant", text), _say("user")], _add_reasoning
    ),
    TURNS: _Kind(lambda text: [_say("user", text), _say("user")], _join_turns),
    "a system message": _Kind(lambda text: [_say("system", text), _say("user")], _system_as_user),
    "tool results": _Kind(lambda text: _round("a", result=text), _results_as_user),
    CALLS: _Kind(_round, _calls_as_text),
    "a user's turn after a result": _Kind(lambda text: [*_round("a"), _say("user", text)], _answer_results),
    "long call ids": _Kind(lambda text: _round(text, prefix="call_" + "0" * 23), _shorten_ids),
    "several calls in one turn": _Kind(lambda text: _round("a", text), _one_call_a_turn),
    "text beside a call": _Kind(
        lambda text: [*_round("a", said=text), _say("assistant"), _say("user")], _move_text_to_result
    ),
    "a system message before calls": _Kind(
        lambda text: [_say("system", text), *_round("a")],
        lambda messages: (
            _system_as_user(messages) if any(m["role"] == "tool" for m in messages) else messages
        ),
    ),
    LATE_SYSTEM: _Kind(
        lambda text: [*map(_say, ["system", "user", "assistant"]), _say("system", text), _say("user")],
        _join_late_system,
    ),
}
_PROBE_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "Which"}}}
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_name", "description": "Looks", "parameters": _PROBE_SCHEMA},
    }
]


def fit_messages(messages: Messages, kinds: Collection[str], form: CallFormat = BARE) -> Messages:
    """Rewrites the messages of these kinds. A call that must become text is written in `form`."""
    for name in filter(kinds.__contains__, reversed(_KINDS)):
        rewrite = partial(_calls_as_text, form=form) if name == CALLS else _KINDS[name].rewrite
        messages = list(rewrite(messages))
    return messages


class TemplateFit(NamedTuple):
    rewritten: tuple[str, ...]  # the kinds to pass to `fit_messages`
    warning: str | None  # about a kind that the template does not take even then


async def find_fit(prompt_length: Callable[[Messages], Awaitable[int]]) -> TemplateFit:
    """`prompt_length` counts in any unit, or gives 0 if it cannot. It raises ValueError for a refusal.

    An engine need not show its prompt: a message has reached it if more text there makes the prompt longer.
    """
    rewritten: list[str] = []

    async def problem(probe: Callable[[str], Messages]) -> str | None:
        try:
            short = await prompt_length(fit_messages(probe("one"), rewritten))
            long = await prompt_length(fit_messages(probe("one two three four"), rewritten))
        except ValueError as error:
            return str(error)
        return None if long > short else _DROPPED

    baseline = await problem(lambda text: [_say("user", text)])
    if baseline not in (None, _DROPPED):
        return TemplateFit((), None)  # it is not for chat
    warning = None
    for name, kind in _KINDS.items():
        # If the lengths show nothing even for a plain question, only refusals count.
        if await problem(kind.probe) not in (None, baseline):
            rewritten.append(name)
    for name in rewritten:
        if (found := await problem(_KINDS[name].probe)) not in (None, baseline):
            warning = f"coding agents will fail on this chat template, which cannot take {name}: {found}"
    return TemplateFit(tuple(rewritten), warning)
