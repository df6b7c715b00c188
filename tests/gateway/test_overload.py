"""No client can hold up another."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fastdeploy_dp.gateway.http.connection import MAX_HEADER_BYTES
from harness.deployment import wait_for
from tests.gateway.clients import connect, error_of, raw_post, read_response

CONCURRENCY = 32
BODY_BYTES = 4_000_000
SHORT = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture(scope="module")
def served(launch_shared):
    return launch_shared("--dp", 1, "--max-concurrency", CONCURRENCY, "--max-body-bytes", BODY_BYTES)


def test_a_full_deployment_says_when_to_retry_and_recovers(served):
    rejected = served.metric("requests_rejected_total")
    served.set_fault("hold")
    try:
        held = served.stream(n=CONCURRENCY - 1, max_tokens=2)
        refused = served.complete(n=2)
        assert served.get("/health").status_code == 200
    finally:
        served.clear_fault("hold")
    assert error_of(refused, 429)["type"] == "rate_limit_error"
    assert refused.headers["retry-after"] == "1"
    assert held.whole() and held.comments
    assert served.metric("requests_rejected_total") == rejected + 1
    wait_for(lambda: served.metric("sequences_open") == 0)
    assert served.complete(n=CONCURRENCY, max_tokens=1).status_code == 200


def test_a_body_declared_too_large_is_refused_unread(served):
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {BODY_BYTES + 1}\r\n\r\n"
    with connect(served, head.encode()) as connection:
        status, body = read_response(connection)
    assert status == 413 and b"--max-body-bytes" in body


def test_a_chunked_body_has_the_same_limit(served):
    def send(size):
        body = json.dumps(SHORT).encode().ljust(size)
        return served.request("POST", "/v1/completions", data=iter([body[:10], body[10:]]))

    assert send(BODY_BYTES).status_code == 200
    error_of(send(BODY_BYTES + 1), 413)


def test_endless_headers_are_refused(served):
    with connect(served, b"GET /health HTTP/1.1\r\nx: ".ljust(MAX_HEADER_BYTES + 1, b"a")) as connection:
        assert read_response(connection)[0] == 400


def test_an_offer_of_http2_is_passed_over(served):
    request = raw_post(SHORT, "Connection: Upgrade, HTTP2-Settings", "HTTP2-Settings: AA", "Upgrade: h2c")
    with connect(served) as connection:
        for _ in ("new connection", "used connection"):
            connection.sendall(request)
            assert read_response(connection)[0] == 200


def test_silent_and_half_sent_requests_take_no_place(served):
    request = raw_post(SHORT)
    with ExitStack() as stack:
        cuts = [0, 10, len(request) - 5] * (CONCURRENCY + 1)
        stalled = [stack.enter_context(connect(served, request[:cut])) for cut in cuts]
        assert served.complete().status_code == 200
        for connection, cut in zip(stalled[:3], cuts, strict=False):
            connection.sendall(request[cut:])
            assert read_response(connection)[0] == 200


def test_a_client_that_never_reads_is_aborted_alone(served):
    aborted = served.metric("request_success_total", finished_reason="abort")
    flood = {
        "prompt": "Once",
        "n": 24,
        "max_tokens": 8000,
        "ignore_eos": True,
        "logprobs": 20,
        "stream": True,
    }
    with connect(served, raw_post(flood)):
        wait_for(lambda: served.total("running"))
        assert served.stream(max_tokens=50).whole()
        wait_for(lambda: served.metric("request_success_total", finished_reason="abort") == aborted + 24)
        wait_for(lambda: served.total("kv_blocks_used") == 0)
        assert served.complete().status_code == 200
    wait_for(lambda: served.metric("sequences_open") == 0)


def test_others_are_answered_while_huge_prompts_are_tokenized(served):
    prompts = ["a " * 4000] * (CONCURRENCY - 2) + ["a " * 45_000]
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(served.complete, prompt=prompts)
        while not huge.done():
            assert served.complete(max_tokens=1).status_code == 200
    assert error_of(huge.result())["code"] == "context_length_exceeded"


def test_the_most_and_longest_stop_strings_still_match(served):
    near_misses = [f"{'a' * 1020}{number}" for number in range(255)]
    response = served.complete(stop=[*near_misses, "a" * 1024], logit_bias={ord("a"): 100}, max_tokens=2000)
    assert response.json()["choices"][0]["text"] == ""
    assert response.json()["usage"]["completion_tokens"] == 1024
