"""Templates, grammars and the reader of calls, without a server."""

import asyncio
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from fastdeploy_dp.checkpoint.answer_formats import BARE, CALL_FORMATS, TAGGED, XML
from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.chat_prompt import render_chat
from fastdeploy_dp.gateway.builtin.grammar import grammar_for, shared_checker
from fastdeploy_dp.gateway.builtin.tool_calls import ToolCallParser, tool_use
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, validate
from harness.tiny_models import CHAT_TEMPLATE
from tests.gateway.clients import HELLO
from tests.gateway.tool_models import (
    BARE_TEMPLATE,
    OTHER_TEMPLATE,
    TAGGED_TEMPLATE,
    XML_TEMPLATE,
    template_with,
)

BYTES = LLTokenizer("byte")
COUNT = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": COUNT}},
    {"type": "function", "function": {"name": "add_all"}},
]
ADD, ADD_ALL = TAGGED.write("add", '{"n": 1}'), TAGGED.write("add_all", "{}")
JSON = {"response_format": {"type": "json_object"}}
TRICKY = st.lists(st.sampled_from([*'{}"\\< \né', "<tool_call>", '{"name": "']), max_size=6).map("".join)

EDIT = {
    "properties": {
        "text": {"type": "string", "maxLength": 3},
        "mode": {"type": "string", "enum": ["a", "b"]},
        "lines": {"$ref": "#/$defs/lines"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["text"],
    "$defs": {"lines": {"type": "array", "items": {"type": "integer"}}},
}


def edit_tool(schema=EDIT, **fields):
    return {"tools": [{"type": "function", "function": {"name": "edit", "parameters": schema, **fields}}]}


def xml(name="edit", **values):
    return XML.write(name, "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items()))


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
        (XML_TEMPLATE, True, XML),
        (OTHER_TEMPLATE, True, None),
        (CHAT_TEMPLATE, False, None),
        ("{{ tools }} Answer " + TAGGED.write("NAME", "ARGUMENTS") + CHAT_TEMPLATE, True, TAGGED),
    ],
    ids=["tagged", "bare", "xml", "other", "none", "only asked for"],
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
        (TAGGED, {}, [f"{ADD}\n", f"\n{ADD}\n\n\n{ADD}\n"], [ADD + ADD, ADD + "\n" * 4]),
        (TAGGED, {"parallel_tool_calls": False}, [ADD], [f"{ADD}\n{ADD}"]),
        (TAGGED, {"tool_choice": "required"}, [ADD, f"{ADD_ALL}\n{ADD}"], ["", "a", f"a{ADD}"]),
        (TAGGED, {"tool_choice": TOOLS[1]}, [ADD_ALL], [ADD, f"{ADD_ALL}\n{ADD_ALL}"]),
        (TAGGED, JSON, ['{"a": [1, 2]}', ADD], ["a", "[]", "{  }"]),
        (BARE, {}, ["a", '{"name": "Ann"}', BARE.write("add_all", "{}")], [BARE.write("add", "{}")]),
        (XML, {}, ["a", f"So:\n{xml('add', n=1)}\n{xml('add_all')}"], [xml("add"), xml("add", n="a"), ADD]),
        (
            XML,
            edit_tool(),
            [xml(text=""), xml(text='a\n"</p', mode="b", lines="[1, 2]", note="c")],
            [xml(text="a", mode="c"), xml(text="a", lines='["1"]'), xml(text="a", other="b")],
        ),
        (XML, edit_tool(strict=True), [xml(text='"abc"', mode="a", note="null")], [xml(text='"abcd"')]),
        (XML, edit_tool({"type": "object"}), [xml(), xml(a="b", c="d")], []),
        (None, {"tool_choice": "required"}, [BARE.write("add_all", "{}")], ["a", ADD]),
    ],
)
def test_the_grammar_allows_what_the_request_does(form, body, allowed, barred):
    assert [text for text in allowed + barred if accepts(form, text, **body)] == allowed


