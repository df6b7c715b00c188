"""Random faults, each on a busy rank once the last has healed, under 32 streams."""

import argparse
import asyncio
import random
from collections import Counter

from benchmarks.rig import Verdicts, deployed
from fastdeploy_dp.client.admin.discovery import find_launcher
from fastdeploy_dp.client.drill.runner import under_load
from fastdeploy_dp.ipc.control import Restart, Scale


async def torment(url, faults, max_tokens):
    launcher, generator = await find_launcher(url), random.Random(0)
    async with under_load(launcher, streams=32, max_tokens=max_tokens) as drill:

        async def restart():
            await launcher.run(Restart(await drill.busy_rank()))

        async def scale():
            ranks = len((await launcher.describe()).membership.members)
            await launcher.run(Scale(3 if ranks == 2 else 2))

        kinds = {
            "kill": lambda: drill.inject_fault("kill"),
            "freeze": lambda: drill.inject_fault("freeze"),
            "restart": restart,
            "scale": scale,
        }
        for number in range(1, faults + 1):
            kind = generator.choice(list(kinds))
            result = await drill.measure(kind, kinds[kind])
            print(number, kind, result.problem or "healed", f"{result.seen.failed} failed", flush=True)
        return await drill.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()
    with deployed("--dp", 3, "--stall-timeout", 3, model=args.model) as deployment:
        folder = deployment.run_folder()
        report = asyncio.run(torment(deployment.url, args.faults, args.max_tokens))
        moved, blocks = deployment.metric("requests_moved_total"), deployment.total("kv_blocks_used")
        # The launcher; the API server and its keeper; each rank, its keeper and its cache manager.
        strays = len(deployment.processes()) - 1 - 2 - 3 * len(deployment.ranks())
        deployment.process.terminate()
        deployment.wait_exit()
        leftovers = strays + blocks + len(deployment.processes()) + folder.exists()
    verdicts = Verdicts()
    print(dict(Counter(each.fault for each in report.rounds)), f"{moved:.0f} sequences moved")
    verdicts.check(report.passed(), str(report.total))
    verdicts.check(leftovers == 0, f"{leftovers} leftovers")
    verdicts.exit()


if __name__ == "__main__":
    main()
