"""Which strategy a chat stream gets, and that the client sees one answer wherever the stream breaks.

The engine here is a script. real/test_failover.py shows that the real ones behave like it.
"""

import asyncio
import itertools
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.engines.base import SamplingDefaults
from fastdeploy_dp.external.streams import relay, resume
from tests.external import scripted
from tests.external.answers import assemble
from tests.external.scripted import ScriptedEngine, encode_stream, receive

VLLM, LLAMA, FASTDEPLOY, OTHER = map(ENGINE_ADAPTERS.get, ("vllm", "llama", "fastdeploy", "command"))
PROMPT = [900, 901]
THOUGHT = ["<think>", "Let", " me", " see", "</think>"]
TEXT = ["It", " is", ' "finish_reason":"', " fine"]
FIRST_CALL = ["<call>", "{", "name:look", "arguments:[1", "arguments:, 2]", "}", "</call>"]
SECOND_CALL = ["<call>", "{", "name:find", "arguments:[3", "arguments:, 4", "arguments:]", "}", "</call>"]
PIECES = list(dict.fromkeys([*THOUGHT, *TEXT, *FIRST_CALL, *SECOND_CALL, " else", "<end>"]))
TOKENIZER = SimpleNamespace(detokenize=lambda ids: "".join(PIECES[token] for token in ids))
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "stream_options": {"include_usage": True}}
TOOLS = {"tools": [{"type": "function"}]}
IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}


def parse(script, start):
    """The delta for each token from `start` on. Like a real parser, it must see a call begin."""
    calls, is_in_call = 0, False
    for position, piece in enumerate(script[start:], start):
        kind, _, value = piece.partition(":")
        is_in_call = piece == "<call>" or is_in_call
        if piece in ("<think>", "</think>", "<end>"):
            yield {}
        elif not is_in_call:
            yield {"reasoning" if "</think>" in script[position:] else "content": piece}
        elif kind == "name":
            calls += 1
            yield {"tool_calls": [{"index": calls - 1, "id": uuid.uuid4().hex, "function": {"name": value}}]}
        else:
            is_in_call = piece != "</call>"
            yield {"tool_calls": [{"index": calls - 1, "function": {"arguments": value}}]} if value else {}


def engine_for(adapter, *scripts, takes_ids=True, **options):
    """It answers each request with the next of `scripts`, and then goes on with the last."""
    upcoming = itertools.chain(scripts, itertools.repeat(scripts[-1]))

    def generate(path, body):
        script, with_ids = [*next(upcoming), "<end>"], body.get("return_token_ids")
        prompt = (takes_ids and body.get("kv_transfer_params", {}).get("prompt_token_ids")) or PROMPT
        start, choices = len(prompt) - len(PROMPT), range(body.get("n", 1))
        deltas = list(parse(script, start))[: body.get("max_tokens")]
        reason = "tool_calls" if any("tool_calls" in delta for delta in deltas) else "stop"
        envelope = {"id": uuid.uuid4().hex, "model": "toy"}
        for index in choices:
            opening = {"index": index, "delta": {"role": "assistant"}, "finish_reason": None}
            yield {**envelope, "choices": [opening], "prompt_token_ids": prompt if with_ids else None}
        for (position, delta), index in itertools.product(enumerate(deltas, start), choices):
            finish = (
                reason
                if script[position] == "<end>"
                else "length"
                if position == start + len(deltas) - 1
                else None
            )
            ids = [PIECES.index(script[position])] if with_ids else None
            if delta or finish or with_ids:
                yield {
                    **envelope,
                    "choices": [{"index": index, "delta": delta, "finish_reason": finish, "token_ids": ids}],
                }
        if (body.get("stream_options") or {}).get("include_usage"):
            counts = {"prompt_tokens": len(prompt), "completion_tokens": len(deltas) * len(choices)}
            yield {**envelope, "choices": [], "usage": counts | {"total_tokens": sum(counts.values())}}

    return ScriptedEngine(adapter, generate, TOKENIZER, **options)


def whole(received):
    assert received.end and not received.failure
    return (
        assemble(received.events),
        received.events[-1]["usage"],
        received.end.finish_reason,
        received.end.usage,
    )


