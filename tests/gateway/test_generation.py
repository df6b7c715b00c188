"""What each parameter does. The tiny model's token n is byte n, so a bias can dictate its text."""

import math

import pytest

from harness.tiny_models import EOS
from tests.gateway.clients import HELLO

A, B = b"ab"
TWO_LETTERS = {A: 100, B: 100}
MIXED = {"logit_bias": TWO_LETTERS, "temperature": 5, "seed": 1, "max_tokens": 40}


def answer(served, **body):
    response = served.complete(**{"return_token_ids": True, "temperature": 0, "max_tokens": 40, **body})
    assert response.status_code == 200, response.text
    return response.json()


def choice(served, **body):
    return answer(served, **body)["choices"][0]


def ids(served, **body):
    return choice(served, **body)["token_ids"]


def test_the_model_is_listed_and_found(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 8192)
    assert client.models.retrieve("tiny") == model


def test_a_completion_has_sixteen_tokens_unless_told(client):
    result = client.completions.create(model="tiny", prompt="Once", extra_body={"ignore_eos": True})
    assert (result.object, result.model, result.choices[0].finish_reason) == (
        "text_completion",
        "tiny",
        "length",
    )
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.usage.total_tokens) == (
        4,
        16,
        20,
    )


def test_a_seed_fixes_the_draws(served):
    first, again, other = (ids(served, temperature=2, seed=seed) for seed in (7, 7, -(10**30)))
    assert first == again != other
    assert ids(served, temperature=2) != ids(served, temperature=2)


@pytest.mark.parametrize(
    "narrowing", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-300}], ids=str
)
def test_the_narrowest_sampling_is_greedy(served, narrowing):
    hot = {"temperature": 5, "seed": 1}
    assert ids(served, **hot | narrowing) == ids(served) != ids(served, **hot)


@pytest.mark.parametrize(
    ("name", "value"), [("presence_penalty", 2), ("frequency_penalty", 2), ("repetition_penalty", 5)]
)
def test_a_penalty_brings_more_distinct_tokens(served, name, value):
    assert len(set(ids(served, max_tokens=100, **{name: value}))) > len(set(ids(served, max_tokens=100)))


def test_a_bias_forces_or_bans_a_token(served):
    assert choice(served, logit_bias={A: 100}, max_tokens=3)["text"] == "aaa"
    favourite = ids(served)[0]
    assert favourite not in ids(served, logit_bias={favourite: -100})


def test_the_end_token_stops_unless_ignored_or_too_early(served):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 9}
    ended = choice(served, **eager, ignore_eos=False)
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([EOS], "", "stop")
    assert ids(served, **eager) == [EOS] * 9
    assert ids(served, **eager, ignore_eos=False, min_tokens=5).index(EOS) == 5
    assert choice(served, **eager, skip_special_tokens=False)["text"] == "<|im_end|>" * 9


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize(
    ("stop", "mark"),
    [({"stop": "bba"}, "bba"), ({"stop": ["", "x", "ba"]}, "ba"), ({"stop_token_ids": [B]}, "b")],
)
def test_a_stop_cuts_the_text_streamed_and_not(served, stop, mark, include):
    before, found, _ = choice(served, **MIXED)["text"].partition(mark)
    request = {**MIXED, **stop, "include_stop_str_in_output": include}
    cut = choice(served, **request)
    assert found
    assert (cut["text"], cut["finish_reason"]) == (before + mark * include, "stop")
    assert served.stream(**request).whole()[:2] == (cut["token_ids"], cut["text"])


def test_a_stop_string_waits_for_min_tokens(served):
    assert ids(served, logit_bias={A: 100}, stop="a", min_tokens=5) == [A] * 5


def test_half_a_stop_string_at_the_end_is_still_sent(served):
    assert served.stream(logit_bias={A: 100}, stop="aaaab", max_tokens=3).read().text == "aaa"


def test_choices_are_numbered_by_prompt_then_sample(served):
    request = {"n": 2, "temperature": 2, "seed": 3, "max_tokens": 8}
    both = answer(served, prompt=["one", [1, 2, 3, 4]], **request)
    apart = [
        c for prompt in ("one", [1, 2, 3, 4]) for c in answer(served, prompt=prompt, **request)["choices"]
    ]
    assert both["choices"] == [{**c, "index": index} for index, c in enumerate(apart)]
    assert len({tuple(c["token_ids"]) for c in apart}) == 4
    assert (both["usage"]["prompt_tokens"], both["usage"]["completion_tokens"]) == (7, 32)


def test_a_repeated_prompt_is_cached_within_its_salt(served):
    def cached(**body):
        return answer(served, prompt="c" * 100, **body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="x"), cached(cache_salt="x", n=2)] == [0, 96, 0, 96]


