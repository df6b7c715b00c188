"""What a container's first process owes: it passes signals on, and collects orphans."""

import os
import signal
from typing import NoReturn

# The kernel drops a signal to PID 1 that has no handler, so each of these would be lost during a start.
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {*_FORWARDED, signal.SIGCHLD}


def fork_init_if_pid_one() -> None:
    """As PID 1, returns in a child, while PID 1 stays as its init. Call it before any thread starts."""
    if os.getpid() != 1:
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    if child := os.fork():
        _run_init(child)
    os.setsid()  # or a signal to the process group would come twice, and the second cuts a drain short
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run_init(child: int) -> NoReturn:
    while True:
        if (number := signal.sigwait(_AWAITED)) in _FORWARDED:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)  # and the kernel ends whatever is left
