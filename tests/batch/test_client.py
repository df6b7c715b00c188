"""`BatchClient`, against servers that fail on cue."""

import asyncio
import base64
import io
import os
import pickle
import signal
import time
from collections import namedtuple
from dataclasses import dataclass
from email.utils import formatdate

import numpy as np
import pytest
from aiohttp import web
from PIL import Image

from fastdeploy_dp import BatchClient, BatchError, ConfigError, RequestError
from fastdeploy_dp.client.batch.sender import RetryPolicy
from harness.deployment import wait_for
from tests.batch.scripted_server import hang_up, never_answer, refusal

PROMPTS = [f"p{number}" for number in range(40)]
ANSWERS = [prompt.upper() for prompt in PROMPTS]


def client(url, **options):
    return BatchClient(url, "echo", **{"backoff": 0.001, **options})


def test_texts_come_in_the_order_of_the_requests_and_concurrency_is_bounded(server, monkeypatch):
    async def wait_for_all_others(request):
        while len(server.bodies) < len(PROMPTS):
            await asyncio.sleep(0.01)

    monkeypatch.setenv("http_proxy", "not a proxy")
    server.script = {prompt: [wait_for_all_others] for prompt in PROMPTS[:3]}
    assert client(server.url + "/v1", concurrency=4).infer(iter(PROMPTS)) == ANSWERS
    assert server.most_open == 4
    assert client(server.url).infer([]) == []


def test_an_answer_tells_that_it_was_cut_off_and_is_still_a_string(server):
    answers = pickle.loads(pickle.dumps(client(server.url, max_tokens=2).infer(["ok", "long"])))
    assert answers == ["OK", "LO"] and [each.is_cut_off for each in answers] == [False, True]
    assert client(server.url).infer(answers) == ["OK", "LO"]


def test_both_forms_work_inside_a_running_loop(server):
    async def cell():
        return client(server.url).infer(["a"]), await client(server.url).ainfer(["b"])

    assert asyncio.run(cell()) == (["A"], ["B"])


def test_a_request_overrules_the_clients_defaults(server):
    @dataclass(slots=True)
    class Page:
        prompt: str
        max_tokens: int | None = None
        request_timeout: float = 60

    server.key = "k"
    extra = {"skip_special_tokens": False}
    texts = client(server.url, api_key="k", concurrency=1, max_tokens=3, extra_body=extra).infer(
        [
            Page("first"),
            namedtuple("Row", "prompt max_tokens")("second", np.int64(4)),
            {"messages": [{"role": "user", "content": "x"}], "temperature": 0, "extra_body": {"top_k": 2}},
            {"prompt": "raw", "url": "/v1/completions", "stream": True, "image": float("nan")},
        ]
    )
    assert texts == ["FIR", "SECO", "X", "RAW"]
    usual = {"model": "echo", "max_tokens": 3, **extra}
    assert server.bodies[0] == {**usual, "messages": [{"role": "user", "content": "first"}]}
    assert server.bodies[2].items() >= {**usual, "temperature": 0, "top_k": 2}.items()
    assert server.bodies[3] == {**usual, "prompt": "raw"}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_an_image_arrives_with_its_pixels_however_it_is_given(server, tmp_path):
    grey = Image.new("L", (8, 4), 100)
    (tmp_path / "page.jpg").write_bytes(saved(grey, "JPEG"))
    deep = Image.fromarray(np.full((4, 8), 100 * 256, np.uint16))
    images = [grey, grey.convert("CMYK"), deep, tmp_path / "page.jpg", str(tmp_path / "page.jpg")]
    images += [saved(grey, "PNG"), saved(grey, "BMP"), saved(deep, "TIFF")]
    client(server.url).infer({"prompt": "read", "image": image} for image in images)
    assert len(server.bodies) == len(images)
    for body in server.bodies:
        picture, text = body["messages"][0]["content"]
        head, data = picture["image_url"]["url"].split(",")
        got = Image.open(io.BytesIO(base64.b64decode(data)))
        assert head == f"data:image/{got.format.lower()};base64" and got.format in ("PNG", "JPEG")
        assert (got.size, got.convert("L").getpixel((0, 0)), text["text"]) == ((8, 4), 100, "read")


def test_an_image_needs_no_prompt_and_the_callers_own_objects_are_not_sent(server, caplog):
    request = {"image": Image.new("L", (2, 2)), "page": object(), "top_k": 1}
    assert client(server.url).infer([request, request]) == ["AN IMAGE"] * 2
    assert server.bodies[0].keys() == {"model", "messages", "top_k"} and "page" in request
    assert [part["type"] for part in server.bodies[0]["messages"][0]["content"]] == ["image_url"]
    assert caplog.text.count("'page' of a request is not JSON") == 1


