"""`bench`, against a scripted endpoint and a real deployment."""

import json
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fastdeploy_dp.client.bench import summarize
from fastdeploy_dp.client.streams import StreamRecord
from fastdeploy_dp.ipc.openai_wire import Usage
from harness.deployment import ROOT

DONE = "[DONE]"
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}}
SMALL = ["--prompt-tokens", 4, "--output-tokens", 3]


def piece(text, finish=None):
    return {"choices": [{"text": text, "finish_reason": finish}]}


WHOLE = [piece(" one"), piece(" two three", "length"), USAGE, DONE]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._begin(self.path == "/v1/models")
        self.wfile.write(b'{"data": [{"id": "listed"}]}' if self.path == "/v1/models" else b"<html>")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        if self._begin(True):
            for event in self.server.answer(body):
                self.wfile.write(f"data: {event if event == DONE else json.dumps(event)}\r\n\r\n".encode())

    def _begin(self, found):
        admitted = self.headers["authorization"] == (self.server.key and f"Bearer {self.server.key}")
        self.send_response(401 if not admitted else 200 if found else 404)
        self.end_headers()
        return admitted

    def log_message(self, *_):
        pass


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 128
    key = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = []
        self.answer = lambda body: WHOLE


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(cli, endpoint):
    def run(*flags, code=0, **variables):
        outcome = cli("bench", "--url", f"{endpoint.url}/v1/", *SMALL, "--json", *flags, **variables)
        assert outcome.code == code, outcome
        return json.loads(outcome.out)

    return run


def test_tokens_are_counted_as_the_server_counts_them(bench, endpoint):
    report = bench("--requests", 5)
    counts = {"requests": 5, "failed": 0, "prompt_tokens": 25, "output_tokens": 15}
    assert counts.items() <= report.items()
    assert report["cached_tokens"] is None
    assert {(b["model"], b["max_tokens"], b["ignore_eos"]) for b in endpoint.bodies} == {("listed", 3, True)}

    endpoint.answer = lambda body: [event for event in WHOLE if event != USAGE]
    report = bench("--requests", 1, "--allow-eos", "--model", "named")
    assert (report["prompt_tokens"], report["output_tokens"]) == (None, 2)
    assert endpoint.bodies[-1]["model"] == "named" and "ignore_eos" not in endpoint.bodies[-1]


def test_figures_come_from_the_whole_streams_alone():
    def stream(began, arrivals, tokens, failure=None):
        record = StreamRecord()
        record.began, record.arrivals, record.ended = began, arrivals, arrivals[-1]
        record.usage, record.failure = Usage(10, tokens), failure
        return record

    report = summarize([stream(0, [1, 2, 5], 5), stream(1, [4, 6], 2), stream(2, [9, 10], 2, "cut")])
    assert (report.seconds, report.failed, report.failures) == (10, 1, {"cut": 1})
    assert (report.output_tokens_per_second, report.prompt_tokens_per_second) == (0.7, 2)
    assert (report.time_to_first_token_ms.mean, report.time_to_first_token_ms.max) == (2000, 3000)
    assert (report.inter_token_latency_ms.p50, report.inter_token_latency_ms.max) == (2000, 3000)
    assert (report.time_per_output_token_ms.mean, report.request_latency_ms.mean) == (1500, 5000)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (WHOLE[:1], "without [DONE]"),
        ([WHOLE[0], {"error": {"message": "no \x1b[2J rank"}}, DONE], "error event: no"),
        ([WHOLE[0], {"error": "plain"}, DONE], "error event: plain"),
        ([WHOLE[0], piece("", "abort"), USAGE, DONE], "finish_reason abort"),
    ],
)
def test_a_broken_stream_fails_the_run(cli, bench, endpoint, events, cause):
    endpoint.answer = lambda body: events if len(endpoint.bodies) % 3 == 0 else WHOLE
    report = bench("--requests", 3, "--concurrency", 1, code=1)
    assert (report["failed"], report["output_tokens"]) == (1, 6) and cause in next(iter(report["failures"]))

    table = cli("bench", "--url", endpoint.url, "--requests", 3, "--concurrency", 1)
    assert table.code == 1 and cause in table.out and "FAILED: 1 of 3" in table.out
    assert "time to first token" in table.out and "\x1b" not in table.out


@pytest.mark.parametrize(("flags", "at_once"), [(["--concurrency", 4], 4), (["--rate", 1000], 24)])
def test_a_rate_does_not_wait_for_answers_and_a_concurrency_does(bench, endpoint, flags, at_once):
    together, now_open, seen = threading.Barrier(at_once, timeout=60), [], []

    def answer(body):
        now_open.append(body)
        together.wait()
        seen.append(len(now_open))
        together.wait()
        now_open.remove(body)
        return WHOLE

    endpoint.answer = answer
    assert bench("--requests", 24, *flags)["requests"] == 24
    assert set(seen) == {at_once}


