"""Runs the new launcher, and executes the old one again if the new one fails before it has taken over.

It belongs to the old version, and uses only the standard library:

    trampoline.py HANDOVER_FD NEW_ROOT OLD_ROOT [WORDS THAT ONLY `ps` READS ...]
"""

import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module

TAKEOVER_TIMEOUT = 60
_PROBLEM = "FASTDEPLOY_DP_TAKEOVER_PROBLEM"


def _copy_descriptors() -> dict[int, int]:
    """The new launcher may close some before it fails."""
    inherited = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # that of the listing itself
            os.fstat(descriptor)
            inherited.append(descriptor)
    return {descriptor: os.dup(descriptor) for descriptor in inherited}


def _time_out(*_: object) -> None:
    raise TimeoutError(f"it took over {TAKEOVER_TIMEOUT} s")


def main(handover: int, root: str, old_root: str) -> int:
    copies, problem = _copy_descriptors(), os.environ.pop(_PROBLEM, None)

    def commit() -> None:
        signal.alarm(0)
        os.close(handover)
        while copies:
            os.close(copies.popitem()[1])

    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if root not in sys.path:
        sys.path.insert(0, root)
    signal.signal(signal.SIGALRM, _time_out)
    signal.alarm(0 if problem else TAKEOVER_TIMEOUT)
    try:
        state = os.pread(handover, os.fstat(handover).st_size, 0)
        return int(import_module("fastdeploy_dp.launcher.upgrade.takeover").take_over(state, commit, problem))
    except BaseException as error:
        if problem or not copies:
            raise
        signal.alarm(0)
        traceback.print_exc()
        for descriptor, copy in copies.items():
            os.dup2(copy, descriptor)
        os.environ[_PROBLEM] = f"{error!r:.500}"
        os.execv(sys.executable, [sys.executable, __file__, str(handover), old_root, *sys.argv[3:]])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3]))
