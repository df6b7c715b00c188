"""Continuing a stream at every point where it can break, and reading events however they are cut."""

import asyncio
import copy
import json
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.resume import ResumedStream, is_resumable
from fastdeploy_dp.external.streams import IncompleteAnswer, PassthroughStream, ResumableStream
from fastdeploy_dp.gateway.proxy.job import ProxyJob
from fastdeploy_dp.ipc.proxy import ProxyRequest, ResponseEnd, StreamChunk, StreamStart
from tests.external.doubles import toy

VLLM, LLAMA = ENGINE_ADAPTERS["vllm"], ENGINE_ADAPTERS["llama"]


def events_of(adapter, request):
    """With a stop string, vLLM's text lags its ids by a fixed length.

    llama-server holds back whole tokens while the text ends in the beginning of a stop string. It also skips
    the ids of tokens that end within a character.
    """
    prompt, stops, count = request["prompt"], request.get("stop", []), request["max_tokens"]
    lag = max(map(len, stops), default=1) - 1
    ids, sent, reason = [], "", None
    while not reason:
        ids.append(toy.next_token(prompt + ids))
        text = toy.detokenize(prompt + ids)[len(toy.detokenize(prompt).rstrip("\ufffd")) :]
        whole, text = not text.endswith("\ufffd"), text.rstrip("\ufffd")
        found = [text.index(stop) for stop in stops if stop in text]
        reason = "stop" if found else "length" if len(ids) == count else None
        if adapter is VLLM:
            safe = max(len(text) - lag, 0)
        else:
            may_stop = any(text.endswith(stop[:end]) for stop in stops for end in range(1, len(stop)))
            safe = len(sent) if may_stop or not whole else len(text)
        new = text[len(sent) : min(found) if found else None if reason else safe]
        sent += new
        choice = {"text": new, "finish_reason": reason}
        if adapter is VLLM:
            yield {"choices": [{**choice, "token_ids": ids[-1:], "prompt_token_ids": prompt}]}
        elif whole or reason:
            choice["logprobs"] = {"content": [{"id": ids[-1]}]}
            yield {"choices": [choice], "timings": {"predicted_n": len(ids), "prompt_n": len(prompt)}}
    yield {"choices": [], "usage": toy.usage(prompt, ids)}


def encode_stream(events):
    return [b"data: %b\n\n" % json.dumps(event).encode() for event in events] + [b"data: [DONE]\n\n"]


async def post_json(path, body):
    if path == "/tokenize":
        return {"tokens": toy.tokenize(body.get("prompt") or body["content"])}
    return dict.fromkeys(["prompt", "content"], toy.detokenize(body["tokens"]))


def answer(adapter, body, breaks):
    """What a client gets if one attempt after another breaks after these numbers of events."""
    job = ProxyJob(backend=None, arrived=0, listener=None, request=ProxyRequest(0, "", "", {}, b""))
    received, ends = [], []

    def take(item):
        if isinstance(item, StreamStart):
            job.resume_state = item.trail
        elif isinstance(item, StreamChunk):
            job.record(item)
            received.extend(item.data.split(b"\n\n")[:-1])
        else:
            ends.append(item)

    for limit in [*breaks, None]:
        if ends:
            break
        if job.has_sent:
            stream = ResumedStream(0, adapter, take, body, copy.deepcopy(job.resume_state))
            request = asyncio.run(
                stream.build_request(SimpleNamespace(post_json=post_json, max_model_len=toy.MAX_LEN))
            )
        else:
            stream, request = ResumableStream(0, adapter, take, client_wants_ids=False), body
        for data in encode_stream(events_of(adapter, request))[:limit] if request else ():
            stream.feed(data)
    assert len(ends) == 1 and received.pop() == b"data: [DONE]"
    *events, last = (json.loads(event[6:]) for event in received)
    choices = [event["choices"][0] for event in events]
    return (
        "".join(c["text"] for c in choices),
        [c["finish_reason"] for c in choices if c["finish_reason"]],
        last["usage"],
    )


@given(
    st.sampled_from([VLLM, LLAMA]),
    st.text("abc", min_size=1, max_size=3),
    st.integers(1, 40),
    st.lists(st.sampled_from(["cat on", "🙂 a", "t,", "猫猫", "never to be said"]), max_size=1),
    st.lists(st.integers(0, 30), max_size=3),
)
@example(LLAMA, "a", 6, ["🙂 a"], [3])
@example(LLAMA, "a", 13, ["t,"], [4, 2])  # the second break comes while " sat" may begin the stop string
def test_a_stream_is_the_same_wherever_and_however_often_it_breaks(adapter, prompt, count, stops, breaks):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = {"prompt": toy.tokenize(prompt), "max_tokens": count, "stop": stops, **options}
    (text, reasons, usage), expected = answer(adapter, body, breaks), answer(adapter, body, [])
    if stops and expected[1] == ["stop"]:
        assert (text, reasons) == expected[:2]
    elif not stops:
        assert (text, reasons, usage) == expected
    else:  # text that was held back, and whose ids were lost, is made again from what is left of the limit
        assert expected[0].startswith(text) and (reasons, usage) == expected[1:]


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from([b"\n", b"\r\n"]))
def test_events_are_read_however_the_bytes_are_cut(sizes, newline):
    clean = b"".join(encode_stream(events_of(VLLM, {"prompt": [1], "max_tokens": 8})))
    data, items = (b": ping\n\n" + clean).replace(b"\n", newline), []
    stream = PassthroughStream(0, VLLM, items.append, has_choices=True)
    for size in [*sizes, len(data)]:
        stream.feed(data[:size])
        data = data[size:]
    assert b"".join(item.data for item in items[:-1]) == clean
    assert items[-1] == ResponseEnd(0, "length", 1, 0, 8)


def test_a_stream_that_ends_without_a_finish_reason_is_not_taken_as_whole():
    stream = PassthroughStream(0, VLLM, lambda item: None, has_choices=True)
    stream.feed(b'data: {"choices": [{"text": "a"}]}\n\n')
    with pytest.raises(IncompleteAnswer):
        stream.close()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 0.7, "n": 1, "presence_penalty": 0.0, "seed": None, "logprobs": False}, True),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}, True),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"max_tokens": "9"}, False),
        *(
            ({name: value}, False)
            for name, value in [
                ("seed", 1),
                ("n", 2),
                ("logprobs", 0),
                ("frequency_penalty", 0.5),
                ("tools", [{}]),
                ("response_format", {"type": "json_object"}),
                ("unheard_of", 1),
                ("stream", False),
            ]
        ),
    ],
)
def test_only_plain_text_can_be_continued(fields, expected):
    assert is_resumable({"prompt": "a", "stream": True, **fields}, VLLM) is expected
