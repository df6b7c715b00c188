"""CPU time per streamed token from a paced source: against vllm-router, with 64 ranks, and for each API."""

import asyncio
import os
import random
import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

import psutil
import uvloop

from benchmarks.comparisons import Comparison, Results, Row, make_parser, take_turns
from benchmarks.programs import VLLM_ROUTER, NoMeasurement, Server
from benchmarks.rig import deployed, session, until
from benchmarks.translated_apis import TRANSLATED_APIS, TypedEventRecord
from fastdeploy_dp.client.bench import Workload
from fastdeploy_dp.client.streams import StreamClient, StreamRecord, first_model
from harness.deployment import ROOT, free_port

TOKEN_RATE = 10_000
RANKS, STREAMS = 8, 256
MANY_RANKS, MANY_STREAMS = 64, 2560
REQUEST = Workload(requests=1 << 30, prompt_tokens=32, output_tokens=512)
LONG_ANSWER = 4096  # tokens; it outlasts a measurement
TOOLS = [{"type": "function", "function": {"name": "edit", "parameters": {"type": "object"}}}]
COST = partial(Row, unit="µs", more_is_better=False)
ROWS = {
    "gateway": COST(f"Gateway CPU per token, {STREAMS} streams", target=1.0),
    "external": COST("Gateway and rank CPU per token, external engine", target=1.3),
    "external-tools": COST("Gateway and rank CPU per token, chat with tools", target=1.3),
    "external-resumed": COST("Gateway and rank CPU per token, resumed streams", target=1.3),
    "many-ranks": COST(f"Gateway CPU per token, {MANY_RANKS} ranks and {MANY_STREAMS:,} streams", target=1.3),
    "responses": COST("Gateway CPU per token, Responses API", target=1.3),
    "messages": COST("Gateway CPU per token, Messages API", target=1.3),
    "responses-external": COST("Gateway CPU per token, Responses API on an external engine", target=1.3),
    "messages-external": COST("Gateway CPU per token, Messages API on an external engine", target=1.3),
}
ROUTER_ROWS = {"gateway", "external", "external-tools", "external-resumed"}


@dataclass(frozen=True)
class Subject:
    name: str
    url: str
    processes: list  # those whose time counts
    streams: int

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


class Subjects:
    """Each starts when it is first needed."""

    def __init__(self, resources, router):
        self._enter, self._router = resources.enter_context, router

    @cached_property
    def gateway(self):
        return self._over_paced_ranks(RANKS, STREAMS)

    @cached_property
    def many_ranks(self):
        return self._over_paced_ranks(MANY_RANKS, MANY_STREAMS)

    @cached_property
    def external(self):
        deployment = self._enter(deployed("--attach", ",".join(self._paced_servers)))
        processes = _processes(deployment, "api_servers", "ranks")
        return Subject(f"--attach, {RANKS} ranks", deployment.url, processes, STREAMS)

    @cached_property
    def translating(self):
        deployment = self._enter(deployed("--attach", ",".join(self._paced_servers), "--translate-apis"))
        return Subject("--translate-apis", deployment.url, _processes(deployment, "api_servers"), STREAMS)

    @cached_property
    def router(self):
        if not self._router:
            raise NoMeasurement("vllm-router is missing")
        command = [self._router, "--worker-urls", *self._paced_servers, "--policy", "round_robin"]
        command += ["--host", "127.0.0.1", "--log-level", "error", "--worker-startup-check-interval", 1]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        server = self._enter(Server(command)).wait_ready()
        return Subject("vllm-router", server.url, server.processes(), STREAMS)

    @cached_property
    def _paced_servers(self):
        command = [sys.executable, "-m", "benchmarks.paced.server", "--interval", STREAMS / TOKEN_RATE]
        servers = [self._enter(Server(command)) for _ in range(RANKS)]
        return [server.wait_ready().url for server in servers]

    async def move_streams(self):
        """Breaks every stream between `external` and its engines, so that it resumes on another."""
        async with session() as http:
            for url in self._paced_servers:
                (await http.post(f"{url}/break_streams")).raise_for_status()

    def _over_paced_ranks(self, ranks, streams):
        deployment = self._enter(paced_ranks(ranks, streams / TOKEN_RATE))
        return Subject(f"{ranks} ranks", deployment.url, _processes(deployment, "api_servers"), streams)


def paced_ranks(ranks, interval, *more_flags):
    path = os.pathsep.join([str(ROOT / "benchmarks/paced"), str(ROOT)])
    flags = ["--dp", ranks, "--kv-cache-tokens", 1024, "--host-cache-tokens", 0, "--api-server-count", 1]
    return deployed(*flags, *more_flags, env={"PYTHONPATH": path, "PACED_INTERVAL": str(interval)})