def test_prompts_are_scored_as_lm_eval_expects(client, served):
    greedy = choice(served, prompt=[1, 2, 3], max_tokens=4, logprobs=0)
    prompt = [1, 2, 3, *greedy["token_ids"]]
    result = client.completions.create(
        model="tiny", prompt=[prompt, prompt[:2]], echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    long, short = (c.logprobs for c in result.choices)
    assert [len(column) for _, column in long] == [8] * 4
    assert len(short.tokens) == 3
    assert long.token_logprobs[0] is long.top_logprobs[0] is None
    assert long.token_logprobs[3:7] == pytest.approx(greedy["logprobs"]["token_logprobs"], abs=1e-4)
    assert long.token_logprobs[3:] == [max(top.values()) for top in long.top_logprobs[3:]]


def test_a_prompt_can_be_scored_without_an_answer(served):
    for _ in ("computed", "with its blocks cached"):
        result = answer(served, prompt="score me " * 5, echo=True, logprobs=0, max_tokens=0)
        (scored,) = result["choices"]
        assert scored["text"] == "".join(scored["logprobs"]["tokens"]) == "score me " * 5
        assert scored["logprobs"]["text_offset"] == list(range(45))
        assert all(value < 0 for value in scored["logprobs"]["token_logprobs"][1:])
        assert result["usage"]["completion_tokens"] == 0


def test_chat_logprobs_list_the_best_alternatives_with_their_bytes(client):
    (result,) = client.chat.completions.create(
        model="tiny", messages=HELLO, logprobs=True, top_logprobs=20, temperature=0, max_completion_tokens=6
    ).choices
    entries = result.logprobs.content
    assert b"".join(bytes(e.bytes) for e in entries).decode(errors="replace") == result.message.content
    for entry in entries:
        values = [top.logprob for top in entry.top_logprobs]
        assert len(values) == 20 and values == sorted(values, reverse=True) and values[0] == entry.logprob
        assert sum(map(math.exp, values)) <= 1.0001


def test_a_stream_adds_up_to_the_whole_answer(served):
    request = {"temperature": 3, "seed": 5, "max_tokens": 200, "echo": True, "logprobs": 2}
    whole, stream = answer(served, **request), served.stream(**request).read()
    (expected,) = whole["choices"]
    assert (stream.text, stream.token_ids) == (expected["text"], expected["token_ids"])
    for name, column in expected["logprobs"].items():
        assert [item for c in stream.choices for item in c["logprobs"][name]] == column
    assert [c["finish_reason"] for c in stream.choices] == [None] * 199 + ["length"]
    assert stream.done and stream.events[-1]["choices"] == [] and stream.events[-1]["usage"] == whole["usage"]
    assert len({event["id"] for event in stream.events}) == 1


def test_usage_is_streamed_only_as_asked(served):
    def counts(**options):
        events = served.stream(max_tokens=3, stream_options=options).read().events
        return [event["usage"]["completion_tokens"] for event in events if "usage" in event]

    assert counts() == counts(continuous_usage_stats=True) == []
    assert counts(include_usage=True) == [3]
    assert counts(include_usage=True, continuous_usage_stats=True) == [1, 2, 3, 3]


def test_messages_of_every_form_reach_the_template(served):
    def prompt(messages, **body):
        request = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **body}
        tokens = served.post("/v1/chat/completions", request).json()["prompt_token_ids"]
        return bytes(token if token < 256 else ord("|") for token in tokens).decode()

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    assert prompt(messages) == "|system\na\nb|\n|assistant\n|\n|assistant\n"
    assert prompt(HELLO, add_generation_prompt=False) == "|user\nHello|\n"


def test_harmless_oddities_change_nothing(served):
    nulls = dict.fromkeys(
        ["stop", "logprobs", "n", "seed", "logit_bias", "stream", "stream_options", "tools"]
    )
    idle = {"user": "me", "new_field": [1], "response_format": {"type": "text"}, "suffix": "", "best_of": 1}
    quoted = {"max_tokens": "40", "temperature": "0", "top_k": -1.0}
    assert ids(served, **nulls) == ids(served, **idle) == ids(served, **quoted) == ids(served)
    with_bom = served.request("POST", "/v1/completions", data='{"prompt": "Once"}'.encode("utf-8-sig"))
    assert with_bom.status_code == 200


@pytest.mark.parametrize("stop", [None, 'é"'])
def test_a_stream_of_bare_text_equals_one_with_token_ids(served, stop):
    # The two take different ways through the server. These bytes make half characters and JSON escapes.
    body = {"seed": 3, "max_tokens": 200, "stop": stop, "logit_bias": dict.fromkeys('é"'.encode(), 100)}
    body |= {"temperature": 5, "n": 2}
    bare, rich = (served.stream(**body, return_token_ids=ids).read() for ids in (False, True))

    def chunks(stream, index):
        pairs = [(c["text"], c["finish_reason"]) for c in stream.choices if c["index"] == index]
        return [pair for pair in pairs if any(pair)]

    assert [chunks(bare, index) for index in (0, 1)] == [chunks(rich, index) for index in (0, 1)]
    assert bare.events[-1]["usage"] == rich.events[-1]["usage"]
    assert ("stop" in {choice["finish_reason"] for choice in bare.choices}) == bool(stop)
