"""`batch` against `bench` on one deployment (`busy`), and its memory at a million lines (`memory`)."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.rig import REAL_MODEL, Verdicts, deployed
from fastdeploy_dp.client.bench import Workload

ROUNDS = 3
CONCURRENCY = 32
FEW_LINES, MANY_LINES = 10_000, 1_000_000
# Not ru_maxrss, which a child inherits from the process that started it.
PRINT_PEAK = "print(next(line for line in open('/proc/self/status') if line.startswith('VmHWM')))"
RUN_COMMAND = "import sys; from fastdeploy_dp.cli.main import main; assert main(sys.argv[1:]) == 0"


def bench_rate(deployment, workload):
    flags = ["--requests", workload.requests, "--seed", workload.seed, "--vocab-size", workload.vocab_size]
    flags += ["--prompt-tokens", workload.prompt_tokens, "--output-tokens", workload.output_tokens]
    ran = deployment.command("bench", *flags, "--concurrency", CONCURRENCY, "--json")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads(ran.stdout)["output_tokens_per_second"]


def batch_rate(deployment, workload):
    lines = [{"url": workload.path, "body": next(each)} for each in workload.conversations()]
    given = deployment.folder / f"{workload.seed}.jsonl"
    given.write_text("\n".join(map(json.dumps, lines)))
    ran = deployment.command("batch", given, "-o", given.with_suffix(".out"), "--concurrency", CONCURRENCY)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return float(re.search(r"([\d,]+) output tokens/s", ran.stdout)[1].replace(",", ""))


def busy(verdicts):
    """The tiny model's requests are so cheap that any cost of the client shows."""
    for name, model, requests in (("the default model", REAL_MODEL, 96), ("a tiny model", None, 480)):
        workload = Workload(requests=requests, prompt_tokens=16, output_tokens=32, vocab_size=256)
        with deployed("--dp", 2, model=model) as deployment:
            bench_rate(deployment, replace(workload, requests=CONCURRENCY))  # warms the ranks up
            # A seed of its own for each run, so that none finds its prompts cached.
            rates = [
                [
                    rate(deployment, replace(workload, seed=2 * turn + side))
                    for side, rate in enumerate((batch_rate, bench_rate), 1)
                ]
                for turn in range(ROUNDS)
            ]
        ratios = sorted(ours / theirs for ours, theirs in rates)
        ours, theirs = (statistics.median(side) for side in zip(*rates, strict=True))
        ratio = statistics.median(ratios)
        verdicts.check(
            ratio >= 0.95,
            f"batch against bench, {name}: {ratio:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}; "
            f"{ours:.0f} against {theirs:.0f} tok/s); at least 0.95",
        )


async def answer_at_once(reader, writer):
    """A server that costs next to nothing, since a model would need hours for a million answers."""
    body = json.dumps({"choices": [{"message": {"content": "word " * 20}, "finish_reason": "stop"}]})
    response = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    try:
        while True:
            length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            await reader.readexactly(int(length[1]) if length else 0)
            writer.write(response)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def peak_megabytes(program, *arguments):
    command = [sys.executable, "-c", f"{program}; {PRINT_PEAK}", *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = await process.communicate()
    assert process.returncode == 0, err.decode()[-2000:]
    return int(re.search(rb"VmHWM:\s+(\d+)", out)[1]) * 1024 / 1e6


async def peaks(count, url):
    """Of a list of the ids, of the whole job, and of its resumption after the last row was torn."""
    with tempfile.TemporaryDirectory() as scratch:
        given, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        with given.open("w") as file:
            for number in range(count):
                print(json.dumps({"custom_id": f"request-{number}", "prompt": "word " * 20}), file=file)
        ids = await peak_megabytes(f"ids = [f'request-{{number}}' for number in range({count})]")
        command = [RUN_COMMAND, "batch", given, "-o", output, "--url", url, "--model", "any"]
        whole = await peak_megabytes(*command)
        with output.open("r+b") as file:
            file.truncate(output.stat().st_size - 50)
        resumed = await peak_megabytes(*command)
        with output.open() as file:
            answered = [json.loads(line)["custom_id"] for line in file]
        assert len(answered) == len(set(answered)) == count
        return ids, whole, resumed


async def memory(verdicts):
    async with await asyncio.start_server(answer_at_once, "127.0.0.1", 0, backlog=1024) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        few, many = await peaks(FEW_LINES, url), await peaks(MANY_LINES, url)
    for side, name in ((1, "a whole job"), (2, "resuming it")):
        growth, ids = many[side] - few[side], many[0] - few[0]
        verdicts.check(
            growth <= ids,
            f"{name}, from {FEW_LINES:,} to {MANY_LINES:,} lines: the peak grows by {growth:.0f} MB "
            f"to {many[side]:.0f} MB; a list of the ids grows by {ids:.0f} MB",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["busy", "memory"], help="default: both")
    part = parser.parse_args().part
    verdicts = Verdicts()
    if part != "memory":
        busy(verdicts)
    if part != "busy":
        uvloop.run(memory(verdicts))
    verdicts.exit()


if __name__ == "__main__":
    main()