def test_prompts_are_new_in_each_run_unless_a_seed_repeats_them(bench, endpoint):
    seed = bench("--requests", 4, "--prompt-tokens", 8)["workload"]["seed"]
    bench("--requests", 4, "--prompt-tokens", 8)
    bench("--requests", 4, "--prompt-tokens", 8, "--seed", seed)
    assert sorted(Counter(body["prompt"] for body in endpoint.bodies).values()) == [1] * 4 + [2] * 4


def test_prefixes_are_shared_and_the_rest_is_not(bench, endpoint):
    shared = ["--workload", "Shared-Prefix", "--prefix-tokens", 9, "--prefixes", 2]
    bench(*shared, "--requests", 12, "--vocab-size", 100, "--seed", 0)
    prompts = [tuple(body["prompt"]) for body in endpoint.bodies]
    assert len(set(prompts)) == 12 and len({prompt[:9] for prompt in prompts}) == 2
    assert all(len(prompt) == 13 and max(prompt) < 100 for prompt in prompts)


def test_a_turn_carries_the_answers_before_it(bench, endpoint):
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    endpoint.answer = lambda body: [
        role,
        {"choices": [{"delta": {"content": "hi"}, "finish_reason": "stop"}]},
        DONE,
    ]
    report = bench(
        "--workload", "multi-turn", "--api", "chat", "--turns", 3, "--requests", 5, "--concurrency", 1
    )
    histories = [body["messages"] for body in endpoint.bodies]
    assert [len(messages) for messages in histories] == [1, 3, 5, 1, 3] and report["output_tokens"] == 5
    assert histories[2][:4] == [*histories[1], {"role": "assistant", "content": "hi"}]


def test_ctrl_c_still_reports_the_requests_that_had_ended(endpoint):
    hanging, released = threading.Event(), threading.Event()

    def answer(body):
        if len(endpoint.bodies) <= 2:
            return WHOLE
        hanging.set()
        released.wait(120)
        return []

    endpoint.answer = answer
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "fastdeploy_dp.cli",
            "bench",
            "--url",
            endpoint.url,
            "--concurrency=1",
            "--json",
        ],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert hanging.wait(120)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=120)
    released.set()
    assert (process.returncode, json.loads(out)["requests"]) == (130, 2) and err.startswith(b"interrupted")


def test_the_key_comes_from_the_environment(cli, bench, endpoint):
    endpoint.key = "sesame"
    for flags in ([], ["--model", "m"]):
        refused = cli("bench", "--url", endpoint.url, "--requests", 1, *flags)
        assert refused.code == 1 and "set FD_DP_API_KEY" in refused.out + refused.err
    assert "sesame" not in json.dumps(bench("--requests", 1, FD_DP_API_KEY="sesame"))


def test_an_address_without_an_endpoint_is_one_message(cli, endpoint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = cli("bench", "--url", f"127.0.0.1:{closed.getsockname()[1]}")
    assert outcome.code == 1 and "Connection refused; check the URL" in outcome.err
    outcome = cli("bench", "--url", f"{endpoint.url}/elsewhere")
    assert outcome.code == 1 and "lists no model" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--requests", 0], "--requests: expected a whole number"),
        (["--rate", "nan"], "requests per second above 0"),
        (["--workload", "long"], "expected one of random"),
        (["--turns", 2], "needs --workload multi-turn"),
        (["--api", "chat", "--vocab-size", 100], "leave out --vocab-size"),
        (["--url", ""], "--url is empty"),
        (["--url", "http://me:secret@127.0.0.1"], "with no login"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(cli, endpoint, flags, message):
    outcome = cli("bench", "--url", endpoint.url, *flags)
    assert outcome.code == 2 and message in outcome.err and "secret" not in outcome.err
    assert not endpoint.bodies


def test_a_deployment_counts_the_same_tokens(cli, launch):
    deployment = launch("--dp", 1)
    flags = ["--url", deployment.url, "--json", "--requests", 6, "--concurrency", 1, *SMALL]
    reports = [
        json.loads(cli("bench", *flags, *more).out)
        for more in (["--workload", "multi-turn", "--api", "chat"], ["--workload", "shared-prefix"])
    ]
    assert [(report["failed"], report["output_tokens"]) for report in reports] == [(0, 18)] * 2
    assert all(report["cached_tokens"] for report in reports)
    assert sum(report["prompt_tokens"] for report in reports) == deployment.metric("prompt_tokens_total")