scripts = st.tuples(*(st.sampled_from([[], part]) for part in (THOUGHT, TEXT, FIRST_CALL, SECOND_CALL))).map(
    lambda parts: [piece for part in parts for piece in part]
)
WAYS = {
    "token_ids": (VLLM, {}),
    "forced_tokens": (VLLM, {"seed": 1}),
    "replay": (OTHER, {"temperature": 0}),
}


@pytest.mark.parametrize("strategy", WAYS)
@given(
    script=scripts,
    breaks=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    fields=st.fixed_dictionaries({}, optional={"n": st.just(2), "max_tokens": st.integers(1, 25)}),
    hold=st.sampled_from([0, 60, None]),
)
def test_the_client_sees_the_unbroken_answer(strategy, script, breaks, fields, hold):
    adapter, sampling = WAYS[strategy]
    body, engine = CHAT | TOOLS | sampling | fields, engine_for(adapter, script, has_plugin=True)
    broken = receive(engine, body, breaks, tool_call_hold=hold)
    assert whole(broken) == whole(receive(engine, body))
    assert set(broken.strategies) <= ({strategy} if hold else {strategy, "forced_tokens"})


def test_a_call_is_sent_when_the_next_begins_and_not_before():
    script = [*TEXT, *FIRST_CALL, *SECOND_CALL]
    second_name = 1 + script.index("name:find")  # the role's event comes first

    def resumed_from(events):
        engine = engine_for(VLLM, script)
        receive(engine, CHAT | TOOLS, [events])
        return [
            PIECES[token]
            for token in engine.bodies[1]["kv_transfer_params"]["prompt_token_ids"][len(PROMPT) :]
        ]

    assert resumed_from(second_name) == TEXT
    assert resumed_from(second_name + 1) == TEXT + FIRST_CALL


@pytest.mark.parametrize(("has_plugin", "strategy"), [(False, "token_ids"), (True, "forced_tokens")])
def test_a_call_is_held_without_a_limit_unless_forced_tokens_can_resume_it(monkeypatch, has_plugin, strategy):
    monkeypatch.delattr(asyncio.BaseEventLoop, "call_later")
    script = [*TEXT, *FIRST_CALL]
    received = receive(engine_for(VLLM, script, has_plugin=has_plugin), CHAT | TOOLS, [len(script) - 2])
    assert received.strategies == [strategy] and whole(received)[0][0]["calls"] == [("look", "[1, 2]")]


def test_a_call_that_outlasts_the_operators_limit_is_sent_and_costs_the_stream_its_protection():
    script = [*TEXT, *FIRST_CALL]
    received = receive(engine_for(VLLM, script), CHAT | TOOLS, [len(script)], tool_call_hold=1e-9)
    assert received.protections == ["continue", "none"] and received.failure
    assert assemble(received.events)[0]["calls"] == [("look", "[1, 2]")]


@pytest.mark.parametrize("has_plugin", [False, True])
@pytest.mark.parametrize("breaks", [[], [8]])
def test_a_call_that_breaks_a_strict_schema_never_ends_normally(has_plugin, breaks):
    def run(schema, strict=True, **fields):
        tools = [{"function": {"name": "look", "strict": strict, "parameters": schema}}]
        engine = engine_for(VLLM, TEXT + FIRST_CALL, has_plugin=has_plugin)
        return receive(engine, CHAT | {"tools": tools, **fields}, breaks)

    assert whole(run({"maxItems": 2})) and whole(run({"maxItems": 1}, strict=False))
    assert whole(run({"maxItems": 2}, max_tokens=8))[0][0]["finish"] == "length"
    broken = run({"maxItems": 1})
    assert "breaks `maxItems`" in broken.failure and not broken.end and b"[DONE]" not in broken.data


@pytest.mark.parametrize(
    "second",
    [["It", " else", " fine"], ["It"], [*THOUGHT, *TEXT], ["It", *FIRST_CALL]],
    ids=["other words", "shorter", "other field", "a call instead"],
)
def test_a_replay_that_differs_is_never_spliced(second):
    received = receive(engine_for(OTHER, TEXT, second), CHAT | {"seed": 1}, [3])
    assert "differs from what was sent" in received.failure and not received.end
    (choice,) = assemble(received.events)
    assert (choice["reasoning"], choice["content"], choice["calls"]) == ("", "It is", [])


