"""The reader of think blocks and the grammars that let them through, without a server."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher

from fastdeploy_dp import Config
from fastdeploy_dp.checkpoint.answer_formats import BARE, TAGGED
from fastdeploy_dp.engine.constraint import Constraint, GrammarCompiler
from fastdeploy_dp.gateway.builtin.grammar import grammar_for
from fastdeploy_dp.gateway.builtin.prompts import PromptBuilder
from fastdeploy_dp.gateway.builtin.reasoning import Phase, ReasoningParser, first_phase
from fastdeploy_dp.gateway.builtin.source import ChoiceDecoder
from fastdeploy_dp.gateway.builtin.tool_calls import tool_use
from fastdeploy_dp.gateway.protocols.output import ChoiceDelta
from fastdeploy_dp.gateway.protocols.requests import ChatRequest
from fastdeploy_dp.ipc.messages import Output
from harness.tiny_models import CHAT_TEMPLATE, EOS, write_tiny_model
from tests.gateway.clients import HELLO
from tests.gateway.test_tool_calls import ADD, BYTES, CUTS, JSON, request

TRICKY = st.lists(st.sampled_from([*"a<> \né", "</think", "<think>", "<th"]), max_size=8).map("".join)
THINK = "<think>\nhm\n</think>\n\n"
BARE_ADD = BARE.write("add", '{"n": 1}')


def split(text, cuts, phase=Phase.UNDECIDED, **form):
    parser = ReasoningParser(phase, starts_text=True, **form)
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = [parser.read(text[a:b], last=n == len(cuts)) for n, (a, b) in enumerate(pairwise(edges))]
    return "".join(part[0] for part in parts), "".join(part[1] for part in parts)


@given(TRICKY.filter(lambda text: "</think>" not in text), TRICKY, CUTS)
def test_a_block_is_read_alike_however_tokens_divide_it(thought, content, cuts):
    expected = thought.strip(), content.lstrip()
    assert split(f"\n<think>{thought}</think>{content}", cuts) == expected
    assert split(f"{thought}</think>{content}", cuts, Phase.REASONING) == expected
    assert split(f"<think>{thought}", cuts) == (thought.strip(), "")


@given(TRICKY.filter(lambda text: not text.lstrip().startswith("<think>")), CUTS)
def test_an_answer_that_opens_no_block_is_all_content(text, cuts):
    assert split(text, cuts) == ("", text.lstrip())


@given(TRICKY, CUTS)
def test_ernies_tags_around_the_text_are_dropped_however_tokens_divide_them(content, cuts):
    def read(text, has_answer_tags=True):
        return split(f"hm\n</think>\n\n{text}", cuts, Phase.REASONING, has_answer_tags=has_answer_tags)

    tagged = f"<response>\n{content}\n</response>\n"
    assert read(tagged) == read(f"<response>{content}") == ("hm", content.strip())
    assert read(tagged + ADD) == ("hm", content.strip() + ADD)
    assert read(f"a {tagged}") == ("hm", f"a {tagged}")
    assert read(tagged, has_answer_tags=False) == ("hm", tagged)


@pytest.mark.parametrize(
    ("prompt", "continued", "phase"),
    [
        ("user: what is <think>? assistant\n", "", Phase.UNDECIDED),
        ("assistant\n<think>\n", "", Phase.REASONING),
        ("assistant\n<think>\n\n</think>\n\n", "", Phase.CONTENT),
        ("assistant\n<think>So", "<think>So", Phase.REASONING),
        ("assistant\n<think>So</think>It", "<think>So</think>It", Phase.CONTENT),
        ("assistant\nThe tag <think>", "The tag <think>", Phase.CONTENT),
    ],
)
def test_the_end_of_the_prompt_decides_how_the_answer_starts(prompt, continued, phase):
    assert first_phase(prompt, continued) is phase


@pytest.mark.parametrize(
    ("form", "body", "allowed", "barred"),
    [
        (TAGGED, {}, ["a <think>", ADD, f"So:\n{ADD}"], ["<tool_call>a", ADD + "a"]),
        (TAGGED, {"tool_choice": "required"}, [ADD], ["", "a", f"a{ADD}", " " * 9 + ADD]),
        (TAGGED, JSON, ['{"a": "</think>"}', ADD], ["", "a"]),
        (TAGGED, {**JSON, "tools": []}, ["{}"], ["a", ADD]),
        (BARE, {}, ["a", BARE_ADD], [BARE.write("add", "{}")]),
    ],
)
def test_a_grammar_applies_after_the_reasoning(form, body, allowed, barred):
    chat = request(**body)
    starts = {
        Phase.UNDECIDED: ["", " ", THINK, "<think></think>", "<think><tool_call>{ </think>\n"],
        Phase.REASONING: ["</think>", "hm <tool_call>\n</think>\n\n"],
    }
    for phase, beginnings in starts.items():
        grammar = grammar_for(chat.response_format, tool_use(chat, form), phase)

        def accepts(text, grammar=grammar):
            matcher = LLMatcher(BYTES, grammar, log_level=0)
            assert not matcher.is_error(), matcher.get_error()
            return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

        for start in beginnings:
            assert [text for text in allowed + barred if accepts(start + text)] == allowed, start
        assert not accepts("<think>never closed")


def prepared(folder, **fields):
    prompts = PromptBuilder(folder, Config())
    chat = prompts.read_request({"messages": HELLO, **JSON, **fields}, ChatRequest)
    return prompts, chat, prompts.prepare(chat)


def test_a_model_that_does_not_reason_is_unaffected(tiny_model):
    plain, asked = (prepared(tiny_model, seed=1, separate_reasoning=wish)[2] for wish in (False, True))
    assert asked == plain


@pytest.mark.parametrize("tags", ["special tokens", "several tokens each"])
def test_tags_are_found_however_the_tokenizer_spells_them(tmp_path, tags):
    folder = write_tiny_model(tmp_path, vocab_size=272)
    if tags == "special tokens":
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        added = tokenizer["added_tokens"]
        added += [
            {**added[0], "id": 259 + n, "content": tag} for n, tag in enumerate(["<think>", "</think>"])
        ]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    else:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{# </think> #}")
    prompts, chat, generation = prepared(folder)
    tokens = prompts.tokenizer.encode(THINK + "{}", add_special_tokens=False)
    grammars = GrammarCompiler(folder, 272, frozenset([EOS]))
    assert Constraint(grammars, generation.grammar, tokens).mask.result()[EOS]
    decoder, answer = ChoiceDecoder(0, [], chat, prompts.tokenizer, generation.form), ChoiceDelta(0)
    for position, token in enumerate(tokens):
        answer.extend(decoder.decode(Output(0, position, token)))
    assert (answer.reasoning, answer.text, answer.reasoning_tokens) == ("hm", "{}", len(tokens) - 4)
    assert decoder.is_plain_text


def test_a_template_that_writes_ernies_tags_has_them_dropped(tmp_path):
    folder = write_tiny_model(tmp_path)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + "{# </think> <response> #}")
    prompts, chat, generation = prepared(folder, response_format={"type": "text"})
    decoder, answer = ChoiceDecoder(0, [], chat, prompts.tokenizer, generation.form), ChoiceDelta(0)
    tokens = prompts.tokenizer.encode(THINK + "<response>\nHi\n</response>\n", add_special_tokens=False)
    for position, token in enumerate(tokens):
        answer.extend(decoder.decode(Output(0, position, token)))
    assert (answer.reasoning, answer.text) == ("hm", "Hi")
