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
from fastdeploy_dp.host.open_files import take_open_file_limit

MIB = 1 << 20
STREAMS, RANKS, WAVES = 10_000, 8, 3
TOKENS, TOKEN_INTERVAL = 17, 4.0  # slow, so that two cores can play the clients and the ranks too
ARRIVALS_PER_SECOND = 200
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


def request_head(size, headers=b""):
    return b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n%bContent-Length: %d\r\n\r\n" % (headers, size)


class ApiServer:
    def __init__(self, deployment):
        self.url = deployment.url
        self.address = "127.0.0.1", urlsplit(self.url).port
        self._process = psutil.Process(deployment.get("/status").json()["api_servers"][0]["pid"])
        self._idle = self.mib()

    def mib(self, field="VmRSS"):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024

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
    """Only keeps its response. Ten thousand of an HTTP library's clients would hold up the probe."""

    def __init__(self):
        self.response, self.is_closed = bytearray(), False

    def connection_made(self, transport):
        body = json.dumps({"prompt": random_prompt(16), "max_tokens": TOKENS, "stream": True}).encode()
        transport.write(request_head(len(body), b"Connection: close\r\n") + body)

    def data_received(self, data):
        self.response += data

    def connection_lost(self, _):
        self.is_closed = True

    @property
    def is_flowing(self):
        return b"data: {" in self.response and not self.is_closed

    @property
    def is_whole(self):
        return b'"finish_reason":"length"' in self.response and b"data: [DONE]" in self.response


async def wave(server):
    """How many streams had begun and not ended at one moment, the memory then, and how many ended whole."""
    streams, loop = [], asyncio.get_running_loop()
    began = time.monotonic()
    while len(streams) < STREAMS:
        opening = (loop.create_connection(Stream, *server.address) for _ in range(ARRIVALS_PER_SECOND // 10))
        streams += [stream for _, stream in await asyncio.gather(*opening)]
        await asyncio.sleep(began + len(streams) / ARRIVALS_PER_SECOND - time.monotonic())
    for stream in streams:
        await until(lambda stream=stream: stream.is_flowing or stream.is_closed)
    flowing, memory = sum(stream.is_flowing for stream in streams), server.mib()
    for stream in streams:
        await until(lambda stream=stream: stream.is_closed)
    return flowing, memory, sum(stream.is_whole for stream in streams)


async def many_streams(server, verdicts):
    print(f"idle: {server.mib():.0f} MiB", flush=True)
    sizes = []
    async with server.probed(verdicts):
        for _ in range(WAVES):
            flowing, memory, whole = await wave(server)
            sizes.append(memory)
            text = f"{flowing} of {STREAMS} streams at once in {memory:.0f} MiB; {whole} ended whole"
            verdicts.check(flowing == whole == STREAMS, text)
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
