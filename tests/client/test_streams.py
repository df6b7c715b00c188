"""The stream client and the load, against a server that sends scripted events."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from fastdeploy_dp.client.drill_streams import (
    DrillRequest,
    SteadyLoad,
    make_chat_requests,
    make_requests,
    record_references,
    send_request,
)
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.errors import OperationError


def event(content):
    return f"data: {json.dumps(content)}\n\n".encode()


REQUEST = DrillRequest("a", 2, seed=7)
FIRST = event({"choices": [{"text": "x", "token_ids": [1], "finish_reason": None}], "usage": None})
LAST = event({"choices": [{"text": "y", "token_ids": [2], "finish_reason": "length"}]})
USAGE = event({"choices": [], "usage": {"completion_tokens": 2}})
DONE = b"data: [DONE]\n\n"


def script(*parts):
    async def handler(request):
        response = web.StreamResponse(headers={"x-dp-rank": "3"})
        await response.prepare(request)
        for part in parts:
            await (response.write(part) if isinstance(part, bytes) else part(request, response))
        return response

    return handler


@asynccontextmanager
async def client_of(handler, token_timeout=30):
    async with (
        RawTestServer(handler) as server,
        StreamClient(
            [f"http://127.0.0.1:{server.port}"], "m", api_key="k", token_timeout=token_timeout
        ) as client,
    ):
        yield client


def ask(handler, token_timeout=30):
    async def run():
        async with client_of(handler, token_timeout) as client:
            return await send_request(client, REQUEST)

    return asyncio.run(run())


def test_a_whole_stream_is_read_however_it_is_split(monkeypatch):
    monkeypatch.setenv("http_proxy", "not a proxy")

    async def check(request, _):
        assert request.headers["Authorization"] == "Bearer k"
        assert {"model": "m", "seed": 7, "ignore_eos": True}.items() <= (await request.json()).items()

    response = ask(script(check, b": waiting\n\n", FIRST[:9], FIRST[9:] + LAST, USAGE, DONE))
    assert (response.token_ids, response.text, response.failure) == ((1, 2), "xy", None)


def test_data_may_span_lines_and_the_last_event_may_lack_its_blank_line():
    two_lines = FIRST.replace(b', "usage"', b',\r\ndata: "usage"')
    response = ask(script(two_lines, LAST, USAGE, DONE.rstrip()))
    assert (response.text, response.failure) == ("xy", None)


async def cut(request, _):
    request.transport.close()


@pytest.mark.parametrize(
    ("parts", "failure"),
    [
        ([FIRST, cut], "broke"),
        ([FIRST, LAST, USAGE], "without [DONE]"),
        ([FIRST, event({"error": {"message": "no rank"}}), DONE], "error event: no rank"),
        ([FIRST, FIRST, USAGE, DONE], "no finish_reason"),
        ([FIRST, FIRST, LAST, USAGE, DONE], "usage does not count"),
        ([FIRST, LAST, DONE], "usage does not count"),
        ([FIRST, LAST, USAGE, DONE, FIRST], "after [DONE]"),
        ([b"data: {\n\n"], "malformed event"),
        ([b"data: ", b"x" * (16 << 20)], "larger than"),
    ],
)
def test_a_broken_stream_is_a_failure(parts, failure):
    assert failure in ask(script(*parts)).failure


def test_comments_do_not_keep_a_stream_without_tokens_waiting_for_ever():
    async def comments(request, response):
        while request.transport and not request.transport.is_closing():
            await response.write(b": waiting\n\n")
            await asyncio.sleep(0)

    response = ask(script(comments), token_timeout=0.2)
    assert response.failure == "no token for 0.2 s" and response.longest_pause >= 0.19


WHOLE = script(FIRST, LAST, USAGE, DONE)
TOOLS, SCHEMA = make_chat_requests(8)[1:]


def refuse(status):
    async def handler(_):
        return web.json_response({"error": {"message": "no"}}, status=status)

    return handler


def chat(finish_reason, **delta):
    return script(event({"choices": [{"delta": delta, "finish_reason": finish_reason}]}), DONE)


def references(*answers):
    """Each answer is a request, and the handler for it."""
    requests, handlers = map(list, zip(*answers, strict=True))

    async def in_turn(request):
        return await handlers.pop(0)(request)

    async def run():
        async with client_of(in_turn) as client:
            return await record_references(client, requests, concurrency=1)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("handler", "reason"),
    [(refuse(400), "HTTP 400: no"), (chat("stop", content="Sunny"), "the answer had no tool call")],
)
def test_a_kind_that_is_not_offered_is_left_out(handler, reason):
    kept, skipped = references((REQUEST, WHOLE), (TOOLS, handler))
    assert (list(kept), skipped) == ([REQUEST], {"tools": reason})


def test_json_that_is_cut_off_at_max_tokens_is_a_reference_too():
    kept, skipped = references((SCHEMA, chat("length", content='{"ci')))
    assert (kept[SCHEMA].text, skipped) == ('{"ci', {})


@pytest.mark.parametrize(
    ("asked", "handler", "message"),
    [
        (TOOLS, refuse(401), "set FD_DP_API_KEY"),
        (TOOLS, refuse(429), "a tools request failed .* HTTP 429: no"),
        (TOOLS, refuse(500), "HTTP 500"),
        (TOOLS, script(FIRST), r"without \[DONE]"),
        (TOOLS, chat("tool_calls", tool_calls=[{"function": {"arguments": "{"}}]), "not complete JSON"),
        (SCHEMA, chat("stop", content="Oslo"), "not complete JSON"),
        (DrillRequest("b", 2), refuse(400), "a text request failed"),  # another of its kind was answered
    ],
)
def test_any_other_failure_of_a_reference_stops_the_drill(asked, handler, message):
    with pytest.raises(OperationError, match=message):
        references((REQUEST, WHOLE), (asked, handler))


def test_a_drill_needs_at_least_one_kind():
    with pytest.raises(OperationError, match="HTTP 404"):
        references((REQUEST, refuse(404)), (TOOLS, refuse(404)))


def test_the_load_keeps_its_streams_open_and_accounts_for_each():
    begun = []

    async def run():
        all_open = asyncio.Event()

        async def wait_for_the_others(*_):
            begun.append(None)
            if len(begun) == 5:
                all_open.set()
            await asyncio.wait_for(all_open.wait(), 30)

        async with (
            client_of(script(FIRST, wait_for_the_others, LAST, USAGE, DONE)) as client,
            SteadyLoad(client, [REQUEST], 5) as load,
        ):
            return [await load.collect(), await load.collect(), await load.finish(), await load.collect()]

    batches = asyncio.run(run())
    assert all(len(batch) >= 5 for batch in batches[:3]) and batches[3] == []
    assert [response.failure for batch in batches for response in batch] == [None] * len(begun)


def test_questions_are_greedy_and_seeded_and_end_at_different_times():
    requests = make_requests(64)
    assert {request.seed is None for request in requests} == {True, False}
    assert sorted({request.max_tokens for request in requests}) == list(range(36, 65, 4))
