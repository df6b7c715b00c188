"""What reaches the prompt with templates that know only some kinds of message."""

import json

import pytest

from fastdeploy_dp.checkpoint.answer_formats import BARE, TAGGED
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.chat_prompt import render_chat
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, validate
from tests.gateway.clients import HELLO
from tests.gateway.tool_models import TAGGED_TEMPLATE

TOOLS = [{"type": "function", "function": {"name": "roll"}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "roll", "arguments": "{}"}}]}
# The result also occurs in the question, so looking for it in the prompt would prove nothing.
GAME = [{"role": "user", "content": "Roll a 6"}, CALL, {"role": "tool", "content": "6"}]


def only(condition, text="m.content"):
    return f"{{% for m in messages if {condition} %}}[{{{{ m.role }}}}:{{{{ {text} }}}}]{{% endfor %}}"


@pytest.fixture
def render(tmp_path):
    def render(source, messages, **fields):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
        return render_chat(ChatTemplate(tmp_path), validate({"messages": messages, **fields}, ChatRequest))

    return render


def test_a_tools_result_comes_from_the_user_if_the_template_has_no_such_role(render):
    start = f"[user:Roll a 6][assistant:{BARE.write('roll', '{}')}]"
    assert render(only("m.role != 'tool'"), GAME) == start + "[user:Tool result:\n\n6]"
    assert render(only("true"), GAME) == start + "[tool:6]"


def test_only_the_system_messages_that_the_template_skips_are_rewritten(render):
    messages = [{"role": "system", "content": "a"}, *HELLO, {"role": "developer", "content": "b"}]
    source = only("m.role != 'system' or m == messages[0]")
    assert render(source, messages) == "[system:a][user:Hello\n\nb]"


def test_a_template_may_change_the_text_that_it_keeps(render):
    messages = [{"role": "system", "content": ' say "a" '}, *HELLO]
    prompt = render(only("true", "m.content | trim | upper | tojson"), messages)
    assert prompt == r'[system:"SAY \"A\""][user:"HELLO"]'


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_message_that_cannot_be_kept_is_refused_and_the_start_warns(render, tmp_path, tools):
    with pytest.raises(ApiError, match="leaves out a message of the assistant"):
        render(only("m.role != 'assistant'"), GAME, tools=tools)
    assert "does not reach the prompt" in ChatTemplate(tmp_path).fits[True].warning


def test_a_parameter_needs_no_description(render):
    source = (
        "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}"
    )
    assert render(source + only("true"), HELLO, tools=TOOLS) == "roll: [user:Hello]"


@pytest.mark.parametrize("in_files", [False, True])
def test_the_tool_use_template_serves_requests_with_tools(render, tmp_path, in_files):
    named = [{"name": "default", "template": only("true")}, {"name": "tool_use", "template": TAGGED_TEMPLATE}]
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(named.pop()["template"])
        (tmp_path / "chat_template.jinja").write_text(named.pop()["template"])
    assert render(named, HELLO, tools=TOOLS).startswith('<|im_start|>system\n[{"type": "function"')
    assert ChatTemplate(tmp_path).call_format == TAGGED
    assert render(named, GAME) == f"[user:Roll a 6][assistant:{TAGGED.write('roll', '{}')}][tool:6]"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_reasoning_reaches_the_template_under_both_names(render, field):
    source = only("true", "m.content ~ m.reasoning ~ m.reasoning_content")
    assert render(source, [{"role": "assistant", "content": "a", field: "b"}]) == "[assistant:abb]"


def test_a_reasoning_effort_reaches_a_template_that_only_knows_on_and_off(render):
    prompts = [
        render("{{ enable_thinking }}", HELLO, reasoning_effort=effort) for effort in (None, "none", "low")
    ]
    assert prompts == ["", "False", "True"]


@pytest.mark.parametrize("text", ["", "Hello", "Once upon "])
def test_a_continued_message_ends_the_prompt(render, text):
    messages = [*HELLO, {"role": "assistant", "content": text}]
    prompt = render(only("true", "m.content | trim") + "Hello", messages, continue_final_message=True)
    assert prompt == f"[user:Hello][assistant:{text}"


def test_a_tool_call_cannot_be_continued(render):
    with pytest.raises(ApiError, match="cannot continue tool calls"):
        render(TAGGED_TEMPLATE, [*HELLO, CALL], continue_final_message=True)
