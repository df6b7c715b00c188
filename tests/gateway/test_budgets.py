"""Clients that use up the memory for bodies, or the descriptors, do not stop the deployment."""

import gzip
import json
import select
import socket
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.plan import make_plan
from fastdeploy_dp.config.settings import MAX_RANKS
from fastdeploy_dp.gateway.body import MAX_STRINGS
from fastdeploy_dp.gateway.protocols.requests import MAX_TOKENIZED
from fastdeploy_dp.host import IDLE_CONNECTIONS, RESERVED_FILES, RESERVED_FILES_PER_RANK, survey
from fastdeploy_dp.ipc.counters import NO_RANK, Column, read_totals
from harness.deployment import PATIENCE, ROOT, free_port, wait_for
from tests.external.doubles import vllm_program
from tests.external.engines import seen
from tests.gateway.clients import connect, error_of, raw_post, read_response

MIB = 1 << 20
FILES = 128
BUSY = FILES - RESERVED_FILES - RESERVED_FILES_PER_RANK - IDLE_CONNECTIONS
SHORT = {"prompt": "Once", "max_tokens": 1}
ENV = {
    "FD_DP_API_EXTENSION": "tests.gateway.stall_limit:add_routes",
    "PYTHONPATH": f"{ROOT}/harness/faults:{ROOT}",
}


def padded(size):
    return {**SHORT, "user": "a" * size}


@pytest.fixture(scope="module")
def external(launch_shared, tmp_path_factory):
    """Two API servers, each on its own port."""
    ports = f"{free_port()},{free_port()}"
    engine = ["--engine", "vllm", "--engine-bin", vllm_program(tmp_path_factory.mktemp("vllm"))]
    sizes = ["--max-body-bytes", 8 * MIB, "--body-budget-bytes", 16 * MIB]
    return launch_shared(*engine, "--ports", ports, *sizes, env=ENV)


@pytest.fixture(scope="module")
def cramped(launch_shared):
    port = free_port()
    sizes = ["--max-body-bytes", 12 * MIB, "--body-budget-bytes", 18 * MIB]
    deployment = launch_shared(
        "--dp", 1, "--probe-port", port, *sizes, env=ENV, prefix=["prlimit", f"--nofile={FILES}"]
    )
    deployment.probe_port = port
    return deployment


def status_of(deployment, size, url=None):
    return deployment.post("/v1/completions", padded(size), url=url).status_code


def post_zipped(deployment, data, encoding="gzip", **options):
    headers = {"Content-Encoding": encoding}
    return deployment.request("POST", "/v1/completions", data=data, headers=headers, **options)


def zipped(body):
    return gzip.compress(json.dumps(body).encode())


def held_bytes(deployment):
    return read_totals(deployment.run_folder(), MAX_RANKS)[NO_RANK, Column.BODY_BYTES]


@contextmanager
def ending_stalls(deployment):
    assert deployment.get("/stall-limit/0").ok
    try:
        yield
    finally:
        deployment.get("/stall-limit/inf")


def stall_uploads(deployment, stack):
    """Two of them fill all that large bodies may take of the budget, through the first API server."""
    wait_for(lambda: not held_bytes(deployment))
    request = raw_post(padded(7 * MIB - 1000))
    stalled = [stack.enter_context(connect(deployment, request[:-1])) for _ in range(2)]
    wait_for(lambda: held_bytes(deployment) > 14 * MIB - 2000)
    return stalled


