"""What the node's KV cache saves when a rank is lost or restarted, and when requests go to any rank."""

import argparse
import asyncio
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.programs import LLAMA_SERVER
from benchmarks.rig import REAL_MODEL, Timed, Verdicts, deployed, random_prompt, session, throughput, until
from fastdeploy_dp.checkpoint.download import fetch_model
from harness.gguf_file import write_gguf

ANSWER_TOKENS = 250  # long enough to outlast the 3 s that a planned stop gives it


async def ask(deployment, prompt, max_tokens, disturb=None):
    async with session() as http:
        running = asyncio.create_task((stream := Timed(prompt, max_tokens)).run(http, deployment.url))
        if disturb:
            await until(lambda: len(stream.tokens) >= 20)
            await asyncio.to_thread(disturb, stream.rank)
        return await running


def pause(deployment, context, disturb):
    """The longest gap, the time of computing the context, and whether the text is that of an unbroken run."""
    prompt, restarts = random_prompt(context), deployment.total("restarts")
    moved = deployment.metric("requests_moved_total")
    broken = asyncio.run(ask(deployment, prompt, ANSWER_TOKENS, disturb))
    assert deployment.metric("requests_moved_total") > moved
    if disabled := [rank["rank"] for rank in deployment.ranks() if rank["state"] == "disabled"]:
        deployment.command("enable", *disabled).check_returncode()
    deployment.wait_healed(restarts + 1)
    deployment.admin("POST", "/reset_prefix_cache").raise_for_status()
    whole = asyncio.run(ask(deployment, prompt, ANSWER_TOKENS))
    return max(broken.gaps), whole.times[0] - whole.sent, broken.tokens == whole.tokens


def pauses(verdicts):
    def check(name, measured, allowance=0.0):
        gap, computing, is_same = measured
        limit = 0.05 * computing + 0.2 + allowance
        text = f"{name}: a pause of {gap:.2f} s, against {computing:.1f} s of computing; at most {limit:.2f}"
        verdicts.check(gap <= limit and is_same, text + ", but the text differs" * (not is_same))
        return gap

    with deployed("--dp", 2, "--admin-port", 0) as pair:
        short, long = (check(f"SIGKILL at {n}", pause(pair, n, pair.kill_rank)) for n in (1000, 4000))
        verdicts.check(long <= 4 * short, f"four times the bytes take {long / short:.1f} times as long")
        for verb in ("restart", "disable"):
            check(
                verb, pause(pair, 4000, lambda rank, verb=verb: pair.command(verb, rank).check_returncode())
            )
    with deployed("--dp", 1, "--admin-port", 0) as single:
        starts = []

        def kill(rank):
            began, restarts = time.monotonic(), single.total("restarts")
            single.kill_rank(rank)
            single.wait_healed(restarts + 1)
            starts.append(time.monotonic() - began)

        measured = pause(single, 4000, kill)
        check(f"SIGKILL at dp 1, whose start takes {starts[0]:.2f} s", measured, starts[0])


def llama_slot(program, verdicts):
    """Its own folder for slots turns ours off."""
    gaps = []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_gguf(fetch_model(REAL_MODEL, "main"), Path(scratch, "model.gguf"))
        flags = "--dp", 2, "--engine", "llama", "--engine-bin", program, "--max-model-len", 8192
        for theirs in ((), ("--", "--slot-save-path", scratch)):
            with deployed(*flags, *theirs, model=model) as pair, ThreadPoolExecutor() as pool:
                body = {"prompt": random_prompt(1000), "max_tokens": 300, "logit_bias": {"260": 100}}
                stream = pair.stream(**body).read(lambda so_far: len(so_far.events) > 20)
                restart, times = pool.submit(pair.command, "restart", stream.rank), {}
                stream.read(lambda s, times=times: not times.setdefault(len(s.events), time.monotonic()))
                restart.result().check_returncode()
                assert stream.done and pair.metric("requests_moved_total")
                gaps.append(max(later - earlier for earlier, later in itertools.pairwise(times.values())))
    verdicts.check(gaps[0] < gaps[1], "llama-server: {:.2f} s with its slot, {:.1f} s without".format(*gaps))


def turn(deployment, history, generator, question=32, answer=16):
    """Extends the history, and returns how much of it was cached and how long it was."""
    body = {"max_tokens": answer, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    earlier = len(history)
    history += [generator.randrange(256) for _ in range(question)]
    result = deployment.post("/v1/completions", body | {"prompt": history}, timeout=900).json()
    history += result["choices"][0]["token_ids"]
    return result["usage"]["prompt_tokens_details"]["cached_tokens"], earlier


def rolling(verdicts):
    generator = random.Random(0)
    histories = [random_prompt(4000, generator) for _ in range(4)]
    with deployed("--dp", 2) as deployment:
        for history in histories:
            turn(deployment, history, generator)
        deployment.command("restart", "--rolling").check_returncode()
        least = min(
            cached / earlier for cached, earlier in (turn(deployment, h, generator) for h in histories)
        )
    verdicts.check(
        least >= 0.95, f"after a rolling restart, each turn finds at least {least:.1%}; 95% needed"
    )


def cached_tokens(dp, conversations):
    """On a tiny model, since only tokens are counted. Each conversation grows from 2,000 tokens to 4,000."""
    generator, caches = random.Random(0), 48_000 // dp
    histories = [[generator.randrange(256) for _ in range(2000)] for _ in range(conversations)]
    flags = "--kv-cache-tokens", caches * 3 // 4, "--host-cache-tokens", caches // 4
    with deployed("--dp", dp, "--routing", "round-robin", *flags, model=None) as deployment:
        turns = [history for _ in range(8) for history in generator.sample(histories, conversations)]
        return sum(turn(deployment, history, generator, 200, 50)[0] for history in turns)


def round_robin(verdicts):
    for conversations in (5, 11, 15):
        ratio = cached_tokens(4, conversations) / cached_tokens(1, conversations)
        text = f"round robin at dp 4, with conversations that need {conversations / 12:.2f} of the memory"
        verdicts.check(ratio >= 0.95, f"{text}: {ratio:.3f} of what one rank finds; at least 0.95")


def against(other, verdicts):
    with deployed("--dp", 2) as ours, deployed("--dp", 2, root=other) as theirs:
        rates = [[asyncio.run(throughput(d.url, 16, 96, 48)) for d in (ours, theirs)] for _ in range(9)]
    ratios = sorted(a / b for a, b in rates)
    text = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    verdicts.check(statistics.median(ratios) >= 0.98, f"throughput against {other}: {text}; at least 0.98")


def main():
    rows = {"pauses": pauses, "rolling": rolling, "round-robin": round_robin}
    rows["llama"] = lambda verdicts: llama_slot(LLAMA_SERVER.find(args) or parser.exit(1), verdicts)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=rows, default=list(rows))
    parser.add_argument(
        "--against", type=Path, help="a checkout of another version, to compare throughput with"
    )
    LLAMA_SERVER.add_flag(parser)
    args, verdicts = parser.parse_args(), Verdicts()
    for row in args.rows:
        rows[row](verdicts)
    if args.against:
        against(args.against, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