def test_failures_name_their_cause_and_lose_no_other_result(server, tmp_path):
    async def web_page(request):
        return web.Response(text="<html>")

    async def deep_error(request):
        return web.Response(status=400, text="[" * 100_000)

    page = Image.new("L", (2, 2))
    server.script = {
        "deep": [deep_error],
        "refused": [refusal(400)],
        "slow": [never_answer] * 2,
        "page": [web_page] * 2,
    }
    failing = [
        ("refused", "HTTP 400: not now"),
        ({"prompt": "slow", "timeout": 0.05}, "within 0.05 s"),
        ("page", "without a valid answer: <html>"),
        ("deep", "HTTP 400: [[["),
        (7, "expected a mapping"),
        ({"max_tokens": 1}, "either prompt or messages"),
        ({"prompt": "x", "seed": object()}, "cannot be written as JSON"),
        ({"prompt": "x", "image": tmp_path / "gone.png"}, "is not a file"),
        ({"prompt": "x", "image": b"text"}, "is not an image"),
        ({"prompt": "x", "image": saved(page, "TIFF", save_all=True, append_images=[page])}, "2 pages"),
    ]
    with pytest.raises(BatchError, match="10 of 12 requests failed") as caught:
        client(server.url, retries=1).infer(["a", *(request for request, _ in failing), "b"])
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.texts == ["A", *[None] * len(failing), "B"]
    for place, (_, cause) in enumerate(failing, 1):
        assert cause in str(error.errors[place])
    assert (error.errors[1].code, error.errors[1].status) == ("http_error", 400)
    assert server.prompts.count("refused") == 1

    text, failure = client(server.url).infer(["a", 7], return_exceptions=True)
    assert text == "A" and isinstance(failure, RequestError)


def test_failures_that_may_pass_are_retried_no_sooner_than_the_server_asks(server):
    server.script["a"] = [refusal(429, retry_after=0.3), refusal(500), hang_up]
    assert client(server.url, retries=3).infer(["a"]) == ["A"]
    assert len(server.times) == 4 and server.times[1] - server.times[0] >= 0.3

    server.script["b"] = [refusal(503)] * 9
    (failure,) = client(server.url, retries=2).infer(["b"], return_exceptions=True)
    assert failure.status == 503 and server.prompts.count("b") == 3


def test_the_pause_doubles_up_to_its_limit_and_follows_the_headers():
    retries = RetryPolicy(count=6, backoff=1, max_backoff=10)
    for done, longest in enumerate([1, 2, 4, 8, 10, 10]):
        assert 0.75 * longest <= retries.pause(done, 503, {}) <= longest
    assert retries.pause(6, 503, {}) is None
    assert retries.pause(1, 500, {}) and retries.pause(2, 500, {}) is None
    assert retries.pause(0, 429, {"retry-after": "20", "retry-after-ms": "30000"}) == 30
    assert 60 < retries.pause(0, 429, {"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert all(retries.pause(0, 429, {"retry-after": odd}) <= 1 for odd in ("soon", "nan", "-5"))
    assert retries.pause(0, 429, {"retry-after": "86400"}) is None
    assert retries.pause(0, 500, {"x-should-retry": "false"}) is None


def test_waiting_for_a_seat_that_our_other_requests_hold_uses_up_no_retries(server):
    turn = asyncio.Semaphore(0)

    async def take_turn(request):
        await turn.acquire()

    async def lose_the_seat(request):
        next_prompt = f"p{server.prompts.count('late')}"
        turn.release()
        while next_prompt not in server.prompts:
            await asyncio.sleep(0.005)
        return await refusal(429)(request)

    server.script = {"late": [lose_the_seat] * 3, **{prompt: [take_turn] for prompt in PROMPTS[:3]}}
    assert client(server.url, concurrency=2, retries=1).infer(["late", *PROMPTS]) == ["LATE", *ANSWERS]


def test_work_spreads_over_the_servers_that_answer(server, other_server, shut_url):
    urls = [shut_url, server.url, other_server.url]
    assert client(urls, concurrency=6, retries=1).infer(PROMPTS) == ANSWERS
    assert server.prompts and other_server.prompts
    assert sorted(server.prompts + other_server.prompts) == sorted(PROMPTS)


def test_a_wrong_address_costs_one_round_of_retries(shut_url):
    # One round for each request would take 40 minutes.
    failures = client(shut_url, concurrency=1, retries=1, backoff=0.3).infer(
        ["a"] * 10_000, return_exceptions=True
    )
    assert {str(failure) for failure in failures} == {f"cannot connect to {shut_url}: Connection refused"}


def test_an_interrupt_frees_the_server(server):
    async def interrupt(request):
        os.kill(os.getpid(), signal.SIGINT)
        await never_answer(request)

    server.script["a"] = [interrupt]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            client(server.url).infer(["a"])
    finally:
        signal.signal(signal.SIGINT, usual)
    wait_for(lambda: server.open == 0)


def test_mistakes_in_the_call_are_named(server):
    frame = namedtuple("Frame", "columns")(["prompt"])
    for mistake, cause in [
        (lambda: client([]), "base_url"),
        (lambda: client("ftp://127.0.0.1"), "base_url"),
        (lambda: client(server.url, concurrency=0), "concurrency"),
        (lambda: client(server.url).infer("one prompt"), "put a single one in a list"),
        (lambda: client(server.url).infer(frame), "to_dict"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            mistake()
