"""The launcher's CPU time while 64 ranks are idle. They are doubles, with a real rank's heartbeats."""

import time

import psutil

from benchmarks.gateway import paced_ranks
from benchmarks.rig import Verdicts

SECONDS = 20


def main():
    with paced_ranks(64, interval=0.2) as deployment:
        both = [
            psutil.Process(pid)
            for pid in (deployment.process.pid, deployment.get("/status").json()["controller_pid"])
        ]
        before = sum(sum(process.cpu_times()[:2]) for process in both)
        time.sleep(SECONDS)
        share = (sum(sum(process.cpu_times()[:2]) for process in both) - before) / SECONDS
    verdicts = Verdicts()
    verdicts.check(share <= 0.03, f"64 idle ranks: the launcher takes {share:.1%} of a core; at most 3%")
    verdicts.exit()


if __name__ == "__main__":
    main()
