"""A minimal init for a container's PID 1: it forwards signals and reaps orphaned processes."""

import os
import signal
from typing import NoReturn

# The kernel discards a signal to PID 1 that has no handler, so without an init these would be lost during
# startup.
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}


def fork_init_if_pid_one() -> None:
    """As PID 1, forks: the child returns, and PID 1 stays behind as init. Call it before starting threads."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if child := os.fork():
        _run_init(child)
    # Leave the process group. Otherwise a signal to the group would arrive twice, directly and forwarded, and
    # the second one would cut a drain short.
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_init(child: int) -> NoReturn:
    while True:
        if (number := signal.sigwait(_AWAITED)) in _FORWARDED:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)  # the kernel then kills all remaining processes
