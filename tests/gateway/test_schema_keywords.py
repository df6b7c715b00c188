"""Schemas with keywords that llguidance refuses: what is left of them, and what the refusal names."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from fastdeploy_dp.checkpoint.answer_formats import BARE
from fastdeploy_dp.gateway.builtin import grammar_check
from fastdeploy_dp.gateway.builtin.grammar import grammar_for
from fastdeploy_dp.gateway.builtin.tool_calls import tool_use
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, validate
from tests.gateway.clients import HELLO

BYTES = LLTokenizer("byte")
NO_DIGIT_FIRST = {"type": "string", "pattern": "^(?![0-9]).+$", "maxLength": 3}
INT64 = {"minimum": -(2**63), "maximum": 2**63 - 1, "type": "integer"}


def judged(schema, *, strict=False):
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    chat = validate({"messages": HELLO, "tools": [tool], "tool_choice": "required"}, ChatRequest)
    return grammar_check.check_grammar(
        grammar_for(chat.response_format, tool_use(chat, None)), lambda seconds: None
    )


def accepts(verdict, arguments):
    matcher = LLMatcher(BYTES, verdict.replacement, log_level=0)
    assert not verdict.problem and not matcher.is_error()
    text = BARE.write("f", json.dumps(arguments))
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def with_property(schema, **others):
    return {"properties": {"x": schema, "ok": {"type": "boolean"}}, "required": ["x", "ok"], **others}


# The schema, the keyword's place, a value of x that passes, and one that the other keywords still bar.
CASES = [
    (with_property(NO_DIGIT_FIRST), "properties.x.pattern", "1", "long"),
    (with_property(INT64), "properties.x.minimum", -7, 0.5),
    (with_property({"type": "number", "maximum": 1e308, "minimum": 0}), "properties.x.maximum", 7, -1),
    (with_property({"type": "null"}, required=None), "required", None, 1),
    (with_property({"type": "object", "required": True}), "properties.x.required", {}, 1),
    (with_property({"type": "str", "enum": ["a"]}), "properties.x.type", "a", "b"),
    (with_property({"type": "integer", "enum": []}), "properties.x.enum", 1, "a"),
    (with_property({"type": "integer", "minimum": 5, "maximum": 1}), "properties.x.maximum", 6, 4),
    (with_property({"type": "integer", "$ref": "#/$defs/gone"}), "properties.x.$ref", 1, "a"),
    (with_property({"type": "array", "items": [None], "maxItems": 1}), "properties.x.items.0", [1], [1, 2]),
    (with_property({"anyOf": [{"type": "null"}, INT64]}), "properties.x.anyOf.1.minimum", 1, "a"),
    (with_property({"$ref": "#/$defs/d"}, **{"$defs": {"d": NO_DIGIT_FIRST}}), "$defs.d.pattern", "1", 1),
    (
        with_property(
            {"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}
        ),
        "properties.x.patternProperties",
        {"a": 1},
        1,
    ),
]


@pytest.mark.parametrize(("schema", "place", "allowed", "barred"), CASES, ids=[case[1] for case in CASES])
def test_only_the_refused_keyword_is_left_out_or_named(schema, place, allowed, barred):
    verdict = judged(schema)
    assert accepts(verdict, {"x": allowed, "ok": True})
    assert not accepts(verdict, {"x": barred, "ok": True})
    assert not accepts(verdict, {"x": allowed, "ok": 1})
    assert not accepts(verdict, {"x": allowed, "ok": True, "unnamed": 1})
    refused = judged(schema, strict=True)
    assert (refused.rule, refused.place) == ("arguments_0", place) and refused.problem


def test_a_valid_one_of_is_not_blamed_for_another_keyword():
    choice = {"oneOf": [{"type": "string"}, {"type": "null"}]}
    schema = {"properties": {"choice": choice, "tags": {"type": "array", "uniqueItems": True}}}
    assert judged(schema, strict=True).place == "properties.tags.uniqueItems"


@pytest.mark.parametrize("root", [{"type": "dict", "required": 1}, {"anyOf": [{"type": "string"}]}])
def test_arguments_stay_an_object_whatever_their_schema_says(root):
    verdict = judged(root)
    assert accepts(verdict, {}) and not accepts(verdict, "text")


def test_a_repeated_keyword_costs_one_search(monkeypatch):
    compiled, problem = [], grammar_check._problem
    monkeypatch.setattr(grammar_check, "_problem", lambda text: compiled.append(text) or problem(text))
    verdict = judged({"properties": {f"n{n}": INT64 for n in range(20)}})
    assert len(compiled) < 20 and not accepts(verdict, {"n19": "a"})


def test_a_search_that_runs_out_of_time_still_gives_a_grammar(monkeypatch):
    monkeypatch.setattr(grammar_check, "SEARCH_SECONDS", 0)
    verdict = judged(with_property(NO_DIGIT_FIRST))
    assert accepts(verdict, {"x": "long"}) and not accepts(verdict, "text")