def test_an_engine_that_ignores_token_ids_is_noticed_and_the_next_strategy_is_tried():
    engine, body = engine_for(VLLM, THOUGHT + TEXT, takes_ids=False), CHAT | {"temperature": 0}
    broken = receive(engine, body, [4])
    assert broken.strategies == ["token_ids", "replay"] and whole(broken) == whole(receive(engine, body))


def test_an_added_seed_makes_a_stream_replayable_and_a_clients_own_is_kept():
    engine = engine_for(OTHER, TEXT)
    assert receive(engine, CHAT, [3]).strategies == ["replay"]
    receive(engine, CHAT | {"seed": 1})
    assert [body["seed"] for body in engine.bodies] == [7, 7, 1]


@pytest.mark.parametrize(("proven", "seed"), [(["token_ids", "replay"], None), (["replay"], 7)])
def test_a_seed_is_added_only_if_the_stream_may_come_to_need_a_replay(proven, seed):
    engine = engine_for(VLLM, THOUGHT + TEXT)
    engine.info.resume_strategies["reasoning"] = proven
    assert receive(engine, CHAT, [3]).strategies == proven[:1] and engine.bodies[0].get("seed") == seed


@pytest.mark.parametrize("adapter", [VLLM, LLAMA])
@pytest.mark.parametrize("fields", [{"seed": 1}, {"temperature": 0, "presence_penalty": 1}])
def test_a_seed_or_a_penalty_is_resumed_exactly_if_possible(adapter, fields):
    assert receive(engine_for(adapter, TEXT), CHAT | fields, [3]).strategies == ["replay"]


def test_a_penalty_in_the_models_defaults_is_resumed_exactly_too():
    engine = engine_for(VLLM, TEXT, has_plugin=True)
    engine.info.defaults = SamplingDefaults(has_penalty=True)
    assert receive(engine, CHAT, [3]).strategies == ["forced_tokens"]


@pytest.mark.parametrize(
    ("defaults", "asked", "left"),
    [((), None, None), ((10,), None, 8), ((10,), 20, 18), ((10, 10), 20, 8)],
)
def test_a_moved_answer_keeps_the_limit_that_the_engine_gives_it(defaults, asked, left):
    engine = engine_for(VLLM, TEXT)
    engine.info.defaults, engine.info.max_model_len = SamplingDefaults(*defaults), 1000
    receive(engine, CHAT | {"max_tokens": asked}, [3])
    assert engine.bodies[1].get("max_tokens") == left


def test_a_stream_of_which_only_the_role_has_come_is_sent_again():
    received = receive(engine_for(OTHER, TEXT), CHAT, [1])
    assert whole(received) and not received.strategies


def test_reasoning_that_the_client_does_not_want_does_not_cost_the_stream_its_ids():
    received = receive(engine_for(VLLM, THOUGHT + TEXT), CHAT | {"include_reasoning": False}, [8])
    choice = whole(received)[0][0]
    assert (choice["reasoning"], choice["content"], received.strategies) == ("", "".join(TEXT), ["token_ids"])


SCHEMA = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("adapter", "fields", "expected"),
    [
        (
            VLLM,
            TOOLS | {"prompt_cache_key": "a", "unheard_of": 1, "logprobs": True, "max_tokens": "9"},
            "continue",
        ),
        (VLLM, {"seed": 1, "frequency_penalty": 0.5, "n": 2}, "continue"),
        (VLLM, SCHEMA, "replay"),
        (VLLM, SCHEMA | {"n": 2}, "replay"),
        (VLLM, IMAGE | {"temperature": 0}, "replay"),
        (VLLM, {"max_tokens": "many"}, "none"),
        (LLAMA, TOOLS | SCHEMA | IMAGE | {"n": 2}, "continue"),
        (LLAMA, {"grammar": "root ::= [a]+", "seed": -1}, "replay"),
        (FASTDEPLOY, {"prompt_cache_key": "a"}, "continue"),
        (FASTDEPLOY, TOOLS, "replay"),
        (FASTDEPLOY, {"stop": "a", "top_k": 1}, "replay"),
        (FASTDEPLOY, {"seed": 1}, "replay"),
        (OTHER, {}, "replay"),
        (OTHER, {"n": 2}, "none"),
        (OTHER, {"temperature": 0}, "replay"),
    ],
)
def test_the_protection_follows_from_the_engine_and_the_request(adapter, fields, expected):
    engine = ScriptedEngine(adapter, lambda path, body: [])
    assert receive(engine, CHAT | fields).protections == [expected]


