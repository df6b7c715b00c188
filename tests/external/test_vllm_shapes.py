"""vLLM's other shapes, against its double."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.engines.base import LaunchContext
from harness.deployment import wait_for
from tests.external.engines import CHAT, GPUS, held_stream, lose_engine, seen
from tests.operating import output_of

LONG = [{"role": "user", "content": "a long question " * 40}]


def test_a_model_that_cannot_generate_is_served_for_what_it_can_do(launch, vllm, tmp_path):
    (keys := tmp_path / "keys").write_text("bob bobs-key\n")
    deployment = launch(*vllm, "--dp", 1, "--api-key-file", keys, "--", "--runner", "pooling")
    deployment.headers = {"authorization": "Bearer bobs-key"}
    assert deployment.get("/status").json()["tasks"] == ["classify", "embed", "rerank", "score"]
    assert deployment.post("/v1/embeddings", {"input": "a"}).ok and deployment.complete().status_code == 404
    assert deployment.metric("prompt_tokens_total") == 3
    assert seen(deployment, "body")[-1]["body"]["cache_salt"]  # also for the only name: others may have gone


@pytest.mark.slow
def test_an_engine_that_fails_with_our_plugin_serves_without_it_and_names_a_new_model(
    launch, vllm, tiny_model, tmp_path
):
    flags = *vllm[:4], "--dp", 1, "--device", "auto"
    deployment = launch(*flags, env=GPUS, faults={"bad_plugin": ""})
    assert "again without our plugin" in deployment.output and deployment.total("restarts") == 0
    old = deployment.complete().json()["model"]

    new = shutil.copytree(tiny_model, tmp_path / "new")
    assert deployment.command("restart", "--rolling", "--force", "--model", new).returncode == 0
    assert deployment.complete(model=old).json()["model"] == str(new)
    assert {event["model"] for event in deployment.stream(model=old).read().events} == {str(new)}


def test_the_limits_and_penalties_of_the_generation_config_are_known(tmp_path):
    def defaults(*arguments):
        cfg = Config(model=str(tmp_path), engine="vllm", engine_args=arguments)
        (plan,) = make_plan(cfg, Host("node", ("0",), 1, 1 << 40, ("0",))).ranks
        context = LaunchContext(cfg, plan, (plan,), {}, "", tmp_path)
        return ENGINE_ADAPTERS["vllm"].launch(context).defaults

    assert defaults() == (None, None, False)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 9, "presence_penalty": 1.5}')
    assert defaults() == (9, None, True)
    assert defaults("--generation-config", str(tmp_path)) == (9, 9, True)
    assert defaults("--generation-config", "vllm") == (None, None, False)
    assert defaults("--override-generation-config", '{"max_new_tokens": 5}') == (5, 5, True)
    assert defaults("--override-generation-config.presence_penalty", "0") == (9, None, False)


def test_relay_only_leaves_even_plain_streams_alone(launch, vllm):
    deployment = launch(*vllm, "--dp", 1, "--relay-only")
    stream = held_stream(deployment, 8, return_token_ids=False)
    lose_engine(deployment, 0)
    assert stream.read().error["code"] == "stream_interrupted"
    assert not any(entry["body"].get("return_token_ids") for entry in seen(deployment, "body"))


@pytest.mark.slow
def test_prefill_and_decode_groups_take_a_request_in_turn(launch, vllm):
    flags = (
        "--prefill",
        1,
        "--decode",
        2,
        "--enable-expert-parallel",
        "--device",
        "auto",
        "--no-translate-apis",
    )
    own = "--kv-transfer-config", '{"engine_id": "7"}', "--kv-transfer-config.kv_buffer_device", "cpu"
    deployment = launch(*vllm, *flags, "--", *own, env=GPUS | {"VLLM_SERVER_DEV_MODE": "1"})
    prefill, *decode = (rank["engine_pid"] for rank in deployment.ranks())
    starts = {start["pid"]: start for start in seen(deployment, "transfer")}
    assert starts[prefill]["transfer"] == {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "recompute",
        "engine_id": "7",
        "kv_buffer_device": "cpu",
    }
    assert [rank["group"] for rank in deployment.ranks()] == [0, 1, 1]

    # In a group that shares experts, a pause completes only once every member has been asked.
    for route in ("/sleep", "/wake_up"):
        output_of(deployment, "call", 1, "POST", route)
        assert sorted(each["pid"] for each in seen(deployment, "body", route)) == sorted(decode)
    wait_for(lambda: {rank["state"] for rank in deployment.ranks()} == {"ready"})

    at_start = len(seen(deployment, "body", CHAT))
    unbroken = deployment.stream(CHAT, messages=LONG, max_tokens=20).whole()
    first, second = seen(deployment, "body", CHAT)[at_start:]
    assert (first["pid"], first["body"]["max_tokens"], first["body"]["stream"]) == (prefill, 1, False)
    assert second["pid"] in decode and second["id"] == first["id"] is not None
    assert second["body"]["kv_transfer_params"]["remote_port"] == starts[prefill]["side_port"]

    assert deployment.complete().ok  # a short prompt skips the hop
    assert "kv_transfer_params" not in seen(deployment, "body")[-1]["body"]

    # A client has no say in where an engine fetches a prompt from.
    steering = {"kv_transfer_params": {"do_remote_prefill": True, "remote_host": "the-clients-choice"}}
    for path in ("/v1/completions", "/v1/responses"):
        for prompt in ("short", "a long prompt " * 40):
            body = {"prompt": prompt, **steering, "vllm_xargs": {**steering, "kept": 1}}
            assert deployment.post(path, body).ok
            assert seen(deployment, "body")[-1]["body"]["vllm_xargs"] == {"kept": 1}
    assert "the-clients-choice" not in str(seen(deployment, "body"))

    deployment.set_fault(f"freeze.{prefill}")
    with ThreadPoolExecutor() as pool:
        body = {"messages": LONG, "max_tokens": 20, "cache_salt": "new"}
        answer = pool.submit(lambda: deployment.stream(CHAT, **body).whole())
        wait_for(lambda: len(seen(deployment, "body", CHAT)) == at_start + 3)
        healed = lose_engine(deployment, 0)
        assert answer.result() == unbroken
    healed()

    stream = held_stream(deployment, 8, CHAT, messages=LONG, max_tokens=20)
    lose_engine(deployment, 3 - stream.rank)  # its partner in the group
    assert [rank["restarts"] for rank in deployment.wait_healed(3)] == [1, 1, 1]
    assert stream.whole() == unbroken
    # Another port would make vLLM compile the model again.
    ports = [start["side_port"] for start in seen(deployment, "transfer")]
    assert len(ports) == 6 and set(ports[3:]) == set(ports[:3])
