"""Templates, grammars and the reader of calls, without a server."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from fastdeploy_dp.checkpoint.answer_formats import BARE, TAGGED
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.gateway.builtin.chat_prompt import render_chat
from fastdeploy_dp.gateway.builtin.grammar.builder import grammar_for
from fastdeploy_dp.gateway.builtin.tool_calls import ToolCallParser, tool_use
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, validate
from harness.tiny_models import CHAT_TEMPLATE
from tests.gateway.clients import HELLO
from tests.gateway.tool_models import BARE_TEMPLATE, OTHER_TEMPLATE, TAGGED_TEMPLATE

BYTES = LLTokenizer("byte")
COUNT = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": COUNT}},
    {"type": "function", "function": {"name": "add_all"}},
]
ADD, ADD_ALL = TAGGED.write("add", '{"n": 1}'), TAGGED.write("add_all", "{}")
JSON = {"response_format": {"type": "json_object"}}
TRICKY = st.lists(st.sampled_from([*'{}"\\< \né', "<tool_call>", '{"name": "']), max_size=6).map("".join)


def request(**body):
    return validate({"messages": HELLO, "tools": TOOLS, **body}, ChatRequest)


def template_of(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


@pytest.mark.parametrize(
    ("source", "takes_tools", "form"),
    [
        (TAGGED_TEMPLATE, True, TAGGED),
        (BARE_TEMPLATE, True, BARE),
        (OTHER_TEMPLATE, True, None),
        (CHAT_TEMPLATE, False, None),
    ],
    ids=["tagged", "bare", "other", "none"],
)
def test_a_template_shows_how_its_model_calls(tmp_path, source, takes_tools, form):
    template = template_of(tmp_path, source)
    assert (template.takes_tools, template.call_format) == (takes_tools, form)


@pytest.mark.parametrize(
    ("source", "form"), [(TAGGED_TEMPLATE, TAGGED), (CHAT_TEMPLATE, BARE)], ids=["tagged", "none"]
)
def test_the_model_sees_the_tools_and_its_earlier_calls(tmp_path, source, form):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"n":1}'}}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "two"}]
    template = template_of(tmp_path, source)
    text = render_chat(template, request(messages=messages))
    assert '"add_all", "parameters"' in text and form.write("add", '{"n": 1}') in text
    assert "add_all" not in render_chat(template, request(messages=messages, tool_choice="none"))


@pytest.mark.parametrize(
    ("form", "body", "allowed", "barred"),
    [
        (TAGGED, {}, ["", "a <tool", ADD, f"So:\n{ADD}\n{ADD_ALL}"], ["<tool_call>", ADD + "a", ADD[:-1]]),
        (TAGGED, {}, [], [TAGGED.write("add", a) for a in ("{}", '{"n": 1, "m": 2}', '{"n": "1"}')]),
        (TAGGED, {"parallel_tool_calls": False}, [ADD], [f"{ADD}\n{ADD}"]),
        (TAGGED, {"tool_choice": "required"}, [ADD, f"{ADD_ALL}\n{ADD}"], ["", "a", f"a{ADD}"]),
        (TAGGED, {"tool_choice": TOOLS[1]}, [ADD_ALL], [ADD, f"{ADD_ALL}\n{ADD_ALL}"]),
        (TAGGED, JSON, ['{"a": [1, 2]}', ADD], ["a", "[]", "{  }"]),
        (BARE, {}, ["a", '{"name": "Ann"}', BARE.write("add_all", "{}")], [BARE.write("add", "{}")]),
        (None, {"tool_choice": "required"}, [BARE.write("add_all", "{}")], ["a", ADD]),
    ],
)
def test_the_grammar_allows_what_the_request_does(form, body, allowed, barred):
    chat = request(**body)
    grammar = grammar_for(chat.response_format, tool_use(chat, form))

    def accepts(text):
        matcher = LLMatcher(BYTES, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert [text for text in allowed + barred if accepts(text)] == allowed


def read(form, text, cuts, **body):
    reader, whole = ToolCallParser(tool_use(request(**body), form)), ChoiceDelta(0)
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    for number, (start, end) in enumerate(pairwise(edges)):
        content, calls = reader.read(text[start:end], last=number == len(cuts))
        whole.extend(ChoiceDelta(0, content, calls=calls))
    return whole.text, [(call.index, call.name, call.arguments) for call in whole.calls], reader.has_called


CUTS = st.lists(st.integers(0, 500), max_size=60)
CALLS = st.tuples(
    st.sampled_from(["add", "add_all"]),
    st.dictionaries(TRICKY, st.dictionaries(TRICKY, TRICKY, max_size=2), max_size=2).map(json.dumps),
)


@given(TRICKY, st.lists(CALLS, min_size=1, max_size=3), CUTS)
def test_calls_are_read_alike_however_tokens_divide_them(content, calls, cuts):
    text = content + "\n".join(TAGGED.write(*call) for call in calls)
    assert read(TAGGED, text, cuts) == (content.rstrip(), [(n, *call) for n, call in enumerate(calls)], True)
    assert read(BARE, BARE.write(*calls[0]), cuts) == ("", [(0, *calls[0])], True)


@given(st.sampled_from([TAGGED, BARE]), TRICKY, CUTS)
def test_text_that_only_looks_like_a_call_is_kept_whole(form, text, cuts):
    assert read(form, text, cuts) == (text, [], False)


def test_a_call_that_is_cut_short_does_not_count_as_made():
    assert read(TAGGED, ADD[: ADD.index("1")], []) == ("", [(0, "add", '{"n": ')], False)
    assert read(TAGGED, ADD[:20], [], tool_choice="required") == ("", [], False)