@pytest.mark.parametrize("fields", [SCHEMA, IMAGE])
def test_the_plugin_protects_what_token_ids_cannot(fields):
    assert receive(engine_for(VLLM, TEXT, has_plugin=True), CHAT | fields, [3]).strategies == [
        "forced_tokens"
    ]


@pytest.mark.parametrize(
    ("path", "events"),
    [
        (
            "/v1/responses",
            [
                {"type": "response.created", "response": {"usage": None}},
                {"type": "response.output_text.delta", "delta": "a"},
                {
                    "type": "response.incomplete",
                    "response": {"usage": {"input_tokens": 5, "output_tokens": 2}},
                },
            ],
        ),
        (
            "/v1/messages",
            [
                {"type": "message_start", "message": {"usage": {"input_tokens": 5, "output_tokens": 0}}},
                {"type": "content_block_delta"},
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "max_tokens"},
                    "usage": {"output_tokens": 2},
                },
            ],
        ),
    ],
)
def test_another_formats_opening_is_neither_sent_nor_progress_and_its_tokens_are_counted(path, events):
    engine = ScriptedEngine(VLLM, lambda path, body: events)
    received = receive(engine, {}, [1], path=path)
    assert received.events == events and engine.progress_count == 2
    assert (
        received.end.finish_reason,
        received.end.usage.prompt_tokens,
        received.end.usage.completion_tokens,
    ) == ("length", 5, 2)


@pytest.mark.parametrize(("adapter", "strategy"), [(VLLM, "token_ids"), (OTHER, "replay")])
def test_the_text_of_a_resumed_stream_is_passed_on_unparsed_with_the_first_id(monkeypatch, adapter, strategy):
    parsed, parse = [], resume.parse_event
    monkeypatch.setattr(resume, "parse_event", lambda raw: parsed.append(raw) or parse(raw))
    engine = engine_for(adapter, ["<think>", *["Let"] * 100, "</think>", *[" fine"] * 100])
    engine.post_json = lambda path, body: asyncio.sleep(0, {"prompt": ""})
    received = receive(engine, CHAT, [5, 150])
    assert received.strategies == [strategy] * 2 and whole(received) == whole(receive(engine, CHAT))
    assert len({event["id"] for event in received.events}) == 1
    assert len(parsed) < 20 + (150 if strategy == "replay" else 0)


@pytest.mark.parametrize("has_plugin", [False, True])  # with it, calls are not held back
@pytest.mark.parametrize("breaks", [[], [3]])
def test_the_arguments_of_a_call_are_passed_on_unparsed(monkeypatch, has_plugin, breaks):
    parsed, parse = [], relay.parse_event
    for module in (relay, resume):
        monkeypatch.setattr(module, "parse_event", lambda raw: parsed.append(raw) or parse(raw))
    script = [*TEXT, "<call>", "{", "name:find", "arguments:[3", *["arguments:, 4"] * 200, "arguments:]", "}"]
    received = receive(engine_for(VLLM, script, has_plugin=has_plugin), CHAT | TOOLS, breaks)
    assert assemble(received.events)[0]["calls"] == [("find", "[3" + ", 4" * 200 + "]")]
    assert not any(choice.get("token_ids") for event in received.events for choice in event["choices"])
    assert len(parsed) < 20


@pytest.mark.parametrize("finished", [1, 2])
def test_a_stream_without_done_is_whole_only_if_every_choice_has_finished(monkeypatch, finished):
    events = [{"choices": [{"index": index, "text": "a"}]} for index in range(2)]
    events += [
        {"choices": [{"index": index, "text": "", "finish_reason": "stop"}]} for index in range(finished)
    ]
    monkeypatch.setattr(scripted, "encode_stream", lambda events: encode_stream(events)[:-1])
    received = receive(ScriptedEngine(OTHER, lambda path, body: events), {"prompt": "a", "n": 2})
    assert (received.end is not None, received.failure is None) == (finished == 2, finished == 2)
