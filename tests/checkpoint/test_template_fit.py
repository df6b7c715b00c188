"""Small templates, each with a restriction that real ones have, and coding agents' conversations."""

import asyncio

import pytest

from benchmarks.chat_templates import check
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.checkpoint.template_fit import LATE_SYSTEM, TURNS, find_fit, fit_messages

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{% set before = loop.previtem or {} %}"
    "{% if REFUSED %}{{ raise_exception('no') }}{% endif %}"
    "{% if not (DROPPED) %}[{{ m.role }}:{{ m.content }}]{% endif %}"
    "{% for call in m.tool_calls %}({{ call.function | tojson }}){% endfor %}{% endfor %}"
)
LATE = "m.role == 'system' and not loop.first"
REPEATED = "m.role == before.role and m.role != 'tool'"
IN_TOOL_LOOP = "m.role == 'system' and messages[-1].role == 'tool'"


@pytest.mark.parametrize(
    ("refused", "dropped", "rewritten"),
    [
        ("false", "false", []),
        (LATE, "false", [LATE_SYSTEM]),
        ("false", LATE, [LATE_SYSTEM]),
        (REPEATED, "false", [TURNS]),
        (f"m.role == 'system' or {REPEATED}", "false", [TURNS, "a system message"]),
        ("m.role == 'user' and before.role == 'tool'", "false", ["a user's turn after a result"]),
        ("m.tool_calls and m.tool_calls[0].id | length != 9", "false", ["long call ids"]),
        ("m.tool_calls | length > 1", "false", ["several calls in one turn"]),
        ("m.tool_calls", "false", ["tool results", "tool calls"]),
        (
            "m.role == 'assistant' and m.reasoning_content is undefined",
            "0",
            ["an earlier answer without reasoning"],
        ),
        ("false", "m.tool_calls", ["text beside a call"]),
        ("false", "m.role == 'tool'", ["tool results"]),
        ("false", IN_TOOL_LOOP, ["a system message before calls"]),
    ],
)
def test_only_what_a_template_does_not_take_is_rewritten(tmp_path, refused, dropped, rewritten):
    template = ChatTemplate(tmp_path, TEMPLATE.replace("REFUSED", refused).replace("DROPPED", dropped))
    assert template.fits[True] == (tuple(rewritten), None)
    problem, kept = check(template)
    assert problem is None
    assert (
        kept == 1 or dropped == IN_TOOL_LOOP
    )  # there, the system message changes its role at the first call


def test_an_engine_that_counts_no_tokens_is_judged_by_its_refusals():
    async def no_length(messages):
        if any(message["role"] == "system" for message in messages[1:]):
            raise ValueError("no")
        return 0

    assert asyncio.run(find_fit(no_length)) == ((LATE_SYSTEM,), None)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_a_later_system_message_stays_in_its_place():
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    roles = ["system", "developer", "assistant", "system", "user", "assistant", "tool", "system"]
    given = [*map(say, roles, "abcdefgh"), say("user", [picture]), say("system", "i")]
    assert fit_messages(given, [LATE_SYSTEM]) == [
        *map(
            say,
            ["system", "assistant", "user", "assistant", "tool"],
            ["a\n\nb", "c", "d\n\ne", "f", "g\n\nh"],
        ),
        say("user", [picture, {"type": "text", "text": "i"}]),
    ]


def test_each_call_keeps_its_own_result():
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    given = [
        say("assistant", "", tool_calls=calls),
        *(say("tool", n, tool_call_id=f"call_{n}") for n in "ba"),
    ]
    fitted = fit_messages(given, ["long call ids", "several calls in one turn"])
    pairs = [(turn["tool_calls"], result) for turn, result in zip(fitted[::2], fitted[1::2], strict=True)]
    assert [(call["function"]["name"], result["content"]) for (call,), result in pairs] == [
        ("a", "a"),
        ("b", "b"),
    ]
    assert len({call["id"] for (call,), result in pairs if call["id"] == result["tool_call_id"]}) == 2
