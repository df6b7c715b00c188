"""The worker's pure parts: what a job asks for, and how chunks are joined."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.platforms.runpod_jobs import (
    JobError,
    JobRequest,
    as_chunks,
    as_text,
    read_event,
    read_input,
)


@pytest.mark.parametrize(
    ("job", "param"),
    [
        (None, "input"),
        ({}, "input"),
        ({"prompt": None}, "input"),
        ({"openai_input": {"seed": 1}}, "input"),
        ({"prompt": "Hi", "sampling_params": 3}, "sampling_params"),
        ({"openai_route": "/v1/completions"}, "openai_input"),
        ({"openai_route": "/v1/completions", "openai_input": "{}"}, "openai_input"),
        *(
            ({"openai_route": route, "openai_input": {}}, "openai_route")
            for route in (
                "@host.invalid/",
                "/v1/models/../../status",
                "/v1/load_lora_adapter",
                "",
                ["/health"],
            )
        ),
    ],
)
def test_an_input_of_no_known_shape_names_its_field(job, param):
    with pytest.raises(JobError, match=f"^{param}: "):
        read_input(job, "tiny", streaming=True)


def test_a_shorthand_takes_nested_sampling_params_and_keeps_a_named_model():
    job = {"prompt": "Hi", "seed": 1, "model": "poet", "sampling_params": {"max_tokens": 5, "seed": 2}}
    body = {"prompt": "Hi", "seed": 1, "model": "poet", "max_tokens": 5}
    assert read_input(job, "tiny", streaming=True) == JobRequest("/v1/completions", body, raw_events=False)


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1}


@pytest.mark.parametrize(
    ("job", "route", "body"),
    [
        ({"openai_input": CHAT}, "/v1/chat/completions", CHAT),
        ({"openai_route": None, "openai_input": {"prompt": "Hi"}}, "/v1/completions", {"prompt": "Hi"}),
        ({"openai_route": "/v1/chat/completions", **CHAT}, "/v1/chat/completions", CHAT),
        ({"openai_route": "/chat/completions", "openai_input": {}, **CHAT}, "/v1/chat/completions", CHAT),
        ({"openai_route": "/v1/embeddings", "input": "Hi"}, "/v1/embeddings", {"input": "Hi"}),
    ],
)
def test_the_route_and_the_envelope_can_each_be_left_out(job, route, body):
    request = read_input(job, "tiny", streaming=True)
    assert (request.route, request.body) == (route, {**body, "model": "tiny"})


def test_with_streaming_off_no_request_asks_for_it():
    asked = {"prompt": "Hi", "stream": True, "stream_options": {"include_usage": True}}
    call = read_input({"openai_route": "/v1/completions", "openai_input": asked}, "tiny", streaming=False)
    assert call.body == {"prompt": "Hi", "model": "tiny"}


DELTAS = st.one_of(
    st.fixed_dictionaries({"content": st.text("ab")}),
    st.sampled_from(
        [{"role": "assistant", "content": ""}, {"content": "a", "tool_calls": [{"index": 0}]}, {}]
    ),
)
CHOICES = st.fixed_dictionaries(
    {
        "index": st.integers(0, 1),
        "delta": DELTAS,
        "finish_reason": st.sampled_from([None, None, None, "stop"]),
    },
    optional={"token_ids": st.lists(st.integers(0, 3), max_size=2), "logprobs": st.just({"content": [1]})},
)


@given(st.lists(st.fixed_dictionaries({"choices": st.lists(CHOICES, max_size=1)})))
def test_joining_chunks_changes_nothing_that_a_client_adds_up(chunks):
    def added_up(chunks):
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        return (
            [(c["index"], letter) for c in choices for letter in c["delta"].get("content", "")],
            [(c["index"], token) for c in choices for token in c.get("token_ids", ())],
            [c for c in choices if c["finish_reason"] or "logprobs" in c or c["delta"].keys() != {"content"}],
            len(chunks) - len(choices),
        )

    events = [read_event(f"data: {data}".encode()) for data in (*map(json.dumps, chunks), "[DONE]")]
    assert added_up(as_chunks(events)) == added_up(chunks)


def test_raw_events_keep_their_names_and_lose_only_comments():
    named = 'event: response.created\ndata: {"text": "a\u2028b"}'
    assert read_event(b": waiting") is None
    assert as_text([read_event(f": waiting\n{named}".encode())]) == f"{named}\n\n"
