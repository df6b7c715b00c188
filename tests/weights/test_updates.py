"""`update-weights`, `pause` and the admin port, on the built-in engine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks import weights as benchmark
from harness.deployment import ROOT, free_port, wait_for
from harness.rollouts import wrong_tokens
from harness.tiny_models import edit_tensors, write_tiny_model
from tests.operating import bearer, is_refused, output_of, pids, replace_controller

PROMPT = list(range(40, 100))


@pytest.fixture(scope="module")
def deployment(launch_shared):
    return launch_shared("--dp", 2, "--api-server-count", 2, "--admin-port", 0)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return lambda name: write_tiny_model(folder / name, seed=int(name[1:]))


@pytest.fixture
def check(versions, cache_dir):
    def check(choice, *names, dtype="auto"):
        assert [span["version"] for span in choice["weight_versions"]] == list(names)
        assert wrong_tokens([(PROMPT, choice)], versions, cache_dir, dtype) == 0

    return check


def update(deployment, versions, name, *flags):
    return output_of(deployment, "update-weights", versions(name), "--version", name, *flags)


def held_rollout(deployment, pool, **sampling):
    """It stays at 20 tokens until the fault `hold` is cleared."""
    before = deployment.total("generation_tokens_total")
    deployment.set_fault("hold", 20)
    rollout = pool.submit(deployment.generate, PROMPT, max_tokens=60, **sampling)
    wait_for(lambda: deployment.total("generation_tokens_total") >= before + 20)
    return rollout


def is_paused(deployment):
    return deployment.admin("GET", "/is_paused").json()["is_paused"]


def test_an_update_restarts_nothing_and_every_answer_names_it(deployment, versions, check):
    before = deployment.wait_healed()
    deployment.generate(PROMPT, max_tokens=4)  # its prefix is cached now
    assert "has the weights v1" in update(deployment, versions, "v1")
    assert pids(deployment.ranks()) == pids(before)
    assert [rank["weights"] for rank in deployment.ranks()] == ["v1", "v1"]
    check(deployment.generate(PROMPT, max_tokens=8), "v1")
    whole, stream = deployment.complete(max_tokens=2), deployment.stream(max_tokens=2).read()
    assert whole.headers["x-dp-weights"] == stream.response.headers["x-dp-weights"] == "v1"
    assert whole.json()["system_fingerprint"] == stream.events[0]["system_fingerprint"] == "v1"
    assert deployment.metric("rank_weights_info", weights="v1") == 2
    assert "has the weights v1" in output_of(deployment, "status")


@pytest.mark.parametrize("mode", ["wait", "abort", "keep"])
def test_the_modes(deployment, versions, check, mode):
    update(deployment, versions, "v2")
    with ThreadPoolExecutor() as pool:
        rollout = held_rollout(deployment, pool)
        updating = pool.submit(update, deployment, versions, "v3", "--mode", mode)
        if mode == "wait":
            wait_for(lambda: is_paused(deployment))
            later = pool.submit(deployment.generate, PROMPT, max_tokens=4)
            wait_for(lambda: deployment.metric("num_requests_waiting", rank="none"))
            deployment.clear_fault("hold")
            check(later.result(), "v3")
        else:
            wait_for(lambda: is_paused(deployment) or updating.done())
            wait_for(lambda: not deployment.total("running") or updating.done())
            deployment.clear_fault("hold")
        choice = rollout.result()
        updating.result()
    assert (choice["finish_reason"], len(choice["token_ids"])) == (
        ("abort", 20) if mode == "abort" else ("length", 60)
    )
    check(choice, "v2", *["v3"] * (mode == "keep"))
    assert mode != "keep" or choice["weight_versions"][1] == {"version": "v3", "start": 20, "end": 60}


def test_a_replacement_has_the_current_weights_although_their_files_are_gone(deployment, versions, check):
    update(deployment, versions, "v4")
    shutil.rmtree(versions("v4"))
    restarts = deployment.total("restarts")
    for rank in deployment.ranks():
        os.kill(rank["pid"], signal.SIGKILL)
    check(deployment.generate(PROMPT, max_tokens=8), "v4")
    deployment.wait_healed(restarts + 2)


def test_a_bad_checkpoint_is_refused_before_any_rank_changes(deployment, versions, tmp_path):
    update(deployment, versions, "v5")
    half = write_tiny_model(tmp_path / "half")
    os.truncate(half / "model.safetensors", 50_000)
    sharded = write_tiny_model(tmp_path / "sharded", "qwen3")
    next(sharded.glob("*.safetensors")).unlink()
    problems = {
        tmp_path / "absent": "does not exist",
        half: "half-written",
        sharded: "is missing",
        write_tiny_model(tmp_path / "wide", intermediate_size=112): "down_proj.weight is [64, 112] there",
    }
    for path, problem in problems.items():
        error = is_refused(deployment, "update-weights", path, code=2)
        assert problem in error and "has the weights v5" in error
    assert "letters, digits" in is_refused(deployment, "update-weights", half, "--version", 'a"b')
    assert deployment.output.count("could not load") == 0


def test_weights_that_no_rank_can_use_are_rolled_back_without_a_restart(
    deployment, versions, check, tmp_path
):
    update(deployment, versions, "v6")
    before = deployment.wait_healed()
    diverged = edit_tensors(write_tiny_model(tmp_path / "nan"), lambda t: t["model.norm.weight"].fill(np.nan))
    error = is_refused(deployment, "update-weights", diverged, "--version", "nan")
    assert "not finite" in error and "has the weights v6" in error
    check(deployment.generate(PROMPT, max_tokens=8), "v6")
    assert pids(deployment.ranks()) == pids(before)


def test_a_rank_that_alone_fails_restarts_with_the_new_weights(deployment, versions):
    restarts = sum(rank["restarts"] for rank in deployment.wait_healed())
    deployment.set_fault("bad_weights.1")
    output = update(deployment, versions, "v7")
    deployment.clear_fault("bad_weights.1")
    assert "has the weights v7; rank 1 will follow" in output
    assert [rank["weights"] for rank in deployment.wait_healed(restarts + 1)] == ["v7", "v7"]


def test_rollback_returns_to_the_earlier_weights(deployment, versions, check):
    for name in ("v8", "v9"):
        update(deployment, versions, name)
    shutil.rmtree(versions("v8"))
    assert "has the weights v8" in output_of(deployment, "rollback")
    check(deployment.generate(PROMPT, max_tokens=8), "v8")
    wait_for(lambda: len(list((deployment.run_folder() / "disk/weights").iterdir())) == 2)


@pytest.mark.parametrize("keeps_cache", [False, True])
def test_a_trainer_uses_vllms_calls(deployment, versions, keeps_cache):
    def cached():
        return deployment.complete(prompt=PROMPT, max_tokens=1).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    wait_for(cached)
    assert deployment.admin("POST", f"/pause?mode=keep&clear_cache={not keeps_cache}").json() == {
        "status": "paused"
    }
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(lambda: deployment.stream(max_tokens=2).read())
        load = {"method": "reload_weights", "kwargs": {"weights_path": str(versions("v10"))}}
        assert deployment.admin("POST", "/collective_rpc", load).status_code == 200
        assert deployment.admin("POST", "/update_weight_version", {"new_version": "step-3"}).json()["success"]
        replace_controller(deployment)
        assert is_paused(deployment) and not stream.done()
        deployment.admin("POST", "/resume")
        assert stream.result().response.headers["x-dp-weights"] == "step-3"
    assert deployment.admin("GET", "/weight_info").json() == {"weight_version": "step-3"}
    assert bool(cached()) == keeps_cache
    assert deployment.admin("POST", "/reset_prefix_cache").json() == {"success": True} and not cached()
    assert deployment.admin("GET", "/get_world_size").json() == {"world_size": 2}


def test_the_control_routes_are_not_on_the_public_port(deployment):
    assert deployment.post("/pause", {}).status_code == deployment.get("/is_paused").status_code == 404
    assert deployment.admin("POST", "/pause?mode=never").status_code == 400
    assert deployment.admin("POST", "/pause", headers={"origin": "http://example.com"}).status_code == 403
    assert "only from disk" in deployment.admin("POST", "/start_weight_update").text
    assert not is_paused(deployment)


def test_generate_streams_and_takes_several_choices(deployment):
    sampling = {"n": 2, "max_tokens": 5, "logprobs": 2, "seed": 1, "ignore_eos": True, "stop": None}
    body = {"token_ids": PROMPT, "sampling_params": sampling}
    whole = deployment.post("/inference/v1/generate", body).json()
    lines = deployment.post("/inference/v1/generate", body | {"stream": True}).text.split("\n\n")
    pieces = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert whole["usage"]["completion_tokens"] == 10
    for choice in whole["choices"]:
        own = [piece for piece in pieces if piece["index"] == choice["index"]]
        assert [token for piece in own for token in piece["token_ids"]] == choice["token_ids"]
        assert [piece["weight_versions"] for piece in own] == [None] * 4 + [choice["weight_versions"]]
        assert all(len(each["top_logprobs"]) == 2 and each["rank"] for each in choice["logprobs"]["content"])
    for bad, param in (
        ({"token_ids": [999]}, "token_ids"),
        ({"token_ids": [1], "features": {"a": 1}}, "features"),
    ):
        assert deployment.post("/inference/v1/generate", bad).json()["error"]["param"] == param


def test_the_admin_port_has_a_key_of_its_own(launch):
    refused = launch("--admin-port", 0, "--admin-host", "0.0.0.0", wait=False)
    assert refused.wait_exit() == 2 and "FD_DP_ADMIN_KEY" in refused.output
    deployment = launch(
        "--dp", 1, "--admin-port", 0, env={"FD_DP_ADMIN_KEY": "trainer", "FD_DP_API_KEY": "user"}
    )
    codes = [
        deployment.admin("GET", "/is_paused", headers=bearer(key)).status_code for key in ("user", "trainer")
    ]
    assert codes == [401, 200] and deployment.get("/v1/models", headers=bearer("trainer")).status_code == 401
    assert deployment.admin("POST", "/v1/completions", {"prompt": "a"}, headers=bearer("trainer")).ok


@pytest.mark.slow
def test_the_weights_and_the_pause_outlive_the_launcher(launch, versions, check, tmp_path):
    first, port, env = write_tiny_model(tmp_path / "first"), free_port(), {"XDG_STATE_HOME": str(tmp_path)}
    deployment = launch("--dp", 1, "--port", port, model=first, env=env)
    update(deployment, versions, "v11")
    output_of(deployment, "pause")
    shutil.rmtree(first)
    deployment.process.kill()
    wait_for(lambda: not deployment.processes())
    deployment = launch("--dp", 1, "--port", port, model=first, env=env)
    assert deployment.get("/status").json()["models"][0]["paused"]
    output_of(deployment, "resume")
    check(deployment.generate(PROMPT, max_tokens=8), "v11")
    output_of(deployment, "stop")
    assert not list(tmp_path.glob("fastdeploy_dp/deployments/*/weights"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [("--prefill", 1, "--decode", 1, "--min-prefill-tokens", 1), ("--kernels", "plain", "--dp", 1)]
)
def test_other_layouts(launch, versions, check, flags):
    deployment = launch(*flags, "--dtype", "float32")
    deployment.generate(PROMPT, max_tokens=4)
    update(deployment, versions, "v12")
    check(deployment.generate(PROMPT, max_tokens=8), "v12", dtype="float32")


@pytest.mark.slow
def test_every_node_gets_the_weights_and_so_does_one_that_joins_later(launch, versions, check):
    flags, env = ("--dp", 1, "--head", f"127.0.0.1:{free_port()}"), {"FD_DP_CLUSTER_SECRET": "s" * 32}
    head = launch(*flags, env=env)
    for name, nodes in (("v13", 2), ("v14", 3)):
        launch(*flags, env=env, wait=False)
        wait_for(lambda nodes=nodes: [rank["state"] for rank in head.ranks()] == ["ready"] * nodes)
        assert len({rank["weights"] for rank in head.ranks()}) == 1
        update(head, versions, name)
    output_of(head, "disable", 0)
    check(head.generate(PROMPT, max_tokens=8), "v14")


@pytest.mark.slow
def test_no_rollout_is_lost_or_wrong_through_updates_and_kills(launch, tmp_path):
    deployment = launch("--dp", 2, "--admin-port", 0, model=benchmark.checkpoint(tmp_path, 0))
    found = benchmark.faults(deployment, tmp_path, updates=12, kill_every=2, seed=0)
    assert (found["lost"], found["mixed without keep"], found["wrong tokens"]) == ([], 0, 0)
    assert found["kept"] and found["aborted"] and found["kills"]


@pytest.mark.slow
def test_the_training_example_learns(cache_dir, tmp_path):
    env = os.environ | {"FD_DP_CACHE_DIR": cache_dir, "XDG_STATE_HOME": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, ROOT / "examples/train.py"], env=env, capture_output=True, text=True
    )
    steps = [tuple(map(float, each)) for each in re.findall(r"reward (\S+), mismatch (\S+)", run.stdout)]
    assert run.returncode == 0 and "killing" in run.stdout, run.stderr
    assert steps[0][0] < 0.3 and steps[-1][0] > 0.5 and max(mismatch for _, mismatch in steps) < 1e-3