def _processes(deployment, *kinds):
    status = deployment.get("/status").json()
    return [psutil.Process(entry["pid"]) for kind in kinds for entry in status[kind]]


async def cost_per_token(
    subject, seconds, doubts, *, api="completions", with_tools=False, is_long=False, move=None
):
    """Microseconds, in a steady state: answers end and requests arrive all the time, and that counts too.

    With `is_long`, no answer ends, so all tokens are of the streams that `move` has moved.
    """
    workload = replace(
        REQUEST, seed=random.getrandbits(31), api="completions" if api == "completions" else "chat"
    )
    conversations, fields = workload.conversations(), {"tools": TOOLS} if with_tools else {}
    records, failures = [], []

    async def user(client):
        length = random.randint(1, REQUEST.output_tokens)  # as if its first answer had begun earlier
        length = LONG_ANSWER if is_long else length
        for conversation in conversations:
            path, body = workload.path, {**next(conversation), **fields, "max_tokens": length}
            if api in TRANSLATED_APIS:
                path, body = f"/v1/{api}", TRANSLATED_APIS[api](body)
            records.append(record := TypedEventRecord() if api in TRANSLATED_APIS else StreamRecord())
            await client.stream(path, body, record)
            if record.failure or record.output_tokens != length:
                failures.append(record.failure or "an answer had the wrong length")
                return
            length = REQUEST.output_tokens

    def all_are_streaming():
        return records and all(each.arrivals for each in records[: subject.streams])

    def reading():
        return time.monotonic(), subject.cpu_seconds(), sum(len(each.arrivals) for each in records)

    model = await first_model(subject.url, None)
    async with StreamClient([subject.url], model, api_key=None, token_timeout=120) as client:
        users = [asyncio.create_task(user(client)) for _ in range(subject.streams)]
        await until(lambda: failures or all_are_streaming())
        await asyncio.sleep(1)  # for the backlog of that burst to clear
        if move:
            await asyncio.sleep(0.5)
            await move()
            await asyncio.sleep(3)  # for a replay to catch up
        before = reading()
        await asyncio.sleep(seconds)
        elapsed, cpu, tokens = (now - then for now, then in zip(reading(), before, strict=True))
        for task in users:
            task.cancel()
        await asyncio.wait(users)
    if failures or not tokens:
        raise NoMeasurement(f"{subject.name}: {failures[0] if failures else 'no token arrived'}")
    await asyncio.sleep(1)  # for the aborts, which the next subject should not share the cores with
    if (rate := tokens / elapsed) < 0.9 * TOKEN_RATE:
        doubts.append(f"{subject.name} passed on only {rate:,.0f} of {TOKEN_RATE:,} tokens a second")
        print(f"  {doubts[-1]}")
    return cpu / tokens * 1e6


def compare_with_chat(name, subjects, rounds, seconds):
    api, _, is_external = name.partition("-")
    subject, doubts = subjects.translating if is_external else subjects.gateway, []

    def measure(api):
        return uvloop.run(cost_per_token(subject, seconds, doubts, api=api))

    print(ROWS[name].work, flush=True)
    samples = take_turns({each: partial(measure, each) for each in (api, "chat")}, rounds, "µs")
    return [Comparison(ROWS[name], api, "chat", samples, doubts)]


def compare(name, subjects, rounds, seconds):
    if name.startswith(tuple(TRANSLATED_APIS)):
        return compare_with_chat(name, subjects, rounds, seconds)
    theirs = subjects.gateway if name == "many-ranks" else subjects.router
    ours, doubts = getattr(subjects, "many_ranks" if name == "many-ranks" else name.partition("-")[0]), []

    def measure(subject):
        kind = {"api": "chat", "with_tools": True} if name == "external-tools" else {}
        if name == "external-resumed":
            kind = {"is_long": True, "move": subjects.move_streams if subject is ours else None}
        return uvloop.run(cost_per_token(subject, seconds, doubts, **kind))

    print(ROWS[name].work, flush=True)
    samples = take_turns({each.name: partial(measure, each) for each in (ours, theirs)}, rounds, "µs")
    return [Comparison(ROWS[name], ours.name, theirs.name, samples, doubts)]


def main():
    parser = make_parser(__doc__, ROWS, [VLLM_ROUTER])
    parser.add_argument("--seconds", type=float, default=6, metavar="N", help="of a measurement; default: 6")
    args = parser.parse_args()
    results = Results(args.results)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    router = VLLM_ROUTER.find(args) if ROUTER_ROWS.intersection(args.rows) else None

    with ExitStack() as resources:
        subjects = Subjects(resources, router)
        for name in args.rows:
            results.measure(name, partial(compare, name, subjects, args.rounds, args.seconds))
    results.exit()


if __name__ == "__main__":
    main()
