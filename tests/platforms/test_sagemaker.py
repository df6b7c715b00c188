"""SageMaker's routes, with the real standards package, in front of the built-in engine."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from harness.deployment import ROOT, wait_for
from tests.platforms.guards import guarded

GREEDY = {"max_tokens": 16, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], **GREEDY}
COMPLETION = {"prompt": "Once", **GREEDY}
SESSION = "X-Amzn-SageMaker-Session-Id"
SCRIPT = """
from pathlib import Path
from fastapi import Request, Response
from model_hosting_container_standards.common.fastapi.middleware import output_formatter

Path(__file__).with_name("ran").touch()

async def custom_sagemaker_ping_handler():
    return Response("the script's own")

@output_formatter
async def stamp(response):
    response.headers["x-stamp"] = "seen"
    return response
"""

pytestmark = pytest.mark.slow  # in a network namespace


@pytest.fixture(scope="module", autouse=True)
def surroundings():
    with guarded():
        yield


def with_script(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "model.py").write_text(SCRIPT)
    return folder


@pytest.fixture(scope="module")
def endpoint(launch_shared, tiny_model):
    """Each API server has a port of its own here, so that a test can choose which one it asks."""
    with_script(tiny_model, Path(os.environ["SAGEMAKER_MODEL_PATH"]))
    env = {
        "SAGEMAKER_BIND_TO_PORT": "9100",
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true",
        "SM_VLLM_SERVED_MODEL_NAME": "tiny",
        "SM_VLLM_DATA_PARALLEL_SIZE": "2",
        "FD_DP_API_KEY": "sesame",
    }
    flags = ("--multi-api-server", "--host", "127.0.0.1", "--max-body-bytes", 100_000)
    return launch_shared(*flags, subcommand=["sagemaker"], env=env)


def invoke(endpoint, body, session=None, url=None):
    return endpoint.post("/invocations", body, headers={SESSION: session} if session else {}, url=url)


def open_session(endpoint, url=None):
    reply = invoke(endpoint, {"requestType": "NEW_SESSION"}, "NEW_SESSION", url)
    session, expires = re.fullmatch(
        r"(.+); Expires=(.+)", reply.headers["X-Amzn-SageMaker-New-Session-Id"]
    ).groups()
    return session, datetime.strptime(expires, "%Y-%m-%dT%H:%M:%SZ").replace(tzinfo=timezone.utc).timestamp()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["param"]


def test_ping_answers_on_the_platforms_port_without_the_key_that_other_routes_need(endpoint):
    assert endpoint.url == "http://127.0.0.1:9100"
    assert [endpoint.request(method, "/ping").status_code for method in ("GET", "POST")] == [200, 200]
    assert endpoint.post("/v1/completions", COMPLETION).status_code == 401
    assert "does not forward API keys" in endpoint.output


@pytest.mark.parametrize(("route", "body"), [("/v1/chat/completions", CHAT), ("/v1/completions", COMPLETION)])
def test_the_body_picks_the_route_whole_or_streamed(endpoint, route, body):
    direct = endpoint.post(route, body, headers={"Authorization": "Bearer sesame"}).json()
    whole = invoke(endpoint, {**body, "model": "tiny"}).json()
    assert (whole["object"], whole["choices"]) == (direct["object"], direct["choices"])
    assert invoke(endpoint, {**body, "model": "gpt-4o"}).json()["choices"] == direct["choices"]
    zipped = {"data": gzip.compress(json.dumps(body).encode()), "headers": {"Content-Encoding": "gzip"}}
    assert endpoint.request("POST", "/invocations", **zipped).json()["choices"] == direct["choices"]
    tokens, *_ = endpoint.stream("/invocations", **body).whole()
    assert tokens == direct["choices"][0]["token_ids"] and len(tokens) == 16


def test_a_caller_who_leaves_frees_the_rank(endpoint):
    endpoint.set_fault("hold", 4)
    try:
        endpoint.stream("/invocations", **COMPLETION).read_tokens(2).response.close()
        key = {"Authorization": "Bearer sesame"}
        wait_for(
            lambda: not any(r["running"] for r in endpoint.get("/status", headers=key).json()["ranks"]), 30
        )
    finally:
        endpoint.clear_fault("hold")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"inputs": "Hi"}', 400, "accepts chat (messages), completion (prompt"),
        (b'{"input": "Hi"}', 400, "accepts chat (messages), completion (prompt"),
        (b'{"prompt": "Hi", "top_p": 7}', 400, "top_p"),
        (b'{"messages": [{"role": "cat"}], "prompt": "Hi"}', 400, "messages[0].role"),
        (b'{"prompt": "Hi", "model": 7}', 400, "model: expected a name"),
        (b'["requestType"]', 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b"", 400, "not JSON"),
        pytest.param(b"[" * 5000, 400, "nests", id="deep"),
        pytest.param(b" " * 100_001, 413, "--max-body-bytes", id="large"),
        (b'{"requestType": "OPEN"}', 400, "NEW_SESSION or CLOSE"),
        (b'{"requestType": "NEW_SESSION", "prompt": "Hi"}', 400, "prompt: cannot go with requestType"),
        (b'{"requestType": "CLOSE"}', 424, SESSION),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(endpoint, body, status, words):
    reply = endpoint.request("POST", "/invocations", data=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_the_built_in_engine_says_that_it_has_no_adapters(endpoint):
    headers = {"X-Amzn-SageMaker-Adapter-Identifier": "poet"}
    assert refusal(endpoint.post("/invocations", COMPLETION, headers=headers)) == (404, "model")
    for reply in (
        endpoint.post("/adapters", {"name": "a", "src": "/b"}),
        endpoint.request("DELETE", "/adapters/a"),
    ):
        assert reply.status_code == 400 and "has no adapters" in reply.text


def test_sessions_are_spread_and_each_stays_on_its_rank_through_any_api_server(endpoint):
    first, second = endpoint.urls
    opened = [open_session(endpoint, first) for _ in range(2)]
    assert all(abs(expires - time.time() - 1200) < 120 for _, expires in opened)
    ranks = [
        {invoke(endpoint, COMPLETION, session, url).headers["x-dp-rank"] for url in endpoint.urls * 2}
        for session, _ in opened
    ]
    assert sorted(map(sorted, ranks)) == [["0"], ["1"]]

    for session, _ in opened:
        closed = invoke(endpoint, {"requestType": "CLOSE"}, session, second)
        assert closed.headers["X-Amzn-SageMaker-Closed-Session-Id"] == session
        assert refusal(invoke(endpoint, COMPLETION, session, first)) == (400, SESSION)
    assert not os.listdir(os.environ["SAGEMAKER_SESSIONS_PATH"])


def test_sessions_are_limited(endpoint):
    folders = [Path(os.environ["SAGEMAKER_SESSIONS_PATH"], f"0-9999999999-{n:032x}") for n in range(10_000)]
    for folder in folders:
        folder.touch()
    try:
        assert invoke(endpoint, {"requestType": "NEW_SESSION"}).status_code == 429
    finally:
        for folder in folders:
            folder.unlink()


@pytest.mark.parametrize("session", ["unknown", ".", "..", f"0-9999999999-{'0' * 32}"])
def test_a_session_that_was_never_opened_is_refused(endpoint, session):
    for body in (COMPLETION, {"requestType": "CLOSE"}):
        assert refusal(invoke(endpoint, body, session)) == (400, SESSION)


def test_the_model_folders_script_is_not_run_unasked(endpoint):
    assert not Path(os.environ["SAGEMAKER_MODEL_PATH"], "ran").exists()
    assert "FD_DP_MODEL_SCRIPT=true" in endpoint.output


def test_a_script_runs_on_opt_in_and_sessions_expire(launch, tiny_model, tmp_path):
    env = {
        "SAGEMAKER_MODEL_PATH": str(with_script(tiny_model, tmp_path / "model")),
        "SAGEMAKER_SESSIONS_PATH": str(tmp_path / "sessions"),
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "True",
        "SAGEMAKER_SESSIONS_EXPIRATION": "1",
    }
    endpoint = launch("--dp", 1, "--host", "127.0.0.1", "--model-script", subcommand=["sagemaker"], env=env)
    session, expires = open_session(endpoint)
    assert [endpoint.request(method, "/ping").text for method in ("GET", "POST")] == ["the script's own"] * 2
    stream = endpoint.stream("/invocations", **COMPLETION)
    assert stream.response.headers["x-stamp"] == "seen"
    assert stream.whole()[0] == invoke(endpoint, COMPLETION).json()["choices"][0]["token_ids"]

    wait_for(lambda: time.time() >= expires)
    assert refusal(invoke(endpoint, COMPLETION, session)) == (400, SESSION)
    fresh, _ = open_session(endpoint)
    assert os.listdir(tmp_path / "sessions") == [fresh]


def test_importing_the_package_leaves_logging_as_it_was():
    program = (
        "import logging; logging.basicConfig(level='INFO'); root = logging.getLogger();"
        "import fastdeploy_dp.platforms.sagemaker.standards;"
        "print(root.level, [handler.level for handler in root.handlers])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "20 [0]\n"
