"""The check at the start, against scripted engines whose parsers have the faults of vLLM's real ones."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from fastdeploy_dp.external import resume_check
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from tests.external.answers import assemble
from tests.external.scripted import ScriptedEngine, receive

VLLM, FASTDEPLOY = map(ENGINE_ADAPTERS.get, ("vllm", "fastdeploy"))
PROMPT = [900, 901]
THOUGHT, TEXT = [f" t{number}" for number in range(6)], [f" w{number}" for number in range(12)]
PIECES = [*THOUGHT, "</think>", *TEXT, " else"]
TOKENIZER = SimpleNamespace(detokenize=lambda ids: "".join(PIECES[token] for token in ids))
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}


def sound(piece, is_reasoning, seen):
    return {"reasoning" if is_reasoning else "content": piece}


# Each gets a piece, whether that is reasoning, and the pieces before it in this request. It returns a delta.
FAULTY_PARSERS = {
    "waits for a header": lambda piece, is_reasoning, seen: (
        sound(piece, is_reasoning, seen) if [*seen, piece][0] == THOUGHT[0] else {}
    ),
    "starts in the text": lambda piece, is_reasoning, seen: sound(
        piece, is_reasoning and [*seen, piece][0] == THOUGHT[0], seen
    ),
    "starts in the reasoning": lambda piece, is_reasoning, seen: sound(piece, "</think>" not in seen, seen),
    "opens with a tag": lambda piece, is_reasoning, seen: {"content": piece if seen else f"<think>{piece}"},
    "misses the end": lambda piece, is_reasoning, seen: sound(
        piece, is_reasoning or (bool(seen) and seen[0] in THOUGHT[1:]), seen
    ),
}


def engine_with(parser, *, reasons=True, rounds_at=(), adapter=VLLM, completion_field="text"):
    """With `reasons` None, it reasons on request. A resumed answer has other words at `rounds_at`."""

    def generate(path, body):
        wanted = body.get("chat_template_kwargs", {}).get("enable_thinking") if reasons is None else reasons
        script = [*THOUGHT, "</think>", *TEXT] if wanted else TEXT
        given = body.get("kv_transfer_params", body).get("prompt_token_ids") or body.get("prompt")
        prompt, seen = given if isinstance(given, list) else PROMPT, []
        start, is_chat = len(prompt) - len(PROMPT), "messages" in body
        opening = {"delta": {"role": "assistant"}} if is_chat else {"text": ""}
        yield {"id": "a", "choices": [{"index": 0, **opening}], "prompt_token_ids": prompt}
        for position, piece in enumerate(script[start:], start):
            piece = " else" if start and position in rounds_at else piece
            delta = {} if piece == "</think>" else parser(piece, "</think>" in script[position:], seen)
            output = {"delta": delta} if is_chat else {completion_field: piece}
            reason = "stop" if position == len(script) - 1 else None
            choice = {"index": 0, **output, "token_ids": [PIECES.index(piece)], "finish_reason": reason}
            yield {"id": "a", "choices": [choice]}
            seen.append(piece)

    engine = ScriptedEngine(adapter, generate, TOKENIZER)
    assert asyncio.run(resume_check.check_strategies(engine))
    return engine


@pytest.mark.parametrize("name", FAULTY_PARSERS)
def test_a_parser_that_cannot_resume_never_changes_an_answer(name):
    engine, body = engine_with(FAULTY_PARSERS[name]), CHAT | {"logprobs": True}
    assert "token_ids" not in itertools.chain(*engine.info.resume_strategies.values())
    unbroken = assemble(receive(engine, body).events)
    for cut in range(len(PIECES)):
        assert assemble(receive(engine, body, [cut]).events) == unbroken


@pytest.mark.parametrize("rounds_at", [(), (2,), (4, 5), (8,), range(12, 19)])
def test_a_sound_parser_passes_although_rounding_changes_words(rounds_at):
    strategies = engine_with(sound, rounds_at=rounds_at).info.resume_strategies
    assert strategies == {"text": ["token_ids", "replay"], "reasoning": ["token_ids", "replay"]}


def test_reasoning_is_asked_for_and_judged_apart_from_plain_text():
    def only_text_resumes(piece, is_reasoning, seen):
        return FAULTY_PARSERS["starts in the text"](piece, is_reasoning, seen)

    strategies = engine_with(only_text_resumes, reasons=None).info.resume_strategies
    assert strategies == {"text": ["token_ids", "completion", "replay"], "reasoning": ["replay"]}


def test_a_kind_of_answer_that_the_check_has_not_seen_gets_only_exact_strategies():
    engine = engine_with(sound)
    engine.info.resume_strategies = engine_with(sound, reasons=False).info.resume_strategies
    assert receive(engine, CHAT, [3]).strategies == ["replay"]


def test_a_completions_route_that_parses_reasoning_is_not_used_for_text():
    assert engine_with(sound, reasons=False, adapter=FASTDEPLOY).info.resume_strategies == {
        "text": ["token_ids", "completion", "replay"]
    }
    engine = engine_with(sound, reasons=False, adapter=FASTDEPLOY, completion_field="reasoning_content")
    assert engine.info.resume_strategies == {"text": ["replay"]}

    engine.info.resume_strategies = {
        "text": ["completion", "replay"]
    }  # as if only some prompts had that effect
    received = receive(engine, CHAT, [3])
    assert received.strategies == ["completion", "replay"]
    assert assemble(received.events)[0]["content"] == "".join(TEXT)


def test_an_engine_that_is_too_slow_for_the_check_gets_only_exact_strategies(monkeypatch):
    engine = ScriptedEngine(VLLM, None, has_plugin=True)
    monkeypatch.setattr(engine, "request", lambda *arguments: asyncio.Future())
    monkeypatch.setattr(resume_check, "TIME_LIMIT", 0.01)
    assert not asyncio.run(resume_check.check_strategies(engine))
    assert engine.info.resume_strategies == {
        kind: ["forced_tokens", "replay"] for kind in ("text", "reasoning")
    }