def test_a_full_budget_refuses_only_large_bodies_on_every_server(external):
    with ExitStack() as stack:
        rejected = external.metric("requests_rejected_total")
        finished, dropped = stall_uploads(external, stack)
        for url in external.urls:
            refused = external.post("/v1/completions", padded(2 * MIB), url=url)
            assert "--body-budget-bytes" in error_of(refused, 429)["message"]
            assert refused.headers["retry-after"] == "1"
            assert status_of(external, MIB // 2, url) == external.get("/health", url=url).status_code == 200
        chunks = iter([json.dumps(padded(2 * MIB)).encode()])
        assert external.request("POST", "/v1/completions", data=chunks).status_code == 429
        assert post_zipped(external, zipped(padded(2 * MIB))).status_code == 429
        assert external.metric("requests_rejected_total") == rejected + 4
        finished.sendall(b"}")
        assert read_response(finished)[0] == 200
        dropped.close()
        wait_for(lambda: status_of(external, 8 * MIB - 1000, external.urls[1]) == 200)


def test_a_stalled_upload_gives_up_its_share_of_a_scarce_budget(external):
    with ExitStack() as stack:
        stalled = stall_uploads(external, stack)
        with ending_stalls(external):
            ended, _, _ = select.select(stalled, [], [], PATIENCE)
        status, body = read_response(ended[0])
        assert status == 408 and b"stalled" in body
        assert status_of(external, 6 * MIB) == 200


def test_of_uploads_that_fill_the_budget_together_some_get_through(external):
    wait_for(lambda: not held_bytes(external))
    request = raw_post(padded(6 * MIB))
    with ExitStack() as stack:
        uploads = [stack.enter_context(connect(external)) for _ in range(6)]
        for start in range(0, len(request), 1 << 16):
            for upload in uploads:
                upload.sendall(request[start : start + (1 << 16)])
        statuses = [read_response(upload)[0] for upload in uploads]
    assert statuses.count(200) >= 2 and set(statuses) <= {200, 429}


def test_a_foreign_page_cannot_use_a_deployment_without_a_key(external):
    def post(**headers):
        return external.post("/v1/completions", SHORT, headers={"content-type": "text/plain", **headers})

    assert "--cors-origins" in error_of(post(origin="https://a.example"), 403)["message"]
    assert "--no-auth" in error_of(post(host="a.example"), 403)["message"]
    assert post(origin=external.url).ok


def test_a_gzip_body_gives_the_same_answer_on_both_paths(external, cramped):
    body = padded(MIB) | {"max_tokens": 4, "temperature": 0}
    for deployment in (external, cramped):
        expected = deployment.post("/v1/completions", body).json()["choices"]
        data = zipped(body)
        assert post_zipped(deployment, data).json()["choices"] == expected
        in_chunks = (data[start : start + 7] for start in range(0, len(data), 7))
        assert post_zipped(deployment, in_chunks, "GZIP").json()["choices"] == expected


def test_unzipping_stops_at_the_body_limit(external):
    # Its damaged end would give a 400, if that were reached.
    bomb = gzip.compress(bytes(64 * MIB))[:-8] + bytes(8)
    assert "--max-body-bytes" in error_of(post_zipped(external, bomb), 413)["message"]
    wait_for(lambda: not held_bytes(external))


def test_a_body_that_is_not_encoded_as_its_header_says_is_refused(external):
    plain, data = json.dumps(SHORT).encode(), zipped(padded(MIB))
    for bad, cause in [(plain, "header"), (data[:-1], "cut short"), (b"", "cut short"), (data * 2, "follow")]:
        message = error_of(post_zipped(external, bad))["message"]
        assert "not one gzip stream" in message and cause in message
    assert "use gzip" in error_of(post_zipped(external, data, "br"), 415)["message"]
    assert post_zipped(external, plain, "utf-8").ok  # some clients put the charset there


def test_urllib_sees_the_refusal_of_a_body_that_it_is_still_sending(external):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, status in [("/v1/completions", 413), ("/nowhere", 404)]:
        with pytest.raises(urllib.error.HTTPError) as refusal:
            opener.open(external.url + path, bytes(48 * MIB), PATIENCE)
        with refusal.value as response:
            assert response.status == status and json.load(response)["error"]["message"]


@pytest.mark.parametrize(("size", "status"), [(1, b"200"), (9 * MIB, b"413")])
def test_a_connection_is_closed_after_its_request_if_the_client_asks(external, size, status):
    with connect(external, raw_post(padded(size), "Connection: close")) as connection:
        connection.settimeout(30)  # less than an idle connection is kept
        assert connection.makefile("rb").read().split()[1] == status


def test_a_budget_must_have_room_for_the_largest_body():
    with pytest.raises(ConfigError, match="--body-budget-bytes"):
        make_plan(Config(device="cpu", body_budget_bytes=MIB), survey(accelerators=False))


def test_too_many_strings_are_refused_on_both_paths(external, cramped):
    for deployment in (external, cramped):
        refused = deployment.post("/v1/completions", {"prompt": ["ab"] * (MAX_STRINGS + 2)})
        assert "strings; split the request" in error_of(refused)["message"]


def test_more_token_ids_than_fit_the_context_are_left_to_an_external_engine(external, cramped):
    ids = [1] * (MAX_TOKENIZED + 1)
    error = error_of(cramped.complete(prompt=ids))
    assert error["code"] == "context_length_exceeded" and "an array of over" in error["message"]
    external.post("/v1/completions", {**SHORT, "metadata": ids})
    assert seen(external, "body")[-1]["body"]["metadata"] == ids


def test_idle_connections_make_way_and_a_rank_restarts_at_the_limit(cramped):
    api_server = psutil.Process(cramped.get("/status").json()["api_servers"][0]["pid"])
    cramped.set_fault("hold", 2)
    stream = cramped.stream(max_tokens=8).read_tokens(2)
    with ExitStack() as stack:
        idle = [stack.enter_context(connect(cramped)) for _ in range(2 * FILES)]
        for _ in range(FILES):
            stack.enter_context(socket.create_connection(("127.0.0.1", cramped.probe_port), PATIENCE))
        assert cramped.get("/live", url=f"http://127.0.0.1:{cramped.probe_port}").ok
        assert idle[0].recv(1) == b""
        idle[-1].sendall(raw_post(SHORT))
        assert read_response(idle[-1])[0] == 200
        cramped.kill_rank(0)
        cramped.clear_fault("hold")
        cramped.wait_healed(restarts=1)
        assert len(stream.whole()[0]) == 8
        assert cramped.complete(response_format={"type": "json_object"}).ok  # it starts a helper process
    assert api_server.is_running()


def test_with_every_connection_busy_probes_are_answered_and_requests_told_to_retry(cramped):
    cramped.set_fault("hold")
    with ExitStack() as stack:
        busy = [stack.enter_context(connect(cramped, raw_post(SHORT))) for _ in range(BUSY)]
        wait_for(lambda: cramped.metric("sequences_open") == BUSY)
        refused = cramped.complete()
        assert cramped.get("/health").status_code == 200
        cramped.clear_fault("hold")
        assert error_of(refused, 503)["code"] == "overloaded" and refused.headers["retry-after"] == "1"
        assert {read_response(connection)[0] for connection in busy} == {200}


def test_unread_answers_are_bounded_and_make_way_for_clients_that_read(cramped):
    # A response repeats its tools, and with `none` the model is not shown them.
    tool = {"type": "function", "name": "f", "description": "a" * 7 * MIB}
    body = {"input": "Hi", "tools": [tool], "tool_choice": "none", "max_output_tokens": 1}
    path = f"/v1/responses/{cramped.post('/v1/responses', body).json()['id']}"
    wait_for(lambda: not held_bytes(cramped))
    with ExitStack() as stack:
        request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
        clients = [stack.enter_context(connect(cramped, request)) for _ in range(6)]
        assert sorted(client.recv(12)[-3:] for client in clients) == [b"200"] * 2 + [b"429"] * 4
        assert cramped.complete().ok
        with ending_stalls(cramped):
            wait_for(lambda: held_bytes(cramped) < 8 * MIB)
        assert cramped.get(path).json()["tools"][0]["description"] == tool["description"]
    wait_for(lambda: not held_bytes(cramped))


def test_half_sent_bodies_make_way_for_requests(cramped):
    with ExitStack() as stack:
        for _ in range(2 * FILES):
            stack.enter_context(connect(cramped, raw_post(SHORT)[:-1]))
        assert cramped.get("/health").status_code == 200
        wait_for(lambda: cramped.complete().ok, 30)
