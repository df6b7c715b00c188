"""`reload`, `disable` and `stop` with real processes. tests/simulation/test_reload.py has the finer cases."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import trustme

from harness.deployment import wait_for
from tests.operating import BODY, ConfigFile, bearer, is_refused, output_of, pids, succeeds, under_load

STORED = {"input": "Hi", "max_output_tokens": 4}


def issue(authority, folder):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return certificate.cert_chain_pems[0].bytes().decode()


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    """Over TLS, with named keys and JSON logs."""
    folder, authority = tmp_path_factory.mktemp("reload"), trustme.CA()
    issue(authority, folder)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    (folder / "keys").write_text("alice key-a\nbob key-b\n")
    files = {
        "api_key_file": folder / "keys",
        "ssl_certfile": folder / "cert.pem",
        "ssl_keyfile": folder / "key.pem",
    }
    config = ConfigFile(folder, dp=2, log_format="json", api_server_count=2, **files)
    deployment = launch_shared(
        "--config", config.path, "--crash-budget", 2, "--served-model-name", "tiny", "small"
    )
    deployment.headers, deployment.verify = bearer("key-a"), folder / "ca.pem"
    deployment.config, deployment.authority, deployment.files = config, authority, folder
    return deployment


def logged(deployment, request_id):
    def find():
        lines = [
            line for log in deployment.log_dir.glob("api-*.log") for line in log.read_text().splitlines()
        ]
        return [each for each in map(json.loads, lines) if each.get("request_id") == request_id]

    return wait_for(find)[0]


def test_limits_routing_and_origins_apply_without_touching_a_process(served):
    before = served.get("/status").json()
    served.config.edit(
        max_body_bytes=300, routing="round-robin", cors_origins="https://a.example", crash_budget=9
    )
    shown = output_of(served, "reload", "--dry-run")
    assert "routing: cache-aware -> round-robin" in shown and "without restarting a rank" in shown
    assert "crash_budget has changed in the file, but --crash-budget overrides it" in shown
    assert served.complete(prompt="x" * 300, max_tokens=1).status_code != 413

    output_of(served, "reload")
    assert {served.complete(prompt="x" * 300).status_code for _ in range(6)} == {413}
    assert served.get("/health", headers={"origin": "https://a.example"}).headers[
        "access-control-allow-origin"
    ]
    after = served.get("/status").json()
    assert [pids(after[part]) for part in ("ranks", "api_servers")] == [
        pids(before[part]) for part in ("ranks", "api_servers")
    ]
    assert output_of(served, "reload") == "there is nothing to apply\n"
    served.config.edit(max_body_bytes=None)
    output_of(served, "reload")


def test_a_reload_never_turns_authentication_off(served):
    served.config.edit(api_key_file=None)
    assert "never turns authentication off" in is_refused(served, "reload", code=2)
    served.config.edit(api_key_file=served.files / "keys")
    assert served.get("/status", headers={}).status_code == 401


def test_a_bad_file_changes_nothing(served):
    good = served.config.settings.copy()
    (served.files / "keys").write_text("alice key-a\nbob key-b\ncarol key-c\n")
    for change, reason in [
        ({"max_concurrency": "many"}, "max_concurrency: expected a whole number"),
        ({"api_server_count": 1}, "api_server_count: 2 -> 1 needs a full restart"),
        ({"ssl_keyfile": served.files / "keys"}, "must hold a certificate and its private key"),
    ]:
        served.config.edit(**change)
        assert reason in is_refused(served, "reload", code=2)
        served.config.settings = good.copy()
    assert served.get("/status", headers=bearer("key-c")).status_code == 401

    served.config.edit(
        max_model_len=1 << 20
    )  # only the model's files show that, and keys do not wait for those
    assert "--max-model-len is above the model's" in is_refused(served, "reload", code=2)
    served.config.edit(max_model_len=None)
    assert served.get("/status", headers=bearer("key-c")).ok and not served.total("restarts")


def test_a_renewed_certificate_is_used_while_streams_go_on(served):
    address = "127.0.0.1", urlsplit(served.url).port
    with under_load(served) as answers:
        renewed = issue(served.authority, served.files)
        assert "TLS certificate: changed" in output_of(served, "reload")
        assert {ssl.get_server_certificate(address) for _ in range(6)} == {renewed}
    assert len(answers) == 1 and served.url.startswith("https://")


def test_a_stored_response_is_only_for_keys_of_its_name(served):
    path = f"/v1/responses/{served.post('/v1/responses', STORED).json()['id']}"
    follow_up = STORED | {"previous_response_id": path.rpartition("/")[2]}
    as_bob = {"headers": bearer("key-b")}
    refused = [served.get(path, **as_bob), served.request("DELETE", path, **as_bob)]
    assert [each.status_code for each in (*refused, served.post("/v1/responses", follow_up, **as_bob))] == [
        404
    ] * 3
    (served.files / "keys").write_text("alice key-a\nalice key-a2\nbob key-b\n")
    output_of(served, "reload")
    assert served.post("/v1/responses", follow_up, headers={"x-api-key": "key-a2"}).ok


def test_the_log_line_explains_a_request_that_waited_and_moved(served):
    served.set_fault("hold", 5)
    stream = served.stream(model="small", **BODY).read_tokens(5)
    served.kill_rank(stream.rank)
    served.clear_fault("hold")
    stream.whole()
    line = logged(served, stream.response.headers["x-request-id"])
    assert line["ranks"] == [stream.rank, 1 - stream.rank] and line["source"].startswith("api ")
    assert [line[name] for name in ("status", "outcome", "model", "key")] == [
        200,
        "complete",
        "tiny",
        "alice",
    ]
    assert (line["prompt_tokens"], line["cached_tokens"], line["completion_tokens"]) == (4, 0, 40)
    assert 0 < line["first_token_s"] < line["total_s"] and 0 <= line["queue_s"] < line["total_s"]
    served.wait_healed(1)

    served.set_fault("hold", 5)
    left = served.stream(**BODY).read_tokens(5)
    left.response.close()
    assert logged(served, left.response.headers["x-request-id"])["outcome"] == "abandoned"
    served.clear_fault("hold")
    assert logged(served, served.complete(top_p=7).headers["x-request-id"])["outcome"] == "refused"
    assert all(
        "message" in json.loads(line) for line in (served.log_dir / "launcher.log").read_text().splitlines()
    )


@pytest.mark.slow
def test_engine_settings_roll_back_and_dp_scales(served):
    served.set_fault("bad_setting", 3)
    with under_load(served) as answers:
        served.config.edit(max_num_seqs=3, dp=3)
        assert "does not suit me" in is_refused(served, "reload", code=1)
        assert len(served.wait_healed()) == 2
        assert "run `reload` for those" in output_of(served, "restart", "--rolling")
        served.config.edit(max_num_seqs=1)
        assert len(succeeds(served, "reload")) == 3
    assert len(answers) == 1


def test_time_in_a_ranks_queue_is_measured(served):
    served.config.edit(max_num_seqs=1, dp=3)
    output_of(served, "reload")
    served.set_fault("slow", 0.02)
    before = served.metric("request_queue_time_seconds_sum")
    with ThreadPoolExecutor(6) as pool:  # twice as many as the ranks run at once
        answers = list(pool.map(lambda _: served.complete(max_tokens=40), range(6)))
    served.clear_fault("slow")
    waits = [logged(served, answer.headers["x-request-id"])["queue_s"] for answer in answers]
    assert max(waits) > max(0.4, min(waits))  # an answer takes at least 0.8 s
    assert served.metric("request_queue_time_seconds_sum") - before == pytest.approx(sum(waits), abs=0.01)


def test_stop_waits_for_open_requests_and_stop_now_cuts_them(served):
    served.set_fault("hold", 5)
    stream = served.stream(**BODY).read_tokens(5)
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(output_of, served, "stop")
        wait_for(lambda: served.get("/health").status_code == 503)
        assert not stopping.done() and not stream.cut
        output_of(served, "stop", "--now")
        assert stopping.result().startswith("stopped") and not served.processes()
    assert stream.read().cut and logged(served, stream.response.headers["x-request-id"])["outcome"] == "cut"
