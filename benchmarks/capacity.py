"""An API server's memory and /health under 10,000 streams, stalled uploads and bad bodies."""

import argparse
import asyncio
import json
import re
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
import uvloop

from benchmarks.gateway import paced_ranks
from benchmarks.programs import Server
from benchmarks.rig import Verdicts, deployed, random_prompt, session, until
from fastdeploy_dp import Config
from fastdeploy_dp.host import take_open_file_limit
from harness.deployment import wait_for

MIB = 1 << 20
STREAMS, RANKS, WAVES = 10_000, 8, 3
TOKENS, TOKEN_INTERVAL = 4, 4.0  # slow, so that two cores can play the clients and the ranks too
OPENED_AT_ONCE = 250
UPLOADS = 40
PROBE_TIMEOUT = 5
TOKEN_IDS = b"[" + b"1000," * 4000 + b"0],"
# For each: an item, and how the array of them ends.
BAD_BODIES = {
    "short strings": (b'"ab",', b'""]}'),
    "empty arrays": (b"[],", b"[]]}"),
    "zeros": (b"0,", b"0]}"),
    "arrays of token ids, cut short": (TOKEN_IDS, b""),
}


def request_head(size):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % size


class ApiServer:
    def __init__(self, deployment):
        self._deployment, self.url = deployment, deployment.url
        self.address = "127.0.0.1", urlsplit(self.url).port
        self._process = psutil.Process(deployment.get("/status").json()["api_servers"][0]["pid"])
        self._idle = self.mib()

    def mib(self, field="VmRSS"):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024

    def wait_idle(self):
        wait_for(lambda: not self._deployment.metric("sequences_open"))

    def watch_peak(self):
        """Returns a function that says how far the peak has risen above the idle server's size."""
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")
        return lambda: self.mib("VmHWM") - self._idle

    @asynccontextmanager
    async def probed(self, verdicts):
        """Meanwhile asks for /health five times a second, each time on a new connection."""
        statuses, waits = Counter(), []

        async def probe():
            while True:
                began = time.monotonic()
                try:
                    timeout = aiohttp.ClientTimeout(PROBE_TIMEOUT)
                    async with aiohttp.request("GET", f"{self.url}/health", timeout=timeout) as response:
                        status = response.status
                except (aiohttp.ClientError, asyncio.TimeoutError):
                    status = None
                statuses[status] += 1
                waits.append(time.monotonic() - began)
                await asyncio.sleep(0.2)

        probing = asyncio.create_task(probe())
        yield
        probing.cancel()
        text = f"/health: {statuses[200]} of {len(waits)} got 200, the slowest after {max(waits):.2f} s"
        verdicts.check(statuses[200] == len(waits), text)


class Stream(asyncio.Protocol):
    """Only counts its tokens. Ten thousand of an HTTP library's clients would hold up the probe."""

    def __init__(self):
        self.tokens, self.is_answered, self.has_failed = 0, False, False

    def connection_made(self, transport):
        self.transport = transport
        body = json.dumps({"prompt": random_prompt(16), "max_tokens": 1000, "stream": True}).encode()
        transport.write(request_head(len(body)) + body)

    def data_received(self, data):
        self.is_answered = True
        self.has_failed |= b'{"error"' in data
        self.tokens += data.count(b"data: {")

    def connection_lost(self, _):
        self.is_answered = self.has_failed = True


async def wave(server):
    """How many streams got TOKENS more tokens once all were open, and the memory then. They are then cut."""
    streams, loop = [], asyncio.get_running_loop()
    while len(streams) < STREAMS:
        opening = (loop.create_connection(Stream, *server.address) for _ in range(OPENED_AT_ONCE))
        streams += [stream for _, stream in await asyncio.gather(*opening)]
        await until(lambda new=streams[-OPENED_AT_ONCE:]: all(stream.is_answered for stream in new))
    for stream, goal in [(stream, stream.tokens + TOKENS) for stream in streams]:
        await until(lambda stream=stream, goal=goal: stream.tokens >= goal or stream.has_failed)
    flowing, memory = sum(not stream.has_failed for stream in streams), server.mib()
    for stream in streams:
        stream.transport.close()
    await asyncio.to_thread(server.wait_idle)
    return flowing, memory


