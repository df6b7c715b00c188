"""Seeded random faults under load. None waits for the last to heal, and operator commands run meanwhile."""

import argparse
import asyncio
import random
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.programs import LLAMA_SERVER
from benchmarks.rig import Verdicts, deployed
from fastdeploy_dp.client.admin import ConnectionClosed, find_launcher
from fastdeploy_dp.client.drill import under_load
from fastdeploy_dp.client.drill_streams import ClientImpact
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.control import Restart, RollingRestart, Scale
from harness.deployment import wait_for
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL, write_tiny_model

LAYOUTS = {
    "mixed": ["--dp", 3, "--api-server-count", 2],
    "prefill-decode": ["--prefill", 1, "--decode", 2, "--min-prefill-tokens", 1, "--api-server-count", 1],
    "experts": ["--dp", 4, "--enable-expert-parallel", "--api-server-count", 1],
    "external": ["--dp", 3, "--engine", "llama", "--max-model-len", 512, "--api-server-count", 1],
}
SIZES = {"mixed": (2, 3), "prefill-decode": (), "experts": (3,), "external": (2, 3)}  # that `scale` asks for
STREAMS = 16
# Each acts on a rank's process. Its child is its cache manager, or an external engine's server.
FAULTS = {
    "kill a rank": lambda rank: rank.kill(),
    "freeze a rank": lambda rank: rank.suspend(),
    "kill a keeper": lambda rank: rank.parent().kill(),
    "kill a rank's child": lambda rank: [child.kill() for child in rank.children()],
}
KILL_CONTROLLER = "kill the controller"
WEIGHTS = 3, 1, 2, 2, 1
PAUSES = 0, 0, 0.1, 0.3, 1, 2  # seconds between faults


@dataclass
class Outcome:
    counts: Counter  # of the faults and commands
    impact: ClientImpact
    leftovers: int


async def describe(launcher):
    """A controller that has just been killed may have taken the connection with it."""
    while True:
        with suppress(ConnectionClosed):
            return (await launcher.describe()).membership


async def inject_faults(launcher, faults, chance, counts, commands):
    """A fault counts as overlapping if a rank is down, or a command is under way."""
    harmed = set()
    while counts["faults"] < faults:
        await asyncio.sleep(chance.choice(PAUSES))
        membership = await describe(launcher)
        members = membership.members
        # A rank that has just died has no pid, and psutil would take None for this process.
        if not (up := [m.pid for m in members if m.announcement and m.pid and m.pid not in harmed]):
            continue
        name, pid = chance.choices([*FAULTS, KILL_CONTROLLER], WEIGHTS)[0], chance.choice(up)
        pid = membership.controller_pid if name == KILL_CONTROLLER else pid
        with suppress(psutil.NoSuchProcess):
            FAULTS.get(name, psutil.Process.kill)(psutil.Process(pid))
            harmed.add(pid)
            counts.update({"faults": 1, name: 1, "overlapping": len(up) < len(members) or bool(commands)})
    return harmed


async def give_commands(launcher, chance, counts, under_way, sizes):
    """Many are refused or rolled back, because the faults leave no rank to cover for another."""
    choices = [Restart(0), Restart(1), RollingRestart(), *map(Scale, sizes)]
    while True:
        await asyncio.sleep(chance.uniform(0, 3))
        under_way.append(chance.choice(choices))
        counts["commands"] += 1
        with suppress(OperationError):
            await launcher.run(under_way[0])
            counts["commands that succeeded"] += 1
        under_way.clear()


async def torment(deployment, layout, faults, seed):
    launcher, counts, under_way = await find_launcher(deployment.url), Counter(), []
    # llama-server answers 500 to the tiny model's free text, which is not always valid UTF-8.
    kinds = ["reasoning", "tools", "schema"] if layout == "external" else ["text"]
    async with under_load(launcher, streams=STREAMS, max_tokens=128, kinds=kinds) as drill:
        commands = asyncio.create_task(
            give_commands(launcher, random.Random(seed), counts, under_way, SIZES[layout])
        )
        harmed = await inject_faults(launcher, faults, random.Random(seed), counts, under_way)
        while under_way or any(m.pid in harmed for m in (await describe(launcher)).members):
            await asyncio.sleep(0.05)
        commands.cancel()
        return counts, (await drill.finish()).total


def count_leftovers(deployment):
    """Stray processes and KV blocks while it is idle, and processes and files once it has stopped."""
    ranks, folder = deployment.wait_healed(), deployment.run_folder()
    with suppress(AssertionError):
        wait_for(lambda: not deployment.total("kv_blocks_used"), 10)
    # The parent; the controller, each API server and each rank, with their keepers; each rank's child.
    expected = 3 + 2 * len(deployment.get("/status").json()["api_servers"]) + 3 * len(ranks)
    strays = max(len(deployment.processes()) - expected, 0) + deployment.total("kv_blocks_used")
    deployment.process.terminate()
    deployment.wait_exit()
    return strays + len(deployment.processes()) + folder.exists()


def run(layout, faults, seed=0, llama_server="llama-server"):
    # A start that is cut short counts as failed, and the launcher must not give up for that.
    flags = [*LAYOUTS[layout], "--stall-timeout", 3, "--crash-budget", 1000]
    with tempfile.TemporaryDirectory() as scratch:
        model = None
        if layout == "experts":
            model = write_tiny_model(Path(scratch, "moe"), "granitemoe")
        if layout == "external":
            model = write_gguf(AGENT_MODEL, Path(scratch, "agent.gguf"))
            flags += ["--engine-bin", llama_server]
        with deployed(*flags, model=model) as deployment:
            counts, impact = asyncio.run(torment(deployment, layout, faults, seed))
            counts["moves"] = int(deployment.metric("requests_moved_total"))
            return Outcome(counts, impact, count_leftovers(deployment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="in all layouts together")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--seed", type=int, default=0)
    LLAMA_SERVER.add_flag(parser)
    args, verdicts = parser.parse_args(), Verdicts()
    llama_server = "external" in args.layouts and (LLAMA_SERVER.find(args) or parser.exit(1))
    for layout in args.layouts:
        outcome = run(layout, -(-args.faults // len(args.layouts)), args.seed, llama_server)
        impact = outcome.impact
        print(f"{layout}: {dict(outcome.counts)}")
        losses = impact.failed + impact.tokens_lost + impact.tokens_repeated
        verdicts.check(not losses and (layout == "external" or not impact.changed_texts), str(impact))
        verdicts.check(not outcome.leftovers, f"{outcome.leftovers} leftovers")
    verdicts.exit()


if __name__ == "__main__":
    main()
