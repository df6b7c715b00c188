"""Continuing a text at every point where it can break, and reading events however they are cut."""

from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.streams.events import IncompleteAnswer
from fastdeploy_dp.external.streams.relay import CompletionRelay
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.ipc.openai_wire import Usage
from tests.external.doubles import toy
from tests.external.scripted import ScriptedEngine, encode_stream, receive

VLLM, LLAMA, FASTDEPLOY = map(ENGINE_ADAPTERS.get, ("vllm", "llama", "fastdeploy"))


def events_of(adapter, request):
    """With a stop string, vLLM's text lags its ids by a fixed length.

    llama-server holds back whole tokens while the text ends in the beginning of a stop string. It sends no
    ids, and no event for a token that ends within a character.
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
            yield {"choices": [choice], "timings": {"predicted_n": len(ids), "prompt_n": len(prompt)}}
    yield {"choices": [], "usage": toy.usage(prompt, ids)}


def toy_engine(adapter):
    return ScriptedEngine(adapter, lambda path, body: events_of(adapter, body), toy)


def answer(adapter, body, breaks):
    received = receive(toy_engine(adapter), body, breaks)
    assert received.end and received.data.endswith(b"data: [DONE]\n\n")
    *events, last = received.events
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


def packed_events(request, size, withheld):
    """FastDeploy's events: `size` tokens in each, and none for the token at the position `withheld`."""
    prompt, count, choices = request.get("prompt_token_ids") or request["prompt"], request["max_tokens"], []
    yield {"choices": [{"text": "", "prompt_token_ids": prompt}]}
    for done, (token, text) in enumerate(toy.generate(prompt, count), 1):
        if len(prompt) + done != withheld or done == count:
            reason = "length" if done == count else None
            choices.append({"text": text, "completion_token_ids": [token], "finish_reason": reason})
        if len(choices) == size or done == count:
            yield {"choices": choices, "usage": toy.usage(prompt, [0] * done)}
            choices = []
    yield {"choices": [], "usage": toy.usage(prompt, [0] * count)}


@given(st.integers(1, 5), st.integers(0, 20), st.lists(st.integers(0, 8), max_size=3), st.booleans())
def test_packed_tokens_are_continued_unless_one_was_withheld(size, withheld, breaks, asks_for_counts):
    def run(breaks):
        engine = ScriptedEngine(FASTDEPLOY, lambda path, body: packed_events(body, size, withheld))
        options = {"include_usage": True, "continuous_usage_stats": asks_for_counts}
        received = receive(engine, {"prompt": [97], "max_tokens": 30, "stream_options": options}, breaks)
        return received, "".join(choice["text"] for event in received.events for choice in event["choices"])

    with patch.object(toy, "fault", lambda name: None):
        (received, text), (_, unbroken) = run(breaks), run([])
    assert text == unbroken if received.end else unbroken.startswith(text) and withheld > 1


@given(st.lists(st.integers(1, 40), min_size=1), st.sampled_from([b"\n", b"\r\n"]))
def test_events_are_read_however_the_bytes_are_cut(sizes, newline):
    clean = b"".join(encode_stream(events_of(VLLM, {"prompt": [1], "max_tokens": 8})))
    data, items = (b": ping\n\n" + clean).replace(b"\n", newline), []
    stream = CompletionRelay(
        None, toy_engine(VLLM), SentEvents(), lambda events, tokens: items.append(events), 0
    )
    for size in [*sizes, len(data)]:
        stream.feed(data[:size])
        data = data[size:]
    ending = stream.close()
    assert b"".join(items) + ending.last_events == clean
    assert (ending.finish_reason, ending.usage) == ("length", Usage(prompt_tokens=1, completion_tokens=8))


def test_a_stream_that_ends_without_a_finish_reason_is_not_taken_as_whole():
    stream = CompletionRelay(None, toy_engine(VLLM), SentEvents(), lambda events, tokens: None, 0)
    stream.feed(b'data: {"choices": [{"text": "a"}]}\n\n')
    with pytest.raises(IncompleteAnswer):
        stream.close()
