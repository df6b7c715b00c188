"""Who may call, request ids and the log line."""

import re

import openai
import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.gateway.middleware import refusal_without_key
from harness.deployment import wait_for
from tests.gateway.clients import HELLO, error_of, sdk

KEY = "sk-only-for-this-test"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def served(launch_shared):
    deployment = launch_shared("--dp", 1, "--api-key", KEY, "--served-model-name", "tiny")
    deployment.headers = AUTHORIZED
    return deployment


def logged(served, request_id):
    return wait_for(lambda: [line for line in served.output.splitlines() if f" id={request_id} " in line])


@pytest.mark.parametrize("authorization", [None, KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer", "Bearer é"])
def test_the_key_guards_all_but_the_probes(served, authorization):
    headers = {"authorization": authorization}
    for path in ("/v1/models", "/v1/completions", "/status", "/metrics", "/nothing", "/health/x"):
        assert error_of(served.get(path, headers=headers), 401)["code"] == "invalid_api_key"
    for path in ("/health", "/live"):
        assert served.get(path, headers=headers).status_code == 200


def test_the_sdk_needs_the_right_key(served):
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 1}
    with sdk(served, KEY) as client:
        assert client.chat.completions.create(**request).choices
    with sdk(served, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.chat.completions.create(**request)


def test_with_a_key_any_host_and_origin_will_do(served):
    assert served.get("/health", headers={"host": "10.77.0.1:8000"}).ok  # as from a kubelet
    assert served.get("/v1/models", headers={**AUTHORIZED, "host": "llm.example", "origin": "null"}).ok


@pytest.mark.parametrize(
    ("headers", "settings", "remedy"),
    [
        *(
            ({"host": host}, {}, None)
            for host in ("localhost:8000", "[::1]:80", "127.0.0.2", "a.localhost", "")
        ),
        *(
            ({"host": host}, {}, "--no-auth")
            for host in ("a.example", "localhost.example:80", "10.0.0.1", "[:1")
        ),
        ({"host": "a.example", "origin": "http://a.example"}, {"cors_origins": "*"}, "--no-auth"),
        ({"host": "a.example", "origin": "https://a.example"}, {"no_auth": True}, None),
        ({"host": "a.example"}, {"ssl_cert_reqs": 2}, None),
        ({"origin": "http://localhost:8000"}, {}, None),
        ({"origin": "http://localhost:5173"}, {}, "--cors-origins"),
        ({"origin": "null"}, {}, "--cors-origins"),
        ({"origin": "https://a.example"}, {"no_auth": True}, "--cors-origins"),
        ({"origin": "https://a.example"}, {"cors_origins": "https://b.example"}, "--cors-origins"),
        ({"origin": "https://a.example"}, {"cors_origins": "https://A.example/"}, None),
        ({"origin": "https://a.example"}, {"cors_origins": "*"}, None),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, {}, None),
    ],
)
def test_without_a_key_only_our_own_host_and_origin_will_do(headers, settings, remedy):
    sent = {name.encode(): value.encode() for name, value in {"host": "localhost:8000", **headers}.items()}
    refusal = refusal_without_key(Config(**settings), sent)
    assert refusal is None if remedy is None else refusal.status == 403 and remedy in str(refusal)


def test_logs_are_private_to_the_user(served):
    logged(served, served.get("/v1/models").headers["x-request-id"])
    wait_for((served.log_dir / "api-0.log").exists)
    assert not [path for path in (served.log_dir, *served.log_dir.iterdir()) if path.stat().st_mode & 0o077]


def test_the_key_is_shown_nowhere(served):
    logged(served, served.get(f"/v1/models?key={KEY}").headers["x-request-id"])
    shown = [served.output, served.get("/status").text, served.get("/metrics").text]
    shown += [file.read_text() for file in served.log_dir.rglob("*.log")]
    shown += [" ".join(child.cmdline()) for child in served.processes() if child.pid != served.process.pid]
    assert not [text for text in shown if KEY in text]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_keeps_its_id_and_gets_one_log_line(served, stream):
    headers = {**AUTHORIZED, "x-request-id": f"mine-{stream}"}
    body = {"prompt": "Once", "max_tokens": 3, "ignore_eos": True, "stream": stream}
    assert served.post("/v1/completions", body, headers=headers).headers["x-request-id"] == f"mine-{stream}"
    (line,) = logged(served, f"mine-{stream}")
    assert re.search(
        r"POST /v1/completions 200 id=\S+ outcome=complete key=default model=tiny rank=0 prompt_tokens=4 "
        r"cached_tokens=0 completion_tokens=3 queue_s=[\d.]+ first_token_s=[\d.]+ [\d.]+s$",
        line,
    )


@pytest.mark.parametrize("given", [None, "two words", "x" * 129])
def test_a_missing_or_unusable_id_is_replaced_even_on_a_refusal(served, given):
    request_id = served.get("/status", headers={"x-request-id": given}).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", request_id)
    assert "GET /status 401" in logged(served, request_id)[0]


def test_control_characters_are_logged_as_text(served):
    (line,) = logged(served, served.get("/a%0Aforged%1B[2J").headers["x-request-id"])
    assert r"/a\nforged\x1b[2J" in line
    assert "\x1b[2J" not in served.output
