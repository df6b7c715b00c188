"""Updates of the weights under rollouts: whether each token is right, and what an update costs."""

import argparse
import itertools
import os
import random
import shutil
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.programs import VLLM
from benchmarks.rig import REAL_MODEL, Verdicts, deployed
from fastdeploy_dp.checkpoint.download import fetch_model
from harness.deployment import wait_for
from harness.rollouts import wrong_tokens
from harness.tiny_models import edit_tensors, write_tiny_model

MODES = "wait", "abort", "keep"
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "max_position_embeddings": 2048}
SIZES["tie_word_embeddings"] = False  # or vLLM's CPU build would restart for each update


def checkpoint(scratch, number):
    """Version `vN` has the seed N, so it can be written again after the trainer has deleted it."""
    return write_tiny_model(scratch / f"v{number}", seed=number, **SIZES)


def update(deployment, folder, mode):
    body = {"model_path": str(folder), "weight_version": folder.name, "mode": mode}
    response = deployment.admin("POST", "/update_weights_from_disk", body, timeout=900)
    assert response.status_code == 200, response.text


@contextmanager
def rolling_out(deployment, seed, clients=8, longest=400):
    """Yields the rollouts so far, and a list of the errors of those that were lost."""
    stop, rollouts, lost = threading.Event(), [], []

    def client(chance):
        prompts = [[chance.randrange(256) for _ in range(40)] for _ in range(2)]  # so the cache is used
        while not stop.is_set():
            prompt = chance.choice(prompts)
            body = {"max_tokens": chance.randint(20, longest), "ignore_eos": True, "logprobs": 0}
            try:
                answer = deployment.post(
                    "/inference/v1/generate", {"token_ids": prompt, "sampling_params": body}, timeout=900
                )
                (choice,) = answer.json()["choices"]
                assert choice["finish_reason"] == "abort" or len(choice["token_ids"]) == body["max_tokens"]
                rollouts.append((prompt, choice))
            except (OSError, KeyError, AssertionError) as error:
                lost.append((error, answer.text[:300] if isinstance(error, KeyError) else ""))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, random.Random(f"{seed} {n}")) for n in range(clients)]
        try:
            yield rollouts, lost
        finally:
            stop.set()
        for each in running:
            each.result()


def kill_one(deployment, chance):
    alive = [rank["engine_pid"] for rank in deployment.ranks() if rank["engine_pid"]]
    with suppress(ProcessLookupError):
        if alive:
            os.kill(chance.choice(alive), signal.SIGKILL)
    return bool(alive)


def faults(deployment, scratch, updates, kill_every, seed, dtype="auto"):
    """Returns the counts of what happened, and of what went wrong."""
    chance, modes, kills = random.Random(seed), {}, []
    moments = itertools.cycle(["during", "before", "after"])
    deployment.admin("POST", "/update_weight_version", {"new_version": "v0"}).raise_for_status()
    with rolling_out(deployment, seed) as (rollouts, lost):
        for number in range(1, updates + 1):
            wait_for(lambda done=len(rollouts): len(rollouts) >= done + 2 or lost, 900)  # noqa: B008
            folder, modes[number] = checkpoint(scratch, number), MODES[number % 3]
            moment = next(moments) if number % kill_every == 0 else None
            killer = threading.Timer(
                chance.uniform(0, 0.15), lambda: kills.append(kill_one(deployment, chance))
            )
            if moment == "before":
                kills.append(kill_one(deployment, chance))
            elif moment == "during":
                killer.start()
            shutil.rmtree(scratch / f"v{number - 1}") if number > 1 else None
            update(deployment, folder, modes[number])
            shutil.rmtree(scratch / "v0", ignore_errors=True)
            if moment == "after":
                kills.append(kill_one(deployment, chance))
            elif moment == "during":
                killer.join()
    later = [span["version"] for _, choice in rollouts for span in choice["weight_versions"][1:]]
    # An answer that was kept for one update may get its place only after the next.
    earlier = [span["version"] for _, choice in rollouts for span in choice["weight_versions"][:-1]]
    return {
        "rollouts": len(rollouts),
        "tokens": sum(len(choice["token_ids"]) for _, choice in rollouts),
        "kept": len(later),
        "aborted": sum(choice["finish_reason"] == "abort" for _, choice in rollouts),
        "kills": sum(kills),
        "lost": lost,
        "mixed without keep": sum(modes[int(name[1:]) + 1] != "keep" for name in earlier),
        "wrong tokens": wrong_tokens(
            rollouts, lambda name: checkpoint(scratch, int(name[1:])), scratch / "cache", dtype
        ),
    }


def footprint(deployment):
    """Megabytes of memory in all its processes, and on disk."""
    memory = sum(process.memory_full_info().pss for process in deployment.processes())
    folders = Path(deployment.env["FD_DP_CACHE_DIR"]), (deployment.run_folder() / "disk").resolve()
    return memory / 1e6, sum(
        f.stat().st_size for each in folders for f in each.rglob("*") if f.is_file()
    ) / 1e6


