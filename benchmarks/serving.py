"""Idle memory at dp 8, scaling from one core to two, and the tuned kernels against plain Paddle."""

import asyncio
import os
import statistics

from benchmarks.rig import Verdicts, deployed, throughput

ROUNDS = 3


def idle_gigabytes(*flags):
    with deployed("--dp", 8, *flags) as deployment:
        asyncio.run(throughput(deployment.url, 8, 16, 4))  # every rank has touched all the weights
        return sum(process.memory_full_info().pss for process in deployment.processes()) / 1e9


def compare(first, second, *lengths, rounds=ROUNDS):
    """Each side is (flags, streams). They take turns; returns the median rates and the ratios."""
    with deployed(*first[0]) as one, deployed(*second[0]) as other:
        rates = [
            [asyncio.run(throughput(d.url, side[1], *lengths)) for d, side in ((one, first), (other, second))]
            for _ in range(rounds)
        ]
    ratios = sorted(a / b for a, b in rates)
    a, b = (statistics.median(side) for side in zip(*rates, strict=True))
    ratio = statistics.median(ratios)
    return ratio, f"{ratio:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}; {a:.0f} against {b:.0f} tok/s)"


def main():
    verdicts = Verdicts()
    memory = idle_gigabytes()
    verdicts.check(memory <= 1.2, f"dp 8 idle: {memory:.2f} GB PSS; at most 1.2")

    cores = sorted(os.sched_getaffinity(0))
    one_core = ["--dp", 1, "--device-ids", cores[0]]
    two_cores = ["--dp", 2, "--device-ids", f"{cores[0]},{cores[1]}"]
    ratio, text = compare((two_cores, 32), (one_core, 16), 32, 96)
    verdicts.check(ratio >= 1.7, f"dp 2 against dp 1, 16 streams per rank: {text}; at least 1.7")

    ratio, text = compare((one_core, 8), ([*one_core, "--kernels", "plain"], 8), 32, 48)
    verdicts.check(ratio >= 2, f"tuned against plain Paddle, 8 streams on one core: {text}; at least 2")
    verdicts.exit()


if __name__ == "__main__":
    main()