def accepts(form, text, **body):
    chat = request(**body)
    matcher = LLMatcher(BYTES, grammar_for(chat.response_format, tool_use(chat, form)), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def test_an_agent_may_bring_hundreds_of_tools():
    def tool(number):
        properties = {f"{name}{number}": {"type": "integer", "description": "word " * 40} for name in "abcd"}
        return {
            "type": "function",
            "function": {"name": f"f{number}", "parameters": {"properties": properties}},
        }

    chat = request(tools=list(map(tool, range(500))))
    grammar = grammar_for(chat.response_format, tool_use(chat, TAGGED))
    assert asyncio.run(shared_checker().check(grammar)) == grammar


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


_LIST = '[{"name": "add", "arguments": {"n": 1}}, {"name": "add_all", "arguments": {}}]'


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ('[TOOL_CALLS] [{"name": "NAME", "arguments": VALUES, "id": "1"}]', f"[TOOL_CALLS] {_LIST}"),
        ('[TOOL_CALLS][{"name": "NAME", "arguments": VALUES, "id": "1"}]', f"[TOOL_CALLS]{_LIST}"),
        ("[TOOL_CALLS]NAME[ARGS]VALUES", '[TOOL_CALLS]add[ARGS]{"n": 1}[TOOL_CALLS]add_all[ARGS]{}'),
        (
            "[TOOL_CALLS]NAME[CALL_ID]1[ARGS]VALUES",
            '[TOOL_CALLS]add[ARGS]{"n": 1}[TOOL_CALLS]add_all[ARGS]{}',
        ),
        ("Write <|tool_call|> followed by a JSON list", f"<|tool_call|>{_LIST}"),
        ("Write <|tool_call|> followed by a JSON list", f"<tool_call>{_LIST}"),
        ('<TOOLCALL>[{"name": "NAME", "arguments": VALUES}]</TOOLCALL>', f"<TOOLCALL>{_LIST}</TOOLCALL>"),
        (
            "<function=NAME>VALUES</function>",
            '<function=add>{"n": 1}</function><function=add_all>{}</function>',
        ),
        ('<tool_call>\n{"name": "NAME", "arguments": VALUES}\n</tool_call>', f"{ADD}\n\n\n{ADD_ALL}\n"),
    ],
    ids=[
        "Mixtral",
        "Nemo",
        "Ministral",
        "Mistral Small",
        "Granite 3",
        "Granite 3.1",
        "Nemotron",
        "Functionary",
        "ERNIE",
    ],
)
def test_each_format_is_recognised_allowed_and_read(tmp_path, template, answer):
    call = template.replace("NAME", "{{ call.function.name }}")
    form = template_of(
        tmp_path, template_with(call.replace("VALUES", "{{ call.function.arguments | tojson }}"))
    ).call_format
    assert accepts(form, f"So: {answer}") and accepts(form, answer, tool_choice="required")
    assert not accepts(form, answer.replace('"n"', '"m"')) and not accepts(
        form, answer, parallel_tool_calls=False
    )
    for cuts in [], range(len(answer) + 4):
        assert read(form, f"So: {answer}", cuts) == (
            "So:",
            [(0, "add", '{"n": 1}'), (1, "add_all", "{}")],
            True,
        )


@given(TRICKY, st.lists(TRICKY | st.just("\n</parameter"), max_size=3).map("".join), CUTS)
def test_xml_calls_are_read_as_json(content, text, cuts):
    tools = {"tools": [*edit_tool()["tools"], *TOOLS]}
    answer = content + xml(text=text, lines="[1]", note="7") + "\n" + xml("add_all")
    arguments = json.dumps({"text": text, "lines": [1], "note": "7"}, ensure_ascii=False)
    calls = [(0, "edit", arguments), (1, "add_all", "{}")]
    assert read(XML, answer, cuts, **tools) == (content.rstrip(), calls, True)


def test_a_strict_schema_that_xml_cannot_follow_is_refused():
    chat = request(**edit_tool({"anyOf": [COUNT, EDIT]}, strict=True))
    with pytest.raises(ApiError, match=r"tools\[0\].function.parameters: .* strict: false"):
        grammar_for(chat.response_format, tool_use(chat, XML))


@given(st.sampled_from(CALL_FORMATS), TRICKY, CUTS)
def test_text_that_only_looks_like_a_call_is_kept_whole(form, text, cuts):
    assert read(form, text, cuts) == (text, [], False)


def test_a_call_that_is_cut_short_does_not_count_as_made():
    assert read(TAGGED, ADD[: ADD.index("1")], []) == ("", [(0, "add", '{"n": ')], False)
    assert read(TAGGED, ADD[:20], [], tool_choice="required") == ("", [], False)