def longest_gap(deployment, action):
    """The seconds that `action` takes, and the longest wait for a token that a stream has meanwhile."""
    stream, times = deployment.stream(max_tokens=1900, temperature=0, logit_bias={"65": 100}), []
    stream.read_tokens(4)
    with ThreadPoolExecutor() as pool:
        began = time.monotonic()
        acting = pool.submit(lambda: (action(), time.monotonic())[1])
        after = itertools.count()
        stream.read(lambda _: times.append(time.monotonic()) or (acting.done() and next(after) > 8))
        stream.response.close()
    assert not stream.done, "the stream ended before the action did"
    return acting.result() - began, max(later - earlier for earlier, later in itertools.pairwise(times))


def against_restart(scratch, verdicts):
    def nudge(tensors):
        tensors["model.norm.weight"] *= 1.01

    source = fetch_model(REAL_MODEL, "main")
    first, second = (edit_tensors(shutil.copytree(source, scratch / name), nudge) for name in ("v1", "v2"))
    flags = "--dp", 8, "--admin-port", 0, "--kv-cache-tokens", 2048, "--host-cache-tokens", 0
    with deployed(*flags) as deployment:
        _, held = longest_gap(deployment, lambda: update(deployment, first, "keep"))
        began = time.monotonic()
        deployment.command("restart", "--rolling", "--model", second).check_returncode()
        restart = time.monotonic() - began
    text = (
        f"eight ranks are held for {held:.2f} s, {held / restart:.2f} of a rolling restart's {restart:.1f} s"
    )
    verdicts.check(held <= restart / 2, f"{text}; at most 0.5")


def against_engine(deployment, scratch, verdicts):
    """The engines' own time is that of the same two calls, sent straight to them."""
    commands = [psutil.Process(rank["engine_pid"]).cmdline() for rank in deployment.wait_healed(timeout=900)]
    urls = [f"http://127.0.0.1:{words[words.index('--port') + 1]}" for words in commands]

    def load(url, folder):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        for path in ("/collective_rpc", "/reset_prefix_cache"):
            deployment.post(path, body, url=url).raise_for_status()

    added = []
    for number in range(1000, 1003):
        folder = checkpoint(scratch, number)
        seconds, _ = longest_gap(deployment, lambda folder=folder: update(deployment, folder, "keep"))
        with ThreadPoolExecutor() as pool:
            began = time.monotonic()
            list(pool.map(load, urls, itertools.repeat(folder)))
            added.append(seconds - (time.monotonic() - began))
    verdicts.check(max(added) <= 1, f"we add {statistics.median(added):.2f} s to vLLM's own time; at most 1")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["paddle", "vllm"], default="paddle")
    parser.add_argument(
        "--rows", nargs="+", choices=["faults", "growth", "time"], default=["faults", "growth", "time"]
    )
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--kill-every", type=int, default=2, help="updates")
    parser.add_argument("--seed", type=int, default=0)
    VLLM.add_flag(parser)
    args, verdicts = parser.parse_args(), Verdicts()
    flags, env = ["--dp", 3, "--admin-port", 0, "--api-server-count", 2], {}
    if args.engine == "vllm":
        flags = ["--dp", 2, "--admin-port", 0, "--engine", "vllm", "--engine-bin", VLLM.find(args)]
        flags, env = [*flags, "--", "--enforce-eager", "--dtype", "float32"], {"VLLM_CPU_KVCACHE_SPACE": "1"}
    with tempfile.TemporaryDirectory() as name:
        with deployed(*flags, model=checkpoint(scratch := Path(name), 0), env=env) as deployment:
            if "faults" in args.rows:
                dtype = "float32" if args.engine == "vllm" else "auto"
                found = faults(deployment, scratch, args.updates, args.kill_every, args.seed, dtype)
                is_right = not (found["lost"] or found["mixed without keep"] or found["wrong tokens"])
                verdicts.check(is_right and found["kept"], f"{args.updates} updates: {found}")
            if "time" in args.rows and args.engine == "vllm":
                against_engine(deployment, scratch, verdicts)
            if "growth" in args.rows:
                sizes = []
                deployment.wait_healed(timeout=900)
                for number in range(-10, 100):
                    update(deployment, checkpoint(scratch, 2000 + number), "keep")
                    deployment.generate([1, 2, 3], max_tokens=4)
                    sizes += [footprint(deployment)] if number in (-1, 99) else []
                (memory, disk), (more_memory, more_disk) = sizes
                text = f"memory {memory:.0f} -> {more_memory:.0f} MB, disk {disk:.1f} -> {more_disk:.1f} MB"
                verdicts.check(more_memory <= 1.03 * memory and more_disk <= 1.5 * disk, f"100 more: {text}")
        if "time" in args.rows and args.engine == "paddle":
            against_restart(scratch / "real", verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