async def many_streams(server, verdicts):
    print(f"idle: {server.mib():.0f} MiB", flush=True)
    sizes = []
    async with server.probed(verdicts):
        for _ in range(WAVES):
            flowing, memory = await wave(server)
            sizes.append(memory)
            verdicts.check(flowing == STREAMS, f"{flowing} of {STREAMS} streams at once, in {memory:.0f} MiB")
    growth = sizes[-1] / sizes[0]
    verdicts.check(growth <= 1.05, f"the last wave took {growth:.3f}x the first's memory; at most 1.05")


async def stalled_uploads(server, verdicts):
    size, budget = Config().max_body_bytes, Config().body_budget_bytes / MIB
    piece, writers, sent = bytes(MIB), [], []

    async def upload():
        reader, writer = await asyncio.open_connection(*server.address)
        writers.append(writer)
        writer.write(request_head(size))
        for _ in range(size // MIB - 1):
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0)  # lets the probe run
        sent.append(writer)
        return int((await reader.readline()).split()[1])

    peak = server.watch_peak()
    async with server.probed(verdicts), session() as http:
        uploads = asyncio.gather(*(upload() for _ in range(UPLOADS)))
        await until(lambda: len(sent) == UPLOADS)
        small = {"prompt": "Once", "max_tokens": 1, "user": "a" * (MIB // 2)}
        async with http.post(f"{server.url}/v1/completions", json=small) as response:
            verdicts.check(response.ok, f"a request of 0.5 MiB meanwhile got {response.status}")
        await asyncio.sleep(15)
        text = f"{UPLOADS} stalled uploads took {peak():.0f} MiB at most; the budget is {budget:.0f}"
        verdicts.check(peak() <= budget, text)
        print(f"they were answered with {dict(Counter(await uploads))}", flush=True)
    for writer in writers:
        writer.close()


async def bad_bodies(server, verdicts):
    async def send(name, item, end):
        body = b'{"model":"unknown","prompt":[' + item * (32_000_000 // len(item)) + end
        peak, statuses = server.watch_peak(), set()
        for _ in range(10):  # so that it shows if a refused body is not freed
            async with http.post(f"{server.url}/v1/completions", data=body) as response:
                statuses.add(response.status)
        cost = peak() * MIB / len(body)
        return statuses == {
            400
        } and cost <= 5, f"32 MB of {name} got {statuses} and took {cost:.1f}x its size"

    async with server.probed(verdicts), session() as http:
        for name, (item, end) in BAD_BODIES.items():
            met, text = await send(name, item, end)
            verdicts.check(met, f"{text}; at most 5")
        _, text = await send("token ids within the limits, for an unknown model", TOKEN_IDS, b"[]]}")
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=["streams", "uploads", "bodies"])
    rows, verdicts = parser.parse_args().rows or ["streams", "uploads", "bodies"], Verdicts()
    take_open_file_limit()
    if "streams" in rows:
        with paced_ranks(RANKS, TOKEN_INTERVAL, "--max-concurrency", STREAMS) as deployment:
            uvloop.run(many_streams(ApiServer(deployment), verdicts))
    if "uploads" in rows:
        with deployed("--dp", 1, "--max-concurrency", 4, model=None) as deployment:
            uvloop.run(stalled_uploads(ApiServer(deployment), verdicts))
    if "bodies" in rows:
        with Server([sys.executable, "-m", "benchmarks.paced.server", "--interval", 0.1]) as engine:
            for flags in (["--dp", 1], ["--attach", engine.wait_ready().url]):
                print(*flags, flush=True)
                with deployed(*flags, model=None) as deployment:
                    uvloop.run(bad_bodies(ApiServer(deployment), verdicts))
    verdicts.exit()


if __name__ == "__main__":
    main()
